"""The arguments of a streamed call, checked: images, targets, masks and output files."""
