"""Per-pixel arithmetic as expression trees, with their derivatives. Nothing here imports Jittor."""
