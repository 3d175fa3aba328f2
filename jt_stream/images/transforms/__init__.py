"""Images that are computed from others as they are read."""
