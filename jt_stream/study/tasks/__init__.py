"""Tasks: what is learned from an image, with its labels, loss, measures and figures."""
