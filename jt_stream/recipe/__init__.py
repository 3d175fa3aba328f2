"""Small parts for training quickly: networks as data, optimisers, resident data and the loop."""
