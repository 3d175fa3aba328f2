"""Intercepts Jittor's functions, for the tracer, per-sample gradients and mixed precision."""
