"""What is learned from an item: its target, the model's head, the loss and the measures."""
