"""Compiles and launches kernels. No other module calls `jt.code`.

A kernel is a C++ function, which on a GPU launches CUDA. Its Python arguments become C++ arguments
by type, and all numbers are passed at run time, so a new shape compiles nothing. `launch` runs a
kernel as a Jittor op or, inside `recording`, adds the call to a tile program.

Jittor defines `code` as a macro, so a kernel's source cannot use that name.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import jittor as jt
import numpy as np

from ..cpu import common as cpu
from ..cpu import vectors as cpu_vectors
from ..cuda import common as cuda
from ..cuda import vectors as cuda_vectors
from .operands import BFLOAT16_BITS, Buffer, Epilogue, Table, Variable, View, Window, length_of

#: For each float dtype: the C++ type that stores it, and the dtype in which it is computed.
FLOATS = {
    "float32": ("float", "float32"),
    "float64": ("double", "float64"),
    "float16": ("Half", "float32"),
    "bfloat16": ("Brain", "float32"),
}
C_TYPES = {name: stored for name, (stored, _) in FLOATS.items()} | {
    BFLOAT16_BITS: "Brain",
    "bool": "bool",
    "int8": "int8_t",
    "uint8": "uint8_t",
    "uint16": "uint16_t",
    "int32": "int32_t",
    "int64": "int64_t",
}

# Jittor builds with -Ofast, which may drop NaN tests and reorder sums differently per loop.
COMPILER_FLAGS = "-O2 -fno-fast-math -fno-math-errno -ffp-contract=fast"
# These undo Jittor's --use_fast_math, except for its inexact functions: see `cuda/vectors.py`.
NVCC_FLAGS = "--ftz=false --prec-div=true --prec-sqrt=true"
#: The linker flag for a source that includes one of these headers.
LIBRARIES = {"<cudnn.h>": "-lcudnn"}
INCLUDES = re.compile("^#include .*\n", re.MULTILINE)


def on_gpu() -> bool:
    """Return whether kernels are compiled and launched as CUDA.

    `memory.uses_gpu_memory` says where buffers live. Both follow `jt.flags.use_cuda`, and differ
    only in tests that emulate CUDA kernels on host memory.
    """
    return _cuda_is_on()


def _cuda_is_on() -> bool:  # separate, so that tests can replace it for every importer of on_gpu
    return bool(jt.flags.use_cuda)


def is_enabled(variable: str, when_off: str) -> bool:
    """Read an environment switch that is on by default. `when_off` says what 0 selects."""
    setting = os.environ.get(variable, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{variable} must be 0, for {when_off}, or 1, not {setting!r}")
    return setting != "0"


class Written(NamedTuple):
    """Marks a kernel argument (a Var, View or Table) as an output."""

    target: jt.Var | View | Table


class Kernel(NamedTuple):
    """The compile key of one op. `reads` and `writes` give each operand's dtype and ndim."""

    source: str
    dtype: str
    expression: str
    on_gpu: bool
    reads: tuple[tuple[str, int], ...]
    writes: tuple[tuple[str, int], ...]
    numbers: int

    @property
    def text(self) -> str:
        return translation_unit(self.source, self.dtype, self.expression, self.on_gpu)


class Call:
    """A kernel call, split into buffers, numbers and the C++ expression that uses them."""

    def __init__(self, source: str, function: str, dtype: str, arguments: Sequence[Any]) -> None:
        self.function, self._dtype = function, dtype
        self.reads: list[jt.Var] = []
        self.writes: list[jt.Var] = []
        self.numbers: list[Any] = []
        #: The bytes of the maps that the call reads and writes, each map counted once.
        self.traffic = 0
        self._views: list[View] = []
        expression = f"{function}({', '.join(map(self._argument, arguments))})"
        reads, writes = (tuple(map(_operand_key, own)) for own in (self.reads, self.writes))
        self.kernel = Kernel(source, dtype, expression, on_gpu(), reads, writes, len(self.numbers))

    def _argument(self, value: Any) -> str:
        if isinstance(value, Epilogue):
            return self._epilogue(value)
        if isinstance(value, Window):
            flat = (n for pair in value.flat for n in pair)
            return f"Window{{{self._integers(*flat, *(own[0] for own in value.solid))}}}"
        if isinstance(value, Written):
            return self._buffer(value.target, self.writes, "writes")
        if isinstance(value, (View, Table, Buffer, jt.Var)):
            return self._buffer(value, self.reads, "reads")
        if isinstance(value, list):
            return f"{{{', '.join(map(self._argument, value))}}}"
        if isinstance(value, float):
            self.numbers.append(value)
            return f"T(numbers[{len(self.numbers) - 1}])"
        return self._integers(value)

    def _integers(self, *values: int | Variable) -> str:
        self.numbers += values
        return _integer_list(len(self.numbers) - len(values), len(values))

    def _buffer(self, value: Any, buffers: list[jt.Var], name: str) -> str:
        var = value.var if isinstance(value, View | Table) else value
        buffers.append(var)
        element = C_TYPES[str(var.dtype)]
        pointer = f"({element}*){name}[{len(buffers) - 1}]"
        if isinstance(value, Table):
            return f"Table<{element}>{{{pointer}, {self._integers(*value[1:])}}}"
        if not isinstance(value, View):
            return pointer
        if isinstance(var, Buffer) and (name == "writes" or value not in self._views):
            self.traffic += value.nbytes
            self._views += [value] * (name == "reads")
        return f"View<{element}>{{{pointer}, {self._integers(length_of(var), *value[1:])}}}"

    def _epilogue(self, epilogue: Epilogue) -> str:
        # Absent operands are passed as stand-ins, because the operand list is in the compile key.
        dtype = str(epilogue.out.var.dtype)
        nowhere = absent(dtype)
        parts = (
            Written(epilogue.out),
            stand_in(FLOATS[self._dtype][1], 1) if epilogue.bias is None else epilogue.bias,
            epilogue.add or nowhere,
            epilogue.gate or nowhere,
            *map(float, epilogue.bounds),
            *(part is not None for part in (epilogue.bias, epilogue.add, epilogue.gate)),
        )
        return f"Destination<{C_TYPES[dtype]}>{{{', '.join(map(self._argument, parts))}}}"


def _operand_key(var: jt.Var) -> tuple[str, int]:
    """Return an operand's dtype and ndim. A Buffer's is capped, so volumes reuse images' ops."""
    return str(var.dtype), min(len(var.shape), 4) if isinstance(var, Buffer) else len(var.shape)


@functools.cache
def _integer_list(first: int, count: int) -> str:
    return ", ".join(f"I(numbers[{i}])" for i in range(first, first + count))


class Recorder(Protocol):
    """What receives the launches and allocations inside `recording`."""

    def record(self, call: Call) -> None: ...

    def scratch(self, shape: tuple[int, ...], dtype: str) -> Buffer: ...


_RECORDER: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


@contextlib.contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """Send launches and allocations to `recorder`. Launches then take Buffers in place of Vars."""
    token = _RECORDER.set(recorder)
    try:
        yield
    finally:
        _RECORDER.reset(token)


def stand_in(dtype: str, ndim: int) -> jt.Var:
    """Return a placeholder for an operand that the kernel will not touch."""
    return Buffer(None, 0, (1,) * ndim, dtype) if _RECORDER.get() else _one_element(dtype, ndim)


def absent(dtype: str) -> View:
    """Return an empty placeholder for a view that the kernel will not touch."""
    return View.of(stand_in(dtype, 4), (0, 0, 0, 0))


@functools.cache
def _one_element(dtype: str, ndim: int) -> jt.Var:
    return jt.empty([1] * ndim, dtype).stop_grad().sync(False, False)


@functools.cache
def translation_unit(source: str, dtype: str, expression: str, gpu: bool) -> str:
    """Return the C++ or CUDA that defines `jts::run(reads, writes, numbers, queue)`.

    `queue` holds a CUDA stream and a workspace. It is null except in a tile program on a GPU.
    """
    stored, computed = FLOATS[dtype]
    return f"""
#define JTS_STORED {stored}
#define JTS_COMPUTED {C_TYPES[computed]}
{cuda.COMMON if gpu else cpu.COMMON}
{"".join(INCLUDES.findall(source))}
namespace jts {{ namespace {{
{INCLUDES.sub("", source)}
void run(void* const* reads, void* const* writes, const double* numbers, const void* given) {{
    {"queue = given ? *(const Queue*)given : Queue{};" if gpu else ""}
    {expression};
}}
}} }}
"""


@functools.cache
def _op_source(kernel: Kernel) -> dict[str, str]:
    """Return the source arguments of `jt.code` for a kernel.

    The op's data has one item. If its value is 0, the op runs the kernel on the numbers that the
    key packs in hexadecimal, since Jittor takes a microsecond per key. Any other value is where
    the op writes the kernel's address. Looking a key up would add 0.2 s to each compilation.
    """
    device = "cuda" if kernel.on_gpu else "cpu"
    body = f"""
    void* reads[] = {{{", ".join(f"in{i}_p" for i in range(len(kernel.reads)))}}};
    void* writes[] = {{{", ".join(f"out{i}_p" for i in range(len(kernel.writes)))}}};
    double numbers[{kernel.numbers}];
    if (const uintptr_t entry = data.begin()->second) {{
        *(void**)entry = (void*)jts::run;
        return;
    }}
    const char* digits = data.begin()->first.c_str();
    const auto value = [](char digit) {{ return (digit & 15) + 9 * (digit >> 6); }};
    for (size_t i = 0; i < sizeof numbers; i++)
        ((unsigned char*)numbers)[i] = value(digits[2 * i]) << 4 | value(digits[2 * i + 1]);
    {"" if kernel.on_gpu else "jts::prefer_huge_pages(out0_p, out0->size);"}
    jts::run(reads, writes, numbers, nullptr);
    """
    header = kernel.text + cuda.JITTOR_MEMORY if kernel.on_gpu else kernel.text
    return {f"{device}_header": header, f"{device}_src": body}


def _op(kernel: Kernel, *operands: Any, data: dict[str, float]) -> list[jt.Var]:
    results: list[jt.Var] = jt.code(*operands, **_op_source(kernel), data=data)
    results[0].compile_options = {f"FLAGS: {_flags(kernel.source, kernel.on_gpu)} ": 1}
    return results


@functools.cache
def _flags(source: str, gpu: bool) -> str:
    links = (flag for header, flag in LIBRARIES.items() if header in source)
    return " ".join([NVCC_FLAGS, *links]) if gpu else COMPILER_FLAGS


def launch(
    source: str, function: str, dtype: str, *arguments: Any, traffic: int | None = None
) -> None:
    """Call `function` of `source`, compiled for maps of `dtype` and for the device in use.

    An output that has memory (see `allocate`) is changed in place, at once. An output fresh from
    `jt.empty` becomes a lazy result of the call, as for any Jittor op. `traffic` is the number of
    bytes that the call moves, for a kernel that touches only part of its views.
    """
    call, recorder = Call(source, function, dtype, arguments), _RECORDER.get()
    if recorder:
        call.traffic = call.traffic if traffic is None else traffic
        recorder.record(call)
    else:
        execute(call)


def launch_anywhere(
    source: str,
    function: str,
    dtype: str,
    *arguments: Any,
    channels_last: bool = False,
    traffic: int | None = None,
) -> None:
    """Launch a source that is written once for both devices, on top of their `vectors.py`.

    With `channels_last`, vectors run along the channels, and the C++ `grab` needs packed views.
    """
    source = _with_vectors(source, on_gpu(), channels_last)
    launch(source, function, dtype, *arguments, traffic=traffic)


@functools.cache
def _with_vectors(source: str, gpu: bool, channels_last: bool) -> str:
    assert gpu or not channels_last
    vectors = (cuda_vectors if gpu else cpu_vectors).VECTORS
    return f"constexpr bool CHANNELS_LAST = {int(channels_last)};{vectors}{source}"


def all_packed(*operands: View | Epilogue) -> bool:
    """Return whether every view is packed, so that vectors can run along the channels."""
    views = (own.views if isinstance(own, Epilogue) else [own] for own in operands)
    return all(view.is_packed for own in views for view in own)


def execute(call: Call) -> None:
    """Run a call as a Jittor op: lazily if its outputs have no memory yet, or else at once."""
    kernel, data = call.kernel, {array.array("d", call.numbers).tobytes().hex(): 0.0}
    if call.writes[0].location() == "none":
        shapes, dtypes = [v.shape for v in call.writes], [v.dtype for v in call.writes]
        results = _op(kernel, shapes, dtypes, call.reads, data=data)
        for placeholder, result in zip(call.writes, results, strict=True):
            placeholder.swap(result.stop_grad())
    elif all((var.location() == "device") == kernel.on_gpu for var in call.writes):
        jt.sync(_op(kernel, call.reads, call.writes, data=data), False, False)
    else:  # Jittor would copy it across, and the kernel would write to the copy
        raise RuntimeError("a kernel's output moved between the host and the GPU while in use")


_ENTRIES: dict[Kernel, int] = {}


def entry_points(kernels: Sequence[Kernel]) -> list[int]:
    """Return the address of each kernel's `run`, and compile the new kernels in parallel.

    Jittor loads ops with RTLD_LOCAL and never unloads them, so each op reports its own address.
    """
    if new := [kernel for kernel in kernels if kernel not in _ENTRIES]:
        found, results = np.zeros(len(new), np.uint64), []
        with in_place_scope():
            for number, kernel in enumerate(new):
                reads = [_one_element(*operand) for operand in kernel.reads]
                shapes = [[1] * ndim for _, ndim in kernel.writes]
                dtypes = [dtype for dtype, _ in kernel.writes]
                place = float(found[number:].ctypes.data)
                results += _op(kernel, shapes, dtypes, reads, data={"entry": place})
            try:
                jt.sync(results, False, False)
            finally:  # after an error, no op may run later and write to freed memory
                del results
        _ENTRIES.update(zip(new, found.tolist(), strict=True))
    return [_ENTRIES[kernel] for kernel in kernels]


def function_address(source: str, name: str, gpu: bool) -> int:
    """Compile `source`, and return the address of its host function `name` for ctypes."""
    one, found = (("float32", 1),), ctypes.c_void_p()
    kernel = Kernel(source, "float32", f"*(void**)writes[0] = (void*){name}", gpu, one, one, 1)
    entry = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 4)(entry_points([kernel])[0])
    entry(None, (ctypes.c_void_p * 1)(ctypes.addressof(found)), None, None)
    return found.value or 0


def allocate(shape: tuple[int, ...], dtype: str) -> jt.Var:
    """Return an uninitialised Var that already has memory, for kernels to write in place."""
    if recorder := _RECORDER.get():
        return recorder.scratch(shape, dtype)
    return jt.empty(shape, dtype).stop_grad().sync(False, False)


def in_place_scope() -> jt.flag_scope:
    """Return the scope of Jittor flags under which kernels may write in place.

    Only Jittor's default allocator lets an op write to an existing Var.
    """
    return jt.flag_scope(use_sfrl_allocator=1, use_nfef_allocator=0, lazy_execution=1, amp_reg=0)
