"""Memory policy: what a pass keeps, recomputes or spills, and which tile fits a budget."""
