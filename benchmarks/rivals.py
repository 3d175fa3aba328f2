"""Finds the fastest way to run a PyTorch step, once it is fully warm."""

import statistics

from processes import KEEP_MEMORY, start_peer

HUGE_PAGES = KEEP_MEMORY | {"THP_MEM_ALLOC_ENABLE": "1"}
#: A step that is no more than this much faster than all before it ends the warm-up.
SETTLED, MOST_WARM_STEPS = 0.95, 8


def warm(ask):
    """Take steps until their time stops falling. Returns the least."""
    least = ask("step")
    for _ in range(MOST_WARM_STEPS):
        seconds = ask("step")
        if seconds > SETTLED * least:
            return min(seconds, least)
        least = seconds
    return least


def fastest(serve, *arguments):
    """The warm peer that is fastest, and a word on how it runs.

    `serve(pipe, *arguments, compiled)` runs eagerly with and without huge pages, and then under
    `torch.compile` with the better of the two. Each challenger takes turns with the best so far.
    """

    def entrant(compiled, environment):
        warm(ask := start_peer(serve, *arguments, compiled, environment=environment))
        return ask, compiled, environment

    def winner(*both):
        rounds = zip(*([ask("step") for ask, *_ in both] for _ in range(2)), strict=True)
        first, second = map(min, rounds)
        best, other = both if first <= second else both[::-1]
        other[0](None)
        return best

    best = winner(entrant(False, HUGE_PAGES), entrant(False, KEEP_MEMORY))
    ask, compiled, environment = winner(best, entrant(True, best[2]))
    return ask, ("compiled" if compiled else "eager") + ", huge pages" * (environment is HUGE_PAGES)


def with_spread(times):
    """The median, and half the range as a share of it."""
    middle = statistics.median(times)
    return f"{middle:.1f} ±{(max(times) - min(times)) / 2 / middle:.0%}"
