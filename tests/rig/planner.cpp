// Follows our planning code, and has the real cuDNN plan for a GPU that it is only told of.
struct Described {
    Builder::Owner kept;
    Descriptor own;
    Described(const char* json) {
        own = Builder(kept, CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR)
            .many(CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION, CUDNN_TYPE_CHAR, strlen(json), json)
            .done();
    }
    void for_graph(Builder&) const {}
    void for_heuristic(Builder& b) const { b.link(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, own); }
    void for_plan(Builder& b) const { b.link(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, own); }
};

// The workspace of the plan that we would take, or -1 if there is none.
extern "C" I workspace_for(const char* json, const Problem* problem, I room) {
    const Plan plan(*problem, Described(json), room);
    return plan.chosen ? plan.workspace : -1;
}
