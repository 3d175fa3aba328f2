"""The training loop that the fast recipe and studies share."""
