"""How one pass gives a gradient for each sample."""
