"""What stored numbers mean: colours, measurements, labels or missing pixels."""
