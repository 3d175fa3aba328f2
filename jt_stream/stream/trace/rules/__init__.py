"""The streaming rule of each Jittor function. Importing this package registers them."""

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
