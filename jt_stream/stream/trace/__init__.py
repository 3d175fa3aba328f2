"""Runs a module on a proxy, and records what it does as a graph."""
