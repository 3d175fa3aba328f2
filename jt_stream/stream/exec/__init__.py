"""Lowers the phases of a schedule to tile programs, and runs them over the tiles."""
