"""Regions of an image: masks, missing pixels, the tissue on a slide, and GeoJSON shapes."""
