"""What is learned from a slide: its target, the model's head, the loss and the measures."""
