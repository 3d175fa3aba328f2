"""The graph: named operations, tensor specs and layouts, and passes over it. No Jittor."""
