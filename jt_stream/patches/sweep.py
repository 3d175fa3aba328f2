"""The two passes over an image's patches, for an encoder in any framework.

The forward pass computes all embeddings and keeps few graphs. Once the embeddings' gradient is
known, the backward pass runs each batch again with a graph, and adds up the parameters' gradients.
"""

from __future__ import annotations

import math
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from ..ops.arguments import integers, per_channel
from ..stream.plan.memory import policy
from ..stream.plan.memory.units import format_bytes, parse_bytes
from .grid import AHEAD, Grid

#: The largest batch that is chosen by itself. On a CPU, larger ones fall out of the cache.
CPU_BATCH, GPU_BATCH = 8, 128
#: A batch at work takes this many times the activations that it saves, and a kept one this many.
WORKING, KEPT = 1.6, 1.2
#: A learned parameter's bytes count this often: its gradient in all stages, and two moments.
COPIES = 7
#: The embeddings' bytes count this often, with their gradients and a head's copies.
EMBEDDING_COPIES = 6


class Encoded(NamedTuple):
    """What an encoder gave for one batch."""

    values: NDArray[Any]
    #: The framework's own result with its graph, or None if that was not kept.
    result: Any
    #: Whether the encoder drew random numbers, so that the batch must stay as it is.
    is_random: bool


class Backend(ABC):
    """An encoder in its framework, for the length of one call."""

    #: The dtype of the pixels that the encoder takes.
    dtype: str
    on_gpu: bool
    #: The bytes of the parameters that take a gradient, or 0 if none does in this call.
    learned_bytes: int
    #: The share by which embeddings may differ between two runs that round otherwise.
    slack: float = 1e-3
    #: This process among those that share the patches.
    rank, ranks = 0, 1

    @abstractmethod
    def draw_seed(self) -> int:
        """Return a number from the framework's own generator, from which batches' seeds follow."""

    @abstractmethod
    def encode(self, pixels: NDArray[Any], seed: int, keeps_graph: bool) -> Encoded: ...

    @abstractmethod
    def add_gradient(self, result: Any, upstream: NDArray[Any]) -> None:
        """Differentiate one batch's result, and add that to the parameters' gradients."""

    @abstractmethod
    def saved_bytes(self, pixels: NDArray[Any]) -> int:
        """Return the bytes that a batch's graph holds beside the weights, if all layers learn."""

    @abstractmethod
    def gpu_bytes(self) -> tuple[float, float]:
        """Return the GPU's memory that this process uses, and what is free."""

    @abstractmethod
    def gather(self, item: Any) -> list[Any]:
        """Return every rank's item."""


class Embedded(NamedTuple):
    """An image's patches as an encoder sees them, in raster order."""

    #: A Var or a tensor of (patches, features).
    embeddings: Any
    #: The top and left of each patch, in the image's pixels.
    positions: Any


class Fit(NamedTuple):
    """How a call uses its memory."""

    batch: int
    #: The bytes that one batch's graph holds, and those that are left for more such graphs.
    batch_bytes: float
    spare: float


class Settings:
    """The checked arguments of a `Patches`, and the memory that its calls share."""

    def __init__(
        self, size: Any, batch: Any, memory: Any, mean: Any, std: Any, distribute: str | None
    ) -> None:
        (self.size,) = integers("size", size, (1,), least=1)
        self.batch = None if batch is None else integers("batch", batch, (1,), least=1)[0]
        self.memory = None if memory is None else parse_bytes(memory)
        self.mean, self.std = per_channel("mean", mean, 0), per_channel("std", std, 1)
        if distribute not in (None, "patches"):
            raise ValueError(f'distribute must be "patches" or None, not {distribute!r}')
        self.is_shared = bool(distribute)
        #: By device, dtype and shape: the bytes that a graph holds for each patch and once, and the
        #: memory that was used and free at first.
        self._measured: dict[Any, tuple[float, ...]] = {}
        self._sweeps = weakref.WeakSet[Sweep]()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_measured": {}, "_sweeps": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _sweeps=weakref.WeakSet())

    def sweep(self, backend: Backend, image: Any, mask: Any) -> Sweep:
        """Run the forward pass over an image."""
        grid = Grid(image, self.size, mask, self.mean, self.std)
        batch, batch_bytes, spare = self.fit(backend, grid.patch_shape, grid.cache_bytes)
        facts = backend.gather((batch, len(grid.positions), grid.positions.sum()))
        if len({own[1:] for own in facts}) > 1:
            raise ValueError('with distribute="patches", every rank must pass the same image')
        held = sum(own.kept_bytes for own in self._sweeps)
        sweep = Sweep(backend, grid, min(facts)[0], KEPT * batch_bytes)
        # The last batch's graph can stay where it is, unless an earlier call has left one.
        sweep.forward(spare - held, least=int(not held))
        self._sweeps.add(sweep)
        return sweep

    def fit(self, backend: Backend, shape: Sequence[int], held: int) -> Fit:
        """Choose the batch for patches of a `shape`, while readers hold `held` bytes."""
        if (key := (backend.on_gpu, backend.dtype, backend.slack, *shape)) not in self._measured:
            one, two = (backend.saved_bytes(np.zeros((n, *shape), backend.dtype)) for n in (1, 2))
            each: float = max(two - one, 8 * math.prod(shape) * (1 + AHEAD))
            on_host = psutil.Process().memory_info().rss, policy.available_bytes()
            used, free = backend.gpu_bytes() if backend.on_gpu else on_host
            self._measured[key] = each, max(one - each, 0), used, free
        each, once, used, free = self._measured[key]
        total = min(self.memory or math.inf, used + free)
        room = total - used - COPIES * backend.learned_bytes - (0 if backend.on_gpu else held)
        most = int((room / WORKING - once) // each)
        batch = self.batch or max(min(most, GPU_BATCH if backend.on_gpu else CPU_BATCH), 1)
        spare = room - WORKING * (batch_bytes := once + batch * each)
        # A batch that was chosen earlier may use up the margin that it was chosen with.
        if backend.learned_bytes and (batch_bytes > room if self.batch else spare < 0):
            raise MemoryError(
                f"a batch of {batch} needs about {format_bytes(total - spare)} in all, and there "
                f"is {format_bytes(total)}. Allow more memory, or take a smaller batch, or let "
                "less of the encoder learn."
            )
        return Fit(batch, batch_bytes, spare * (1 if self.memory else policy.SPARE_SHARE))


class Sweep:
    """One call's passes. Ranks take the batches in turn."""

    def __init__(self, backend: Backend, grid: Grid, batch: int, batch_bytes: float) -> None:
        self._backend, self._grid, self._batch = backend, grid, batch
        self._batch_bytes, self._seed = batch_bytes, backend.draw_seed()
        self.positions = grid.positions
        self._groups = self._shared_out(np.arange(len(grid.positions)))
        self._kept: dict[int, Any] = {}
        self._is_random = False

    @property
    def kept_bytes(self) -> float:
        return len(self._kept) * self._batch_bytes

    def _shared_out(self, patches: NDArray[Any]) -> list[NDArray[Any]]:
        starts = range(0, len(patches), self._batch)[self._backend.rank :: self._backend.ranks]
        return [patches[start : start + self._batch] for start in starts]

    def _pixels(self, groups: Sequence[Any]) -> Any:
        threads = max(len(os.sched_getaffinity(0)) - 1, 1) if self._backend.on_gpu else 1
        return self._grid.batches(groups, self._backend.dtype, threads)

    def _encode(self, pixels: NDArray[Any], group: NDArray[Any], keeps_graph: bool) -> Encoded:
        seed = np.random.SeedSequence([self._seed, int(group[0])]).generate_state(1)[0]
        encoded = self._backend.encode(pixels, int(seed >> 1), keeps_graph)
        if encoded.values.ndim != 2 or len(encoded.values) != len(group):
            raise ValueError(
                f"the encoder gives {encoded.values.shape} for {len(group)} patches. It must give "
                "one row of features for each, so pool its map or take its class token."
            )
        return encoded

    def forward(self, room: float, least: int) -> None:
        """Compute `embeddings`. Keep the `least` last batches' graphs, and more in `room`."""
        groups, values = self._groups, np.empty((0, 0))
        for number, pixels in enumerate(self._pixels(groups)):
            count = least + max(room - EMBEDDING_COPIES * values.nbytes, 0) // self._batch_bytes
            keeps_graph = bool(self._backend.learned_bytes) and number >= len(groups) - count
            encoded = self._encode(pixels, groups[number], keeps_graph)
            if not number:
                shape = len(self.positions), encoded.values.shape[1]
                values = np.zeros(shape, encoded.values.dtype)
            values[groups[number]] = encoded.values
            self._is_random |= encoded.is_random
            if encoded.result is not None:
                self._kept[number] = encoded.result
        if self._backend.ranks > 1:
            own = [(group, values[group]) for group in groups]
            shares = self._backend.gather((own, self._is_random))
            first = shares[0][0][0][1]
            values = np.zeros((len(self.positions), first.shape[1]), first.dtype)
            for group, part in (pair for share, _ in shares for pair in share):
                values[group] = part
            self._is_random = any(is_random for _, is_random in shares)
        self.embeddings = values

    def backward(self, upstream: NDArray[Any]) -> None:
        """Add this rank's share of the gradients. Patches that `upstream` misses are skipped."""
        kept, self._kept = self._kept, {}
        groups, reached = self._groups, upstream.any(1)
        if not self._is_random and 2 * reached.sum() < len(reached):
            kept, groups = {}, self._shared_out(np.flatnonzero(reached))
        order = [n for n in reversed(range(len(groups))) if reached[groups[n]].any()]
        batches = self._pixels([groups[number] for number in order if number not in kept])
        for number in order:
            result = kept.pop(number, None)
            if result is None:
                result = self._recomputed(next(batches), groups[number])
            self._backend.add_gradient(result, upstream[groups[number]])

    def _recomputed(self, pixels: NDArray[Any], group: NDArray[Any]) -> Any:
        encoded, first = self._encode(pixels, group, True), self.embeddings[group]
        if np.linalg.norm(encoded.values - first) > self._backend.slack * np.linalg.norm(first):
            raise RuntimeError(
                "the encoder gives other embeddings in the backward pass, which runs it again. "
                "Leave the image, the weights and the mode alone until then, and let the encoder "
                "neither mix patches nor draw random numbers outside its framework."
            )
        return encoded.result


def refuse_live_norms(names: Sequence[str]) -> None:
    if names:
        raise ValueError(
            f"{names[0] or 'the encoder'} is a BatchNorm that takes its batch's statistics, and so "
            "mixes patches. Put it on its running statistics: by eval() in PyTorch, or by "
            "js.freeze_norm_stats in Jittor."
        )
