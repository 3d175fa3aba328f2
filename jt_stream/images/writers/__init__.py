"""Writers of maps: GeoTIFF, pyramidal TIFF and NIfTI."""
