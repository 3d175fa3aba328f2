"""The error for a module that cannot be streamed."""


class UnstreamableError(ValueError):
    """The module cannot be streamed exactly on this image. Raised before any pixel is read."""
