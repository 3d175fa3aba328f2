"""The fast recipe for small images: networks as data, optimisers, batches on the device, steps."""
