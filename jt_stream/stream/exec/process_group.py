"""The MPI ranks that share one image. Each sweeps its own block, and all get the whole result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...kernels.device.memory import download, upload, uses_gpu_memory
from ...ops import ranks

Item = TypeVar("Item")
#: How many values of each Var the ranks compare, and how far a GPU's rounding may part them.
SAMPLE, SLACK = 1024, 1e-4


class ProcessGroup:
    """All ranks if `shared`, and otherwise this process alone, which exchanges nothing."""

    def __init__(self, shared: bool) -> None:
        self.rank, self.size = int(jt.rank if shared else 0), int(jt.world_size if shared else 1)

    def gather(self, item: Item) -> list[Item]:
        return ranks.gather(item) if self.size > 1 else [item]

    def anywhere(self, holds: bool) -> bool:
        """Return whether a condition holds on any rank."""
        if self.size > 1:
            jt.sync_all()  # as in `require_equal`
        return any(self.gather(holds))

    def require_equal(self, what: str, item: Any) -> None:
        jt.sync_all()  # an optimiser's lazy reductions come first on every rank
        if any(other != item for other in self.gather(item)):
            raise ValueError(f'with distribute="blocks", every rank must pass the same {what}')

    def require_alike(self, what: str, variables: Iterable[jt.Var | None]) -> None:
        """Raise unless a sample of each Var agrees on all ranks, up to rounding."""
        if self.size == 1:
            return
        jt.sync_all()
        flats = [np.zeros(0) if v is None else download(v).ravel() for v in variables]
        samples = [flat[:: flat.size // SAMPLE + 1].astype(float) for flat in flats]
        first, *others = self.gather(samples)
        if not all(_alike(first, other) for other in others):
            raise ValueError(
                f'with distribute="blocks", every rank must have the same {what}. Call '
                "jt.set_global_seed(seed, different_seed_for_mpi=False) before building the model, "
                "and give all ranks the same labels."
            )

    def summed(self, own: jt.Var | None, shape: tuple[int, ...]) -> jt.Var | None:
        """Return the sum of a Var over the ranks. None stands for zeros in float64."""
        if self.size == 1:
            return own
        total = np.zeros(shape) if own is None else download(own).reshape(shape)
        ranks.add_up(total)  # on a CPU, in the Var's own memory
        return upload(total, total.dtype.name) if own is None or uses_gpu_memory() else own


def _alike(first: Sequence[NDArray[Any]], second: Sequence[NDArray[Any]]) -> bool:
    with np.errstate(invalid="ignore"):  # NaN is passed on, as in one process
        return len(first) == len(second) and not any(
            a.shape != b.shape or np.linalg.norm(a - b) > SLACK * np.linalg.norm(a)
            for a, b in zip(first, second, strict=True)
        )
