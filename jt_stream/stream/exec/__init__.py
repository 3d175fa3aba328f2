"""Lowers the phases of a plan to tile programs, and runs them over the tiles."""
