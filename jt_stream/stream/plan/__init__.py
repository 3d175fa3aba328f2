"""Tiles, phases, masks and memory, by integer arithmetic. No Jittor."""
