"""Plain C++ that asks cuDNN's graph interface for the plan of a convolution, and runs it."""

#: The oldest cuDNN version that has every call used here.
LEAST_VERSION = 8900

PROBLEM = r"""
enum Pass { FORWARD, INPUT_GRAD, FILTER_GRAD };

// One pass between the dense maps x and y. Each array has the depth, the rows and the columns.
struct Problem {
    I pass, axes, type, tf32, channels_last, N, ins, outs, groups;
    I x[3], y[3], kernel[3], stride[3], dilation[3], before[3], after[3];
    I bias, add, relu, accumulates;
};
"""

PLANS = r"""
#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>
#include <cudnn.h>

typedef cudnnBackendDescriptor_t Descriptor;
enum Operand { X, W, Y, ADD, BIAS, OPERANDS };  // each one's unique id is its number plus 1

inline void require(cudnnStatus_t status) {
    if (status != CUDNN_STATUS_SUCCESS) throw std::runtime_error(cudnnGetErrorString(status));
}

// Sets a descriptor's attributes. A graph's descriptors are kept for as long as its plan is.
struct Builder {
    typedef std::vector<std::shared_ptr<void> > Owner;
    typedef cudnnBackendAttributeName_t Name;
    Descriptor own;

    Builder(Owner& owner, cudnnBackendDescriptorType_t kind) {
        require(cudnnBackendCreateDescriptor(kind, &own));
        const auto destroy = [](void* d) { cudnnBackendDestroyDescriptor(Descriptor(d)); };
        owner.emplace_back((void*)own, destroy);
    }
    Builder& many(Name name, cudnnBackendAttributeType_t type, I count, const void* values) {
        return require(cudnnBackendSetAttribute(own, name, type, count, values)), *this;
    }
    template <class E> Builder& one(Name name, cudnnBackendAttributeType_t type, E value) {
        return many(name, type, 1, &value);
    }
    Builder& link(Name name, Descriptor other) {
        return one(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, other);
    }
    bool is_accepted() { return cudnnBackendFinalize(own) == CUDNN_STATUS_SUCCESS; }
    Descriptor done() { return require(cudnnBackendFinalize(own)), own; }
};

// What plans are made for: the GPU behind a handle. Tests put a description of one in its place.
struct Handle {
    cudnnHandle_t own;
    Handle() { require(cudnnCreate(&own)); }
    void give(Builder& b, Builder::Name name) const { b.one(name, CUDNN_TYPE_HANDLE, own); }
    void for_graph(Builder& b) const { give(b, CUDNN_ATTR_OPERATIONGRAPH_HANDLE); }
    void for_heuristic(Builder&) const {}
    void for_plan(Builder& b) const { give(b, CUDNN_ATTR_EXECUTION_PLAN_HANDLE); }
};

// The first plan of cuDNN's heuristic that repeats its bits, rounds no more than it may, needs no
// compiler, and asks for no more than `room` of workspace. None is chosen by timing.
struct Plan {
    Descriptor chosen = nullptr;
    I workspace = 0;

    template <class Device>
    Plan(const Problem& problem, const Device& device, I room) : p(problem) {
        const std::vector<Descriptor> all = operations();
        Builder graph(kept, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
        device.for_graph(graph);
        graph.many(CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, all.size(),
                   all.data());
        if (!graph.is_accepted()) return;
        for (auto mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
            Builder heuristic(kept, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
            device.for_heuristic(heuristic);
            heuristic.link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph.own)
                .one(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, mode);
            if (heuristic.is_accepted()) choose(heuristic.own, device, room);
            if (chosen) return;
        }
    }

    // `operands` has one for each `Operand`, which is null where the problem has none.
    void run(cudnnHandle_t handle, const void* const* operands, void* scratch) const {
        I ids[OPERANDS], count = 0;
        const void* present[OPERANDS];
        for (I i = 0; i < OPERANDS; i++)
            if (operands[i]) ids[count] = i + 1, present[count++] = operands[i];
        Builder::Owner owner;
        const Descriptor pack = Builder(owner, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
            .many(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, count, present)
            .many(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, count, ids)
            .one(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, scratch).done();
        require(cudnnBackendExecute(handle, chosen, pack));
    }

private:
    Problem p;
    Builder::Owner kept;

    // Ids past the operands' are those of float32 values between two operations.
    Descriptor tensor(I id, I first, I channels, const I* size) {
        const I rank = 2 + p.axes;
        I dims[5] = {first, channels}, steps[5], step = p.channels_last ? channels : 1;
        for (I i = rank - 1; i > 1; i--)
            dims[i] = size[i + 3 - rank], steps[i] = step, step *= dims[i];
        steps[1] = p.channels_last ? 1 : step, steps[0] = p.channels_last ? step : step * channels;
        const cudnnDataType_t types[] = {CUDNN_DATA_FLOAT, CUDNN_DATA_HALF, CUDNN_DATA_BFLOAT16};
        const cudnnDataType_t type = types[id < OPERANDS ? p.type : 0];
        return Builder(kept, CUDNN_BACKEND_TENSOR_DESCRIPTOR)
            .one(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, type)
            .many(CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, rank, dims)
            .many(CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, rank, steps)
            .one(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id + 1)
            .one(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, I(16))
            .one(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, id >= OPERANDS).done();
    }

    Descriptor pointwise(cudnnPointwiseMode_t mode, Descriptor in, Descriptor other,
                         Descriptor out) {
        const Descriptor kind = Builder(kept, CUDNN_BACKEND_POINTWISE_DESCRIPTOR)
            .one(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
            .one(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, CUDNN_TYPE_NAN_PROPOGATION,
                 CUDNN_PROPAGATE_NAN)
            .one(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT).done();
        Builder op(kept, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
        if (other) op.link(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, other);
        return op.link(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, kind)
            .link(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, in)
            .link(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, out).done();
    }

    Descriptor convolution(Descriptor y) {
        const I skipped = 3 - p.axes;
        const Descriptor x = tensor(X, p.N, p.ins, p.x);
        const Descriptor w = tensor(W, p.outs, p.ins / p.groups, p.kernel);
        const Descriptor window = Builder(kept, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
            .one(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
            .one(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE,
                 CUDNN_CROSS_CORRELATION)
            .one(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, p.axes)
            .many(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, p.axes, p.before + skipped)
            .many(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, p.axes, p.after + skipped)
            .many(CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, p.axes, p.dilation + skipped)
            .many(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, p.axes,
                  p.stride + skipped)
            .done();
#define OF(PASS, NAME) CUDNN_ATTR_OPERATION_CONVOLUTION_##PASS##_##NAME
#define OPERATION(KIND, PASS, OF_X, OF_W, OF_Y)                                            \
    Builder(kept, CUDNN_BACKEND_OPERATION_CONVOLUTION_##KIND##_DESCRIPTOR)                  \
        .link(OF(PASS, OF_X), x).link(OF(PASS, OF_W), w).link(OF(PASS, OF_Y), y)           \
        .link(OF(PASS, CONV_DESC), window).one(OF(PASS, ALPHA), CUDNN_TYPE_FLOAT, 1.f)     \
        .one(OF(PASS, BETA), CUDNN_TYPE_FLOAT, float(p.accumulates)).done()
        return p.pass == FORWARD      ? OPERATION(FORWARD, FORWARD, X, W, Y)
               : p.pass == INPUT_GRAD ? OPERATION(BACKWARD_DATA, BWD_DATA, DX, W, DY)
                                      : OPERATION(BACKWARD_FILTER, BWD_FILTER, X, DW, DY);
#undef OPERATION
#undef OF
    }

    // The convolution, and then those of the sum, the bias and the ReLU that it has.
    std::vector<Descriptor> operations() {
        const I ones[3] = {1, 1, 1};
        I left = p.add + p.bias + p.relu;
        const auto result = [&] { return tensor(left ? OPERANDS + left : I(Y), p.N, p.outs, p.y); };
        Descriptor value = result();
        std::vector<Descriptor> all = {convolution(value)};
        const auto then = [&](cudnnPointwiseMode_t mode, Descriptor other) {
            const Descriptor next = (left--, result());
            all.push_back(pointwise(mode, value, other, next)), value = next;
        };
        if (p.add) then(CUDNN_POINTWISE_ADD, tensor(ADD, p.N, p.outs, p.y));
        if (p.bias) then(CUDNN_POINTWISE_ADD, tensor(BIAS, 1, p.outs, ones));
        if (p.relu) then(CUDNN_POINTWISE_RELU_FWD, nullptr);
        return all;
    }

    static I get(Descriptor d, Builder::Name name, cudnnBackendAttributeType_t type, I most,
                 void* to) {
        I count = 0;
        return require(cudnnBackendGetAttribute(d, name, type, most, &count, to)), count;
    }

    bool suits(Descriptor config) const {
        Builder::Owner owner;
        Descriptor engine = Builder(owner, CUDNN_BACKEND_ENGINE_DESCRIPTOR).own;
        get(config, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &engine);
        int notes[32];
        I i = get(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, 32, notes);
        while (i--)
            switch (notes[i]) {
                case CUDNN_NUMERICAL_NOTE_TENSOR_CORE:  // which for float32 means TF32
                    if (p.type || p.tf32) break;
                    return false;
                case CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC:
                case CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS:
                case CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION:
                case CUDNN_NUMERICAL_NOTE_WINOGRAD:  // these two mix in what no window holds
                case CUDNN_NUMERICAL_NOTE_FFT: return false;
            }
        i = get(engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, 32, notes);
        while (i--)
            if (notes[i] == CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) return false;
        return true;
    }

    template <class Device> void choose(Descriptor heuristic, const Device& device, I room) {
        const auto results = [&](I most, Descriptor* to) {
            const Builder::Name name = CUDNN_ATTR_ENGINEHEUR_RESULTS;
            return get(heuristic, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, most, to);
        };
        Builder::Owner offered;
        std::vector<Descriptor> configs(results(0, nullptr));
        for (Descriptor& config : configs)
            config = Builder(offered, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR).own;
        const I count = configs.empty() ? 0 : results(configs.size(), configs.data());
        for (I i = 0; i < count; i++) {
            if (!suits(configs[i])) continue;
            Builder plan(offered, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
            device.for_plan(plan);
            plan.link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configs[i]);
            if (!plan.is_accepted()) continue;  // the heuristic also lists engines that refuse
            get(plan.own, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1,
                &workspace);
            if (workspace > room) continue;
            kept.push_back(offered[i]), kept.push_back(offered.back()), chosen = plan.own;
            return;
        }
    }
};

// One thread's handle, and its plans by their problems.
struct Cudnn {
    static constexpr size_t MOST_PLANS = 16384;
    Handle handle;
    std::map<std::array<I, sizeof(Problem) / sizeof(I)>, Plan> plans;

    static Cudnn& own() {
        thread_local Cudnn* const made = new Cudnn;  // never destroyed: CUDA may be gone by then
        return *made;
    }
    const Plan& plan(const Problem& problem, I room) {
        decltype(plans)::key_type key;
        memcpy(key.data(), &problem, sizeof problem);
        const auto found = plans.find(key);
        if (found != plans.end()) return found->second;
        if (plans.size() >= MOST_PLANS) plans.clear();
        return plans.emplace(key, Plan(problem, handle, room)).first->second;
    }
};
"""
