"""Studies: from a table of images and labels to trained models, predictions and reports."""
