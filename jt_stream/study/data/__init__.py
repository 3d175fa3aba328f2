"""Tables of labels, their splits, and the preprocessing of items."""
