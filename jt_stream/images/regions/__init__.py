"""Regions of an image: masks, the tissue on a slide, and GeoJSON shapes."""
