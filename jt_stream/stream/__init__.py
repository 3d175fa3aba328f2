"""Trace a module to a graph, plan its tiles and sweep them."""
