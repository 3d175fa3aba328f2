"""Traces a module to a graph, plans its tiles, and runs a tile program over them."""
