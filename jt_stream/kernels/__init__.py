"""Inline C++ source strings and their `jt.code` calls. Callers have checked every shape."""
