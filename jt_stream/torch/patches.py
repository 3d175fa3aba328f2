"""`Patches`, the PyTorch module that users wrap around an encoder such as a ViT."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import distributed
from torch.nn.modules.batchnorm import _BatchNorm

from ..patches.sweep import Backend, Embedded, Encoded, Fit, Settings, Sweep, refuse_live_norms
from .call import device_of, on_host
from .encoder_folders import embedding_in

#: The `Backend.slack` of an encoder that computes in half precision.
HALF_SLACK = 0.05


class Patches(torch.nn.Module):
    """Runs `encoder` on each patch of an image, with the gradients of running all at once.

    The arguments and the result are those of `jt_stream.Patches`, with tensors. PyTorch runs the
    encoder, under the autocast of the call. A model from transformers gives its pooled output or
    class token. With `distribute="patches"`, the ranks of `torch.distributed` share each image.
    """

    def __init__(
        self,
        encoder: torch.nn.Module,
        size: int,
        batch: int | None = None,
        memory: str | int | None = None,
        mean: Any = None,
        std: Any = None,
        *,
        distribute: str | None = None,
    ) -> None:
        if not isinstance(encoder, torch.nn.Module):
            raise TypeError(
                f"jt_stream.torch.Patches takes a torch.nn.Module, not {type(encoder).__name__}. "
                "For a Jittor module, use jt_stream.Patches."
            )
        super().__init__()
        self.encoder = encoder
        self._settings = Settings(size, batch, memory, on_host(mean), on_host(std), distribute)

    def forward(self, image: Any, mask: Any = None) -> Embedded:
        if getattr(image, "requires_grad", False) and torch.is_grad_enabled():
            raise ValueError("Patches gives no gradient for the image. Pass image.detach().")
        norms = ((n, m) for n, m in self.encoder.named_modules() if isinstance(m, _BatchNorm))
        refuse_live_norms([name for name, m in norms if m.training or m.running_mean is None])
        backend = _PyTorch(self.encoder, self._settings.is_shared)
        sweep = self._settings.sweep(backend, on_host(image), on_host(mask))
        embeddings = _Embeddings.apply(sweep, backend, *backend.learned)
        return Embedded(embeddings, torch.tensor(sweep.positions))

    def plan(self, channels: int = 3, held: int = 0) -> Fit:
        """Return how a call would use memory now, beside readers that hold `held` bytes."""
        shape = channels, self._settings.size, self._settings.size
        return self._settings.fit(_PyTorch(self.encoder, False), shape, held)


class _PyTorch(Backend):
    def __init__(self, encoder: torch.nn.Module, is_shared: bool) -> None:
        self._encoder, self.device = encoder, device_of(encoder)
        parameters, kind = list(encoder.parameters()), self.device.type
        floats = (p.dtype for p in parameters if p.is_floating_point())
        self._dtype = next(floats, torch.float32)
        self.dtype = "float64" if self._dtype == torch.float64 else "float32"
        self.learned = [p for p in parameters if p.requires_grad and torch.is_grad_enabled()]
        self.learned_bytes, self.on_gpu = sum(p.nbytes for p in self.learned), kind == "cuda"
        self.totals: list[torch.Tensor | None] = [None] * len(self.learned)
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        if self._autocast[2] or self._dtype.itemsize < 4:
            self.slack = HALF_SLACK
        if is_shared and distributed.is_initialized():
            self.rank, self.ranks = distributed.get_rank(), distributed.get_world_size()

    def draw_seed(self) -> int:
        return int(torch.randint(2**31, ()))

    @contextlib.contextmanager
    def _running(self, keeps_graph: bool) -> Iterator[None]:
        # A cast that autocast cached without a graph, or with a freed one, would lose gradients.
        with (
            torch.random.fork_rng([self.device] * self.on_gpu),
            torch.set_grad_enabled(keeps_graph),
            torch.autocast(*self._autocast, cache_enabled=False),
        ):
            yield

    def _tensor(self, pixels: NDArray[Any]) -> torch.Tensor:
        return torch.from_numpy(pixels).to(self.device, self._dtype)

    def encode(self, pixels: NDArray[Any], seed: int, keeps_graph: bool) -> Encoded:
        generators = [torch.default_generator]
        generators += [torch.cuda.default_generators[self.device.index]] if self.on_gpu else []
        with self._running(keeps_graph):
            states = [own.manual_seed(seed).get_state() for own in generators]
            result = embedding_in(self._encoder(self._tensor(pixels)))
            is_same = all(map(torch.equal, states, (own.get_state() for own in generators)))
        values = result.detach().to("cpu", getattr(torch, self.dtype)).numpy()
        return Encoded(values, result if keeps_graph else None, not is_same)

    def add_gradient(self, result: Any, upstream: NDArray[Any]) -> None:
        if not result.requires_grad:  # none of the learned parameters is used
            return
        seeds = torch.from_numpy(upstream).to(result)
        parts = torch.autograd.grad(result, self.learned, seeds, allow_unused=True)
        for number, (total, part) in enumerate(zip(self.totals, parts, strict=True)):
            if part is not None and total is None:
                self.totals[number] = part.to(getattr(torch, self.dtype), copy=True)
            elif part is not None and total is not None:
                total += part

    def saved_bytes(self, pixels: NDArray[Any]) -> int:
        storages = {}

        def note(tensor: torch.Tensor) -> None:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing)
        with torch.inference_mode(False), self._running(True), hooks:
            self._encoder(self._tensor(pixels).requires_grad_().clone())
        weights = {own.untyped_storage().data_ptr() for own in self._encoder.parameters()}
        return sum(storages[start].nbytes() for start in storages.keys() - weights)

    def gpu_bytes(self) -> tuple[float, float]:
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(self.device), torch.cuda.mem_get_info(self.device)[0]

    def gather(self, item: Any) -> list[Any]:
        items = [item] * self.ranks
        if self.ranks > 1:
            distributed.all_gather_object(items, item)
        return items

    def take_totals(self) -> Sequence[torch.Tensor | None]:
        """Return the parameters' gradients, summed over the ranks, and start anew."""
        totals, self.totals = self.totals, [None] * len(self.totals)
        used = zip(*self.gather([total is not None for total in totals]), strict=True)
        for number, is_used in enumerate(map(any, used) if self.ranks > 1 else ()):
            if is_used:
                zeros = torch.zeros_like(self.learned[number], dtype=getattr(torch, self.dtype))
                totals[number] = zeros if totals[number] is None else zeros.copy_(totals[number])
                distributed.all_reduce(totals[number])
        return totals


class _Embeddings(torch.autograd.Function):
    """Joins a sweep's embeddings to the parameters that gave them."""

    @staticmethod
    def forward(ctx: Any, sweep: Sweep, backend: _PyTorch, *parameters: torch.Tensor) -> Any:
        ctx.sweep, ctx.backend = sweep, backend
        ctx.save_for_backward(*parameters)
        return torch.tensor(sweep.embeddings, device=backend.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: torch.Tensor) -> Any:
        _ = ctx.saved_tensors  # which raises if an optimiser has changed one meanwhile
        norms = ctx.backend.gather(float(upstream.norm()))
        if max(norms) - min(norms) > ctx.backend.slack * max(norms):
            raise ValueError(
                'with distribute="patches", every rank must have the same head, labels and seed'
            )
        ctx.sweep.backward(upstream.cpu().numpy())
        return None, None, *ctx.backend.take_totals()
