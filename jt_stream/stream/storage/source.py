"""`Source`: reads an image or a target by regions, from a Var, an array or an opened file."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import jittor as jt
import numpy as np
from numpy.typing import NDArray

from ...images.base import full_scale, rounded
from ...images.opened import Opened, cache_bytes, coding_of
from ...images.regions.gaps import Valid, filled
from ...kernels.device.memory import to_upload, uses_gpu_memory
from ...ops.function import cast, derived, snapshot, trainable
from ...ops.threads import grad_is_off
from ..plan.mask import Mask
from ..plan.regions import Region, Span

#: The dtypes that kernels can read. Others are first converted to float32.
LOADED = ("uint8", "uint16", "float32", "float64")
#: Fewer values than this are read from memory directly: a thread would only delay the kernels.
QUICK_READ = 2**18
PART_SIDE = 512


class Source:
    """A map that is read from outside the graph, as `pixels * scale + shift` per channel.

    A signal of shape (N, C, L) becomes a map that is one row high.
    """

    def __init__(self, name: str, pixels: Any, scale: Any = 1.0, shift: Any = 0.0) -> None:
        self.spatial_ndim = len(shape_of(pixels)) - 2
        pixels = with_axis(pixels, 2) if self.spatial_ndim == 1 else pixels
        self.name, self.shape, self.dtype = name, shape_of(pixels), dtype_of(pixels)
        is_file = isinstance(pixels, Opened)
        self.description = f"the {name} {pixels.path}" if is_file else f"the {name}"
        self.read_as = self.dtype if self.dtype in LOADED else "float32"
        self.scale = np.broadcast_to(scale, self.shape[1])
        #: A scale and a shift for each channel.
        self.affine = np.stack([self.scale, np.broadcast_to(shift, self.shape[1])], 1)
        self.var = snapshot(pixels) if isinstance(pixels, jt.Var) else None
        self.requires_grad = trainable(self.var) and not grad_is_off()
        self._pixels = pixels if self.var is None else self.var
        self.is_var = self.var is not None
        self.cache_bytes = cache_bytes(pixels) if is_file else 0
        self.nodata = coding_of(pixels).nodata if is_file else None
        #: An array to which the gradient is added, if it is not returned as a Var.
        self.gradient: NDArray[Any] | None = None
        #: Outside this mask, NaN and infinity mark missing data and are read as 0.
        self.mask: Mask | None = None
        self._checksums: dict[Region, int] = {}
        self._decoded: dict[Region, NDArray[Any]] = {}
        if self.var is not None and self.dtype == "float16":
            self._pixels = cast(self._pixels, "float32")

    def fill_gaps(self, valid: Valid) -> None:
        """Read missing pixels as the mean, which normalisation turns into 0."""
        pixels = self._pixels
        mean = -self.affine[:, 1] / self.affine[:, 0] / full_scale(pixels.dtype)
        if isinstance(pixels, Opened):
            self._pixels = filled(pixels, valid, mean)
        else:
            values = rounded(mean * full_scale(pixels.dtype), pixels.dtype)
            values = values.reshape(-1, *[1] * len(valid.shape))
            self._pixels = np.where(valid.coarse.array(), np.ma.getdata(pixels), values)

    def send_gradient_to(self, array: NDArray[Any]) -> jt.Var:
        """Add the gradient to `array`. Return a Var that stands for the pixels in `jt.grad`."""
        self.var, self.requires_grad = jt.zeros((1, 1)), True
        self.gradient = array[:, :, None] if self.spatial_ndim == 1 else array
        return self.var

    def start(
        self, region: Region, pool: Executor, threads: int, keeps: bool
    ) -> Callable[[], NDArray[Any]]:
        """Start reading a region in the pool, and return the function that waits for its values.

        With `keeps`, the values are cached, so that a later pass need not decode them again.
        """
        pixels, parts = self._on_host(), _parts(region, threads)

        def read(part: Region) -> NDArray[Any]:
            if (values := self._decoded.get(part)) is None:
                values = self._read(pixels, part)
            if keeps:
                self._decoded[part] = values
            return values

        if type(pixels) is np.ndarray and region.area * math.prod(self.shape[:2]) < QUICK_READ:
            return lambda: read(region)
        if not uses_gpu_memory() and len(parts) == 1:
            return pool.submit(read, region).result
        values = to_upload((*self.shape[:2], *region.shape), self.read_as)
        # Finished tasks may linger, and must not keep pinned memory from its next use.
        target = [values]

        def fill(part: Region) -> None:
            target[0][part.within(region).slices] = read(part)

        tasks = [pool.submit(fill, part) for part in parts]

        def wait() -> NDArray[Any]:
            for task in tasks:
                task.result()
            return target.pop()

        return wait

    @property
    def is_decoded(self) -> bool:
        """Whether the pixels come from a file, so that reading again costs more than a copy."""
        return isinstance(self._pixels, Opened)

    @property
    def is_on_device(self) -> bool:
        """Whether kernels can read the Var in place, with nothing to check or to fill in."""
        var: jt.Var = self.var
        if var is not self._pixels or self.dtype != self.read_as or self.mask:
            return False
        return self.name == "constant" or var.sync(False, False).location() == "device"

    def _on_host(self) -> Any:
        """Return the pixels on the host. Not cached, since any op may move a Var to the GPU."""
        return self._pixels.data if isinstance(self._pixels, jt.Var) else self._pixels

    def fingerprint(self) -> tuple[Any, ...]:
        """Return the shape, and checksums of a few patches along the diagonal."""
        patches = (
            Region(Span(n * k // 8, min(n * k // 8 + 32, n)) for n in self.shape[2:])
            for k in (1, 3, 4, 5, 7)
        )
        return self.shape, *(zlib.crc32(self._read(self._on_host(), p).data) for p in patches)

    def stored(self, region: Region) -> NDArray[Any]:
        """Return a region as it is stored, without the conversion and checksum of a pass."""
        return _part(self._on_host(), region)

    def _read(self, pixels: Any, region: Region) -> NDArray[Any]:
        values = np.ascontiguousarray(_part(pixels, region), self.read_as)
        if self.mask and values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            kept = self.mask.kept(self.shape[2:], region)
            values = np.where(finite | kept, values, values.dtype.type(0))
        checksum = zlib.crc32(values.data) if values.size else 0
        if self._checksums.setdefault(region, checksum) != checksum:
            raise RuntimeError(
                f"the {self.name} changed between the forward and backward pass, which reads it "
                "again. Leave the array alone until the gradients are taken, or pass a copy."
            )
        return values


def _parts(region: Region, threads: int) -> list[Region]:
    """Split a region among the threads, at the block boundaries that most files have."""
    if threads == 1 or not region.area:
        return [region]
    side = PART_SIDE * (1 + (region.area >= threads * (2 * PART_SIDE) ** len(region)))
    cuts = ([a, *range(a - a % side + side, b, side), b] for a, b in region)
    return [Region.of(spans) for spans in itertools.product(*map(itertools.pairwise, cuts))]


def _part(pixels: Any, region: Region) -> NDArray[Any]:
    if isinstance(pixels, Opened):
        return pixels.read(*region.corner, *region.shape)[None]
    return pixels[region.slices]


def with_axis(pixels: Any, dim: int) -> Any:
    if isinstance(pixels, jt.Var):
        return derived(pixels.unsqueeze(dim), pixels)
    return pixels[(slice(None),) * dim + (None,)]


def shape_of(pixels: Any) -> tuple[int, ...]:
    return (1, *pixels.shape) if isinstance(pixels, Opened) else tuple(pixels.shape)


def dtype_of(pixels: Any) -> str:
    return str(pixels.dtype) if isinstance(pixels, jt.Var) else str(pixels.dtype.name)
