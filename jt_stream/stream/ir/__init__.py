"""The graph: named operations, tensor specs, layouts, and passes over it. No Jittor."""
