"""The graph of a traced module: its operations, their types, and the passes that rewrite it."""
