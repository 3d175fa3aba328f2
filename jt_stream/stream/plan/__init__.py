"""Plans the tiles, phases, masks and memory of a graph by integer arithmetic, without Jittor."""
