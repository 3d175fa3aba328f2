"""What stored numbers mean: colours, measurements or labels."""
