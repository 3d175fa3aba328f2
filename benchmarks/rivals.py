"""Finds the fastest way to run a PyTorch step, once it is fully warm."""

import itertools
import statistics

import numpy as np
from processes import KEEP_MEMORY

HUGE_PAGES = KEEP_MEMORY | {"THP_MEM_ALLOC_ENABLE": "1"}
#: A step that is no more than this much faster than all before it ends the warm-up.
SETTLED, MOST_WARM_STEPS = 0.95, 8
TRIAL_STEPS = 4


def warm(ask):
    """Take steps until their time stops falling, and return the shortest time."""
    least = ask("step")
    for _ in range(MOST_WARM_STEPS):
        seconds = ask("step")
        if seconds > SETTLED * least:
            return min(seconds, least)
        least = seconds
    return least


def fastest_set_up(trial, layouts):
    """Find the fastest layout for an eager step, and whether huge pages help.

    `trial(layout, environment)` starts a peer on a small input. The peers take turns, since a
    shared machine's speed drifts.
    """
    set_ups = list(itertools.product(layouts, (HUGE_PAGES, KEEP_MEMORY)))
    peers = [trial(*own) for own in set_ups]
    least = np.min([[ask("step") for ask in peers] for _ in range(TRIAL_STEPS)], axis=0)
    for ask in peers:
        ask(None)
    return set_ups[least.argmin()]


def eager_or_compiled(start):
    """Warm up `start(compiled)` both ways, and return the faster peer and its name."""
    warm(eager := start(False))
    seconds = warm(compiled := start(True))
    peers = [(eager, "eager"), (compiled, "compiled")]
    best, other = peers if min(eager("step"), eager("step")) <= seconds else peers[::-1]
    other[0](None)
    return best


def described(layout, environment, how):
    layout = "channels last" if "last" in layout else "planar"
    return f"{layout}, {how}" + ", huge pages" * (environment is HUGE_PAGES)


def with_spread(times):
    """Format the median time, with half the range as a share of it."""
    middle = statistics.median(times)
    return f"{middle:.1f} ±{(max(times) - min(times)) / 2 / middle:.0%}"
