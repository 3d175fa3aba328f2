"""Per-pixel work as trees of named operations, with their derivatives. It needs no Jittor."""
