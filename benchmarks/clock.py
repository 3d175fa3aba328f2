"""The timing method that our runs and every peer's share."""

import statistics
import time


def sample(run, seconds=0.15):
    """Time as many calls of `run` as fit in `seconds`, and at least one."""
    times, start = [], time.perf_counter()
    while not times or time.perf_counter() - start < seconds:
        before = time.perf_counter()
        run()
        times.append(time.perf_counter() - before)
    return times


def take_turns(samplers, rounds=5):
    """Return each sampler's median time, and its interquartile range as a share of that.

    The samplers alternate, so that a drift in the machine's speed affects all alike. A first round
    warms up.
    """
    times = {name: [] for name in samplers}
    for turn in range(rounds + 1):
        for name, sampler in samplers.items():
            found = sampler()
            if turn:
                times[name].append(statistics.median(found))
    quartiles = {k: statistics.quantiles(v, n=4, method="inclusive") for k, v in times.items()}
    return {name: (mid, (high - low) / mid) for name, (low, mid, high) in quartiles.items()}
