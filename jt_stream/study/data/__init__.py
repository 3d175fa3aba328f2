"""Tables of labels, their splits, and the preprocessing of images. None of it starts Jittor."""
