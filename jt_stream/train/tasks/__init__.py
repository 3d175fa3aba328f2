"""What is learned from a slide: the model's head, the loss and the measures."""
