"""Studies: from a table of images and labels to trained models, predictions and reports.

An *item* is one slide, scene, scan or other image of the table. A *case* is what takes one loss: an
item, a crop or a patient's bag of items. A *sample* is an item as one step reads it.
"""
