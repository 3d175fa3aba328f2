"""How each Jittor function is streamed. Importing this registers the rules."""

from . import (  # noqa: F401
    assignment,
    convolutions,
    elementwise,
    functions,
    indexing,
    joining,
    lookups,
    losses,
    norms,
    pixels,
    pools,
    products,
    reductions,
    reindex,
    shapes,
    signals_and_volumes,
)
