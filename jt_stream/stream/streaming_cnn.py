"""The calling convention of Pinckaers' StreamingCNN and lightstream, over `Stream`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ..ops.arguments import integers
from ..ops.function import cast, substituted, trainable
from ..ops.optimiser import accumulate
from ..ops.threads import inferring
from .errors import UnstreamableError
from .module import Stream, engine_of
from .trace.rules.pixels import chance_layers

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
STATE_VERSION = 1


class StreamingCNN:
    """Streams `module` in tiles of `tile_shape` (NCHW), with an explicit `backward`.

    `deterministic`, `replace_non_linearity`, `eps`, `copy_to_gpu` and `statistics_on_cpu` have
    nothing to do here and are accepted. `gather_gradients` is refused. With `saliency`, `backward`
    leaves the image's gradient in `saliency_map`. `mean` and
    `std` apply, after uint8 is divided by 255, unless `normalize_on_gpu` is False; when it is True
    they default to ImageNet's. See docs/streaming-cnn.md.
    """

    def __init__(
        self,
        module: jt.Module,
        tile_shape: Sequence[int],
        verbose: bool = False,
        deterministic: bool = False,
        saliency: bool = False,
        gather_gradients: bool = False,
        replace_non_linearity: bool = True,
        eps: float = 1e-5,
        copy_to_gpu: bool = True,
        dtype: Any = None,
        statistics_on_cpu: bool = False,
        normalize_on_gpu: bool | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        state_dict: Mapping[str, Any] | None = None,
    ) -> None:
        if gather_gradients:
            raise NotImplementedError(
                "gather_gradients=True is not supported: inner maps never exist whole. Split the "
                "network into two Streams and take jt.grad of the map between them."
            )
        if normalize_on_gpu:
            mean, std = (
                IMAGENET_MEAN if mean is None else mean,
                IMAGENET_STD if std is None else std,
            )
        elif normalize_on_gpu is not None:
            mean = std = None
        self.stream_module = module
        self._normalisation: dict[str, Any] = {"mean": mean, "std": std}
        self._verbose, self._enabled, self._saliency = verbose, True, saliency
        self.saliency_map: NDArray[np.float32] | None = None
        self._image_grad: tuple[NDArray[np.float32], jt.Var] | None = None
        self._set_tile(tile_shape)
        if state_dict is not None:
            self.load_state_dict(state_dict)
        own = {str(p.dtype) for p in module.parameters() if p.dtype.is_float()}
        wanted = getattr(dtype, "__name__", str(dtype))
        if dtype is not None and own - {wanted}:
            raise ValueError(
                f"dtype={wanted}, but the module's parameters are {', '.join(sorted(own))}. "
                "Streaming follows the parameters: call module.float32() or module.float64()."
            )

    def _set_tile(self, tile_shape: Sequence[int]) -> None:
        if not isinstance(tile_shape, tuple | list | jt.NanoVector) or len(tile_shape) != 4:
            raise ValueError(f"tile_shape must be (N, C, H, W), not {tile_shape!r}")
        shape = integers("tile_shape", tile_shape, (4,), least=1)
        self._stream = Stream(self.stream_module, shape[2:], **self._normalisation)
        self.tile_shape = shape
        self._pending: tuple[Any, tuple[int, ...], jt.Var] | None = None

    def _identity(self, image: Any) -> tuple[int, ...]:
        """Return a key that changes when the image Var or a parameter is given a new value."""
        return tuple(
            v.id for v in (image, *self.stream_module.parameters()) if isinstance(v, jt.Var)
        )

    def _run(self, image: Any) -> jt.Var:
        # The image's gradient is only ever wanted as `saliency_map`.
        pixels = image.detach().stop_grad() if isinstance(image, jt.Var) else image
        whole = tuple(image.shape)[-2:]
        if self._enabled:
            stream = self._stream
        elif self._saliency and not jt.flags.no_grad:
            raise ValueError("saliency=True needs streaming. Call enable(), or use jt.no_grad().")
        else:
            stream = Stream(_InDtypeOf(self.stream_module), whole, **self._normalisation)
            with inferring():
                normalised = stream(pixels)
            return self.stream_module(normalised.detach())
        if self._verbose:
            print(stream.plan(image.shape))
        if self._saliency and not jt.flags.no_grad:
            total = np.zeros((1, *image.shape)[-4:], np.float32)
            output, handle = engine_of(stream).call([pixels], gradient=total)
            self._image_grad = total, handle
        else:
            output = stream(pixels)
        if not isinstance(output, jt.Var):
            raise UnstreamableError(
                f"StreamingCNN takes a module with one output, not a {type(output).__name__} of "
                "them. Use js.Stream."
            )
        return output

    def _run_again(self, image: Any) -> jt.Var:
        """Repeat the forward pass, without moving running statistics a second time."""
        if chance_layers(self.stream_module):
            raise ValueError(
                "the module drops values at random, so backward needs the very image object of "
                "the last forward, made with gradients on and the present parameters"
            )
        fixed = [p for p in self.stream_module.parameters() if not trainable(p)]
        with substituted(fixed, fixed):
            return self._run(image)

    def forward(self, image: Any, result_on_cpu: bool = False) -> jt.Var:
        """Return the module's output, as a leaf to take `jt.grad` of.

        With `result_on_cpu` it is moved to the host. Jittor moves it back when an op needs it.
        """
        output = self._run(image)
        if result_on_cpu:
            output.data  # noqa: B018  (reading it is how Jittor is asked for the move)
        self._pending = None if jt.flags.no_grad else (image, self._identity(image), output)
        return output.detach()

    __call__ = forward

    def backward(self, image: Any, grad: jt.Var, optimizer: Any = None) -> dict[str, jt.Var]:
        """Return the parameters' gradients by name, given the output's gradient.

        They are also added to those that `optimizer` holds, for its next `step()`.
        """
        pending, self._pending = self._pending, None
        with jt.enable_grad():
            fresh = pending and pending[0] is image and pending[1] == self._identity(image)
            output = pending[2] if pending and fresh else self._run_again(image)
            if tuple(grad.shape) != tuple(output.shape):
                raise ValueError(
                    f"grad must have the output's shape, {tuple(output.shape)}, "
                    f"not {tuple(grad.shape)}"
                )
            named = {n: p for n, p in self.stream_module.named_parameters() if trainable(p)}
            upstream = cast(jt.array(grad, output.dtype), output.dtype).detach().stop_grad()
            self.saliency_map, *handles = self._image_grad or (None,)
            grads = jt.grad((output * upstream).sum(), [*named.values(), *handles], False)
            grads = [g.stop_grad() for g in grads[: len(named)]]
            if optimizer is not None:
                accumulate(optimizer, dict(zip(map(id, named.values()), grads, strict=True)))
        return dict(zip(named, grads, strict=True))

    def enable(self) -> None:
        self._enabled, self._pending = True, None

    def disable(self) -> None:
        """Make `forward` and `backward` run the module on the whole image."""
        self._enabled, self._pending = False, None

    def state_dict(self) -> dict[str, Any]:
        """Return the tile's shape as plain values. Weights are in the module's own `state_dict`."""
        return {"version": STATE_VERSION, "tile_shape": list(self.tile_shape)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.get("version") != STATE_VERSION:
            raise ValueError(
                f"this is not a state_dict of js.StreamingCNN in version {STATE_VERSION}. "
                "A tile cache from another streaming package is not needed: leave it out. Load "
                "weights into the module, and update jt_stream to read a newer state."
            )
        self._set_tile(state.get("tile_shape", ()))


class _InDtypeOf(jt.Module):
    """The identity, holding another module so that a Stream normalises in that module's dtype."""

    def __init__(self, module: jt.Module) -> None:
        self.module = module

    def execute(self, x: jt.Var) -> jt.Var:
        return x
