"""The findings of `jt-stream doctor`."""

from __future__ import annotations

import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from typing import NamedTuple

from . import environment, machine, toolkit

_START = (
    "import jt_stream, jittor as jt; print('started', jt.mkl_ops is not None, bool(jt.has_cuda))"
)


class Finding(NamedTuple):
    """One line of the doctor's report, with a remedy if something is wrong."""

    subject: str
    state: str
    remedy: str = ""
    fatal: bool = False


def examine() -> Iterator[Finding]:
    """Yield the findings. Jittor starts only in a subprocess, and only if already compiled."""
    packages = (f"{name} {machine.version_of(name) or 'missing'}" for name in ("jittor", "numpy"))
    yield Finding("Python", f"{platform.python_version()}, with {' and '.join(packages)}")
    if compiler := machine.compiler():
        version = machine.output_of(compiler, "--version").partition("\n")[0]
        yield Finding("compiler", f"{compiler}: {version}")
        yield Finding("vector width", _vector_width(compiler))
    yield _threads()
    problems = machine.fatal_problems()
    has_onednn = has_cuda = False
    if problems:
        yield from (Finding("problem", *problem, fatal=True) for problem in problems)
    else:
        finding, has_onednn, has_cuda = _try_jittor()
        yield finding
    yield _onednn(has_onednn)
    yield _cuda(has_cuda)


def _vector_width(compiler: str) -> str:
    native = ["-march=native"] if platform.machine() in ("x86_64", "AMD64") else []
    flags = [*native, *os.environ.get("cc_flags", "").split()]
    macros = machine.output_of(compiler, *flags, "-dM", "-E", "-x", "c++", "-")
    widths = {
        "__AVX512F__": "512 bits (AVX-512)",
        "__AVX2__": "256 bits (AVX2)",
        "__AVX__": "256 bits (AVX)",
        "__ARM_NEON": "128 bits (NEON)",
    }
    return next((width for macro, width in widths.items() if f" {macro} " in macros), "128 bits")


def _threads() -> Finding:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    chosen = os.environ.get("OMP_NUM_THREADS")
    if chosen is None:
        return Finding("threads", f"{cores}, one per available core")
    state = f"{chosen} (OMP_NUM_THREADS), on {cores} cores"
    fits = chosen.isdigit() and 0 < int(chosen) <= cores
    return Finding("threads", state, "" if fits else f"set OMP_NUM_THREADS to {cores} or fewer")


def _try_jittor() -> tuple[Finding, bool, bool]:
    """Start Jittor in a subprocess. Return a finding, and whether oneDNN and CUDA loaded."""
    try:
        cache, compiled = environment.cache_folder(), environment.core_is_compiled()
    except Exception as error:  # Jittor's utilities raise bare Exceptions
        remedy = "check that Jittor is installed, and that cc_path and JITTOR_HOME are usable"
        return (
            Finding("Jittor", f"cannot set up its cache: {error}", remedy, fatal=True),
            False,
            False,
        )
    if not compiled:
        state = f"not compiled yet; the first start takes about 4 minutes ({cache})"
        return Finding("Jittor", state), False, False
    run = subprocess.run(
        [sys.executable, "-c", _START], capture_output=True, text=True, check=False
    )
    for line in run.stdout.splitlines():
        if line.startswith("started "):
            _, onednn, cuda = line.split()
            return Finding("Jittor", f"starts, from {cache}"), onednn == "True", cuda == "True"
    last = run.stderr.strip().rpartition("\n")[2]
    remedy = f"run this again, as Jittor stops once after its flags change; then delete {cache}"
    return Finding("Jittor", f"does not start: {last}", remedy, fatal=True), False, False


def _onednn(loaded: bool) -> Finding:
    off = "off, so stock convolutions are slow"
    if machine.version_of("jittor_offline") is None and not loaded:
        return Finding("oneDNN", off, "run `pip install jittor-offline`")
    if os.environ.get("use_mkl", "1") != "1":
        return Finding("oneDNN", off, "unset use_mkl")
    return Finding("oneDNN", "on" if loaded else "installed; Jittor loads it when it starts")


def _obstacle() -> machine.Problem | None:
    """Return the problem that keeps Jittor from using a GPU that is present, if any."""
    if os.environ.get("nvcc_path") != "":
        return None
    return toolkit.problem(toolkit.find()) or machine.Problem("nvcc_path is empty", "unset it")


def why_no_gpu() -> str | None:
    """Return why Jittor cannot use a GPU and the remedy, or None. This does not start Jittor."""
    if not toolkit.has_gpu():
        return "no NVIDIA GPU is visible; check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    problem = _obstacle()
    return f"{problem.cause}; {problem.remedy}" if problem else None


def _cuda(loaded: bool) -> Finding:
    if not toolkit.has_gpu():
        return Finding("CUDA", "no NVIDIA GPU is visible; using the CPU")
    if loaded:
        return Finding("CUDA", "ready; `jt.flags.use_cuda = 1` puts the work on the GPU")
    if problem := _obstacle():
        return Finding("CUDA", f"a GPU is present, but {problem.cause}", problem.remedy)
    return Finding("CUDA", "a GPU and a toolkit are present; Jittor has not loaded them")
