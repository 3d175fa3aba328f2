"""`jt-stream demo`, with the network that it trains and the images that it generates."""
