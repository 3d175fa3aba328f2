"""Counts of the work that the engine does in this process, for tests and benchmarks.

| name | counts |
| --- | --- |
| forward tiles, backward tiles | tile programs run, in each direction |
| programs lowered | tile programs that were not in the cache |
| kernel calls, and "calls of" a kernel's function | calls made by the native loop |
| native calls | runs of that loop; one for each tile, unless Jittor replays a layer |
| bytes moved | the maps that kernels read and write |
| operations, library operations | convolutions' products and sums, in our kernels and in cuDNN |
| pixels convolved | output positions of convolutions, times their samples, recomputation included |
| tile seconds | time in the loops over tiles |
| kernel seconds, host seconds | its parts in kernels, and in moving or preparing data |
| seam bytes, bytes on disk | seams kept for a backward pass, and all that is written to scratch |
| passes repeated | backward passes that overflowed in float16 |
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

COUNTS: Any = Counter()


@contextlib.contextmanager
def counting() -> Iterator[Counter[str]]:
    """Give a counter that holds, once the block ends, the work that was done inside it."""
    before, done = COUNTS.copy(), Counter[str]()
    try:
        yield done
    finally:
        done.update(COUNTS - before)
