"""`Patches`, the Jittor module that users wrap around an encoder."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jittor as jt
from numpy.typing import NDArray

from ..kernels.device import cuda_runtime
from ..kernels.device.memory import uses_gpu_memory
from ..ops.foreign import is_pytorch_module
from ..ops.function import FirstOrder, Grads, from_numpy, snapshot, substituted, trainable
from ..ops.threads import TURN, grad_is_off
from ..stream.exec.process_group import ProcessGroup
from .sweep import Backend, Embedded, Encoded, Settings, Sweep, refuse_live_norms


class Patches(jt.Module):
    """Runs `encoder` on each patch of an image, with the gradients of running all at once.

    The encoder takes (N, C, size, size) and gives (N, features). Call this on an opened image or an
    array (1, C, H, W), with a `mask`, `mean` and `std` as for `Stream`. The result has the
    `.embeddings` of the patches that overlap the mask, and their `.positions` as (top, left).

    One `batch` of activations is in memory, and more as far as `memory`, such as "8GB" for the
    process or the GPU, allows. The backward pass recomputes the rest with the same dropout, but for
    patches that no gradient reaches. With `distribute="patches"`, MPI ranks share each image.
    """

    def __init__(
        self,
        encoder: jt.Module,
        size: int,
        batch: int | None = None,
        memory: str | int | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        *,
        distribute: str | None = None,
    ) -> None:
        if not isinstance(encoder, jt.Module):
            remedy = " Use jt_stream.torch.Patches." * is_pytorch_module(encoder)
            raise TypeError(f"js.Patches takes a jt.Module, not {type(encoder).__name__}.{remedy}")
        self.encoder = encoder
        self._settings = Settings(size, batch, memory, mean, std, distribute)

    def execute(self, image: Any, mask: Any = None) -> Embedded:
        layers = self.encoder.named_modules()
        refuse_live_norms([n for n, m in layers if isinstance(m, jt.nn.BatchNorm) and m.is_train])
        with TURN, _own_random_numbers():
            backend = _Jittor(self.encoder, ProcessGroup(self._settings.is_shared))
            sweep = self._settings.sweep(backend, image, mask)
        if not backend.learned:
            return Embedded(_as_var(sweep.embeddings).stop_grad(), sweep.positions)
        return Embedded(_Embeddings(sweep, backend)(*backend.learned), sweep.positions)


def _as_var(array: NDArray[Any]) -> jt.Var:
    return from_numpy(array, array.dtype.name)


def _draw() -> int:
    return int(jt.random([1], "float64").item() * 2**30)


@contextlib.contextmanager
def _own_random_numbers() -> Iterator[None]:
    """Let the block set seeds. Jittor cannot restore its generator, so that goes on from a draw."""
    jt.sync_all()  # random operations are lazy
    following = _draw()
    try:
        yield
    finally:
        jt.set_seed(following)


class _Jittor(Backend):
    def __init__(self, encoder: jt.Module, group: ProcessGroup) -> None:
        self._encoder, self.group, self.rank, self.ranks = encoder, group, group.rank, group.size
        parameters = encoder.parameters()
        self.dtype = "float64" if any(p.dtype == "float64" for p in parameters) else "float32"
        self.learned = [] if grad_is_off() else list(filter(trainable, parameters))
        self.learned_bytes, self.on_gpu = sum(p.nbytes for p in self.learned), uses_gpu_memory()
        #: The parameters as they are now, for both passes, and the sums of their gradients.
        self._held = list(map(snapshot, self.learned))
        self.totals: list[jt.Var | None] = [None] * len(self.learned)

    def draw_seed(self) -> int:
        return _draw()

    def encode(self, pixels: NDArray[Any], seed: int, keeps_graph: bool) -> Encoded:
        jt.set_seed(seed)
        untouched = _draw()
        jt.set_seed(seed)
        # Both passes build the same graph, so that its random operations run in the same order.
        with substituted(self.learned, self._held):
            result = self._encoder(_as_var(pixels).stop_grad())
        if not isinstance(result, jt.Var):
            raise TypeError(f"the encoder must return one Var, not a {type(result).__name__}")
        values = result.numpy()
        return Encoded(values, result if keeps_graph else None, _draw() != untouched)

    def add_gradient(self, result: Any, upstream: NDArray[Any]) -> None:
        parts = jt.grad((result * _as_var(upstream).stop_grad()).sum(), self._held)
        pairs = zip(self.totals, parts, strict=True)
        self.totals = [(part if own is None else own + part).stop_grad() for own, part in pairs]
        jt.sync(self.totals)

    def saved_bytes(self, pixels: NDArray[Any]) -> int:
        before = self._used()
        with jt.enable_grad():
            result = self._encoder(_as_var(pixels))
        jt.sync([result] if isinstance(result, jt.Var) else [])
        return self._used() - before

    def _used(self) -> int:
        jt.sync_all(True)
        jt.gc()
        info = jt.get_mem_info()
        return int(info.total_cuda_used if self.on_gpu else info.total_cpu_used)

    def gpu_bytes(self) -> tuple[float, float]:
        return self._used(), cuda_runtime.runtime().free_bytes()

    def gather(self, item: Any) -> list[Any]:
        return self.group.gather(item)


class _Embeddings(FirstOrder):
    """Joins a sweep's embeddings to the parameters that gave them."""

    def __init__(self, sweep: Sweep, backend: _Jittor) -> None:
        self._sweep, self._backend = sweep, backend

    def execute(self, *parameters: jt.Var) -> jt.Var:
        return _as_var(self._sweep.embeddings)

    def backward(self, upstream: Grads) -> Grads:
        backend, (given,) = self._backend, upstream
        assert given is not None
        backend.group.require_alike("head and labels", [given])
        with TURN, jt.enable_grad(), _own_random_numbers():
            self._sweep.backward(given.numpy())
        totals, backend.totals = backend.totals, [None] * len(backend.totals)
        pairs = zip(totals, backend.learned, strict=True)
        found = (jt.zeros_like(p) if total is None else total for total, p in pairs)
        return [backend.group.summed(total, tuple(total.shape)) for total in found]
