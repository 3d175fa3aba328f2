"""The nodes of a streamed graph."""
