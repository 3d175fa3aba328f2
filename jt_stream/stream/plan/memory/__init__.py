"""What a pass keeps, recomputes or spills, and the tile that fits a budget."""
