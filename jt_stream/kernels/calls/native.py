"""The native loop, which runs a list of recorded kernel calls without returning to Python.

One loop serves both devices: a kernel's entry point is always a host function, which on a GPU
launches the CUDA kernel.
"""

from __future__ import annotations

import array
import ctypes
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import launch
from .launch import Call, Kernel
from .operands import Variable

#: The limits on the operands and on the numbers of one call.
OPERANDS, NUMBERS = 96, 1024

LOOP = (
    f"constexpr int OPERANDS = {OPERANDS}, NUMBERS = {NUMBERS};"
    + r"""
typedef void (*Entry)(void* const* reads, void* const* writes, const double* numbers, void* queue);

// A call's words: its kernel, its counts of reads, writes, numbers and variables, a slot and an
// offset for each operand, and a position and an index for each variable.
// Returns the seconds spent in the kernels, or -1 with a message.
double loop(const I* words, const I* end, const double* numbers, const Entry* entries,
            char* const* slots, const double* variables, void* queue, char* message) {
    double seconds = 0, own[NUMBERS];
    void* operands[OPERANDS];
    while (words != end) {
        const I kernel = words[0], reads = words[1], writes = words[2], count = words[3];
        const I varying = words[4];
        words += 5;
        for (I i = 0; i < reads + writes; i++, words += 2) operands[i] = slots[words[0]] + words[1];
        memcpy(own, numbers, count * sizeof(double)), numbers += count;
        for (I i = 0; i < varying; i++, words += 2) own[words[0]] = variables[words[1]];
        seconds -= omp_get_wtime();
        try {
            entries[kernel](operands, operands + reads, own, queue);
        } catch (const std::exception& error) {
            return strncpy(message, error.what(), 1023), -1;
        }
        seconds += omp_get_wtime();
    }
    return seconds;
}
"""
)


@functools.cache
def _loop() -> Callable[..., float]:
    """Return the compiled loop. It releases the GIL, so other threads can read pixels meanwhile."""
    kind = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_void_p] * 8)
    return kind(launch.function_address(LOOP, "loop", False))


class Symbols:
    """The kernels, slots and variables of a program, numbered in the order of their first use."""

    def __init__(self) -> None:
        self.kernels: dict[Kernel, int] = {}
        self.slots: dict[Hashable, int] = {}
        self.variables: dict[Hashable, int] = {}


def _number(numbers: dict[Any, int], item: Hashable) -> int:
    return numbers.setdefault(item, len(numbers))


class Linkage:
    """The addresses and values of a program's `Symbols` in one run.

    An entry of `slots` may be changed until a call uses it. `queue` is the address of the C++
    `Queue` on a GPU, and 0 on a CPU.
    """

    def __init__(
        self, kernels: Sequence[Kernel], slots: Sequence[int], values: Sequence[int], queue: int
    ) -> None:
        self.slots = array.array("Q", slots)
        self._arrays = (
            array.array("Q", launch.entry_points(kernels)),
            self.slots,
            array.array("d", values),
        )
        self.addresses = [*(own.buffer_info()[0] for own in self._arrays), queue]


class CallTable:
    """A list of recorded calls, packed into the arrays that the native loop reads."""

    def __init__(self, calls: Sequence[Call], symbols: Symbols) -> None:
        words: list[int] = []
        numbers: list[float] = []
        for call in calls:
            operands, own = (*call.reads, *call.writes), call.numbers
            assert len(operands) <= OPERANDS and len(own) <= NUMBERS
            varying = [i for i, number in enumerate(own) if type(number) is Variable]
            counts = len(call.reads), len(call.writes), len(own), len(varying)
            words += _number(symbols.kernels, call.kernel), *counts
            for buffer in operands:
                words += _number(symbols.slots, buffer.slot), buffer.offset
            for position in varying:
                words += position, _number(symbols.variables, own[position].name)
                own[position] = 0
            numbers += own
        self.functions = tuple(call.function for call in calls)
        self._arrays: list[NDArray[Any]] = [np.array(words, np.int64), np.array(numbers, float)]
        start, values = (part.ctypes.data for part in self._arrays)
        self._addresses = start, start + 8 * len(words), values

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._arrays)

    def run(self, linkage: Linkage) -> float:
        """Run the calls, and return the seconds spent in kernels (on a GPU, in launching them)."""
        message = ctypes.create_string_buffer(1024)
        seconds = _loop()(*self._addresses, *linkage.addresses, message)
        if seconds < 0:
            raise RuntimeError(f"a kernel failed: {message.value.decode(errors='replace')}")
        return seconds
