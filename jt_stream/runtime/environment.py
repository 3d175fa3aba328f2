"""Sets the environment variables that Jittor needs, and hooks into its import."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import shlex
import signal
import sys
import threading
import warnings
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from . import cuda_home, launcher, machine, op_compiler, toolkit

FIRST_START = (
    "jt_stream: Jittor compiles its core once, now. That takes about 4 minutes on 2 cores, and "
    "each new kernel about a second more. Later runs start from the cache in {cache}."
)
REBUILT = (
    "Jittor's cache in {cache} was built with another compiler or other flags. Jittor has rebuilt "
    "a part that this process had loaded already. Start the program again, and it will work."
)


def prepare() -> None:
    """Fill in the settings that the user left open. Changes nothing once Jittor is running."""
    if launcher.size() > 1:
        launcher.abort_on_errors()
    if "jittor" in sys.modules:
        refuse_if_broken()
        return
    # Only as a last resort: another python-config changes the compiler's flags, so scripts with
    # and without this package would keep rebuilding each other's cache.
    if not machine.python_config_known_to_jittor() and (config := machine.python_config_of_base()):
        os.environ["python_config_path"] = str(config)
    if machine.version_of("jittor_offline") is None:  # Jittor would try to download oneDNN
        os.environ.setdefault("use_mkl", "0")
    _choose_device()
    _choose_gpu()
    # Left alone, a Jittor installed inside a git checkout is compiled again for every branch.
    os.environ.setdefault("cache_name", "default")
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _StartHook())


def _choose_device() -> None:
    """Set `nvcc_path`, by which Jittor chooses between CUDA and the CPU."""
    chosen = os.environ.get("nvcc_path")
    if chosen is not None:
        found = toolkit.find() if chosen and not cuda_home.is_ours(chosen) else None
        if found and found.release >= toolkit.FIRST_ADAPTED:
            if problem := toolkit.library_problem(found):
                warnings.warn(f"jt_stream: {problem.cause}; {problem.remedy}.", stacklevel=2)
            _use_cuda_home(found)
    elif not toolkit.has_gpu():
        os.environ["nvcc_path"] = ""
    elif not toolkit.jittor_has_its_own():
        found = toolkit.find()
        if problem := toolkit.problem(found):
            warnings.warn(
                f"jt_stream: this machine has a GPU, but {problem.cause}, so Jittor will use the "
                f'CPU. To use the GPU, {problem.remedy}. To choose the CPU, set nvcc_path="".',
                stacklevel=2,
            )
            os.environ["nvcc_path"] = ""
            os.environ.setdefault("cache_name", "cpu")  # or it would hide a later CUDA build
        elif found and found.release >= toolkit.FIRST_ADAPTED:
            _use_cuda_home(found)


def _choose_gpu() -> None:
    """Give each MPI rank its own GPU. Without NCCL, Jittor would put all ranks on the first."""
    on_cpu = os.environ.get("nvcc_path") == "" or not toolkit.has_gpu()
    chosen = os.environ.get("use_nccl", "1") == "1" or "device_id" in os.environ
    if on_cpu or chosen or not launcher.under_mpirun() or not (gpus := toolkit.visible_gpus()):
        return
    rank = launcher.local_rank()
    # With one GPU named, a scheduler has most likely given this rank its own.
    if rank >= len(gpus) and (len(gpus) > 1 or "CUDA_VISIBLE_DEVICES" not in os.environ):
        warnings.warn(
            f"jt_stream: this machine has more ranks than GPUs ({len(gpus)}), so they share them. "
            "Give each Stream its part with memory=.",
            stacklevel=2,
        )
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[rank % len(gpus)]


def _use_cuda_home(found: toolkit.Toolkit) -> None:
    """Point Jittor at the shims that let it use this newer toolkit."""
    home = cuda_home.build(found)
    os.environ["nvcc_path"] = str(home / "bin/nvcc")
    for download in ("use_cutt", "use_cutlass", "use_nccl"):
        os.environ.setdefault(download, "0")
    # A CPU build under the same name would hide this one. The subfolder gives it its own lock.
    os.environ.setdefault("cache_name", f"{home.name}/default")


def refuse_if_broken() -> None:
    """Raise an ImportError that lists the problems, if Jittor cannot work on this machine."""
    if problems := machine.fatal_problems():
        lines = "".join(f"\n  {problem.cause}: {problem.remedy}" for problem in problems)
        raise ImportError(f"jt_stream cannot run Jittor here:{lines}")


def cache_folder() -> Path:
    return Path(importlib.import_module("jittor_utils").cache_path)


def core_is_compiled() -> bool:
    depth = "" if os.environ.get("nvcc_path") == "" else "cu*/"
    return any(cache_folder().glob(f"{depth}jittor_core*.so"))


def _keep_subnormals() -> None:
    """Stop Jittor's ops from making the whole process flush subnormal numbers to zero.

    Before version 13, g++ links crtfastmath.o, which does that, into whatever it builds with
    -Ofast. An empty linker script of that name takes its place. Compiler flags would work too, but
    they are part of the key of Jittor's cache.
    """
    folder = cache_folder() / "jt_stream" / "lib"  # g++ tries "../lib" before its own folder
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "crtfastmath.o").open("a") as script:  # "w" could empty it under another linker
        script.write("" if script.tell() else "/* nothing to link */\n")
    paths = os.environ.get("LIBRARY_PATH", "").split(os.pathsep)
    if str(folder) not in paths:
        os.environ["LIBRARY_PATH"] = os.pathsep.join([str(folder), *filter(None, paths)])


def _compile_ops_quickly(compiler: ModuleType) -> None:
    """Make Jittor compile its CPU ops through `op_compiler.py`."""
    if compiler.cc_type == "g++":
        words = compiler.flags.python_path, "-ES", op_compiler.__file__
        compiler.flags.python_path = shlex.join(words)


def _keep_interrupts() -> None:
    """Restore Python's Ctrl-C handler. Jittor's exits at once, and leaves files half written."""
    handler = signal.getsignal(signal.SIGINT)
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, handler)


def _shield_workers() -> None:
    """Make Jittor's compile workers ignore Ctrl-C, since their death would end this process."""
    if multiprocessing.get_start_method(allow_none=True) not in (None, "fork"):
        return  # the function below cannot be sent to a process that is spawned
    utilities: Any = importlib.import_module("jittor_utils")
    start = utilities.pool_initializer

    def start_shielded() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        start()
        signal.signal(signal.SIGINT, lambda *_: None)  # their compilers would inherit SIG_IGN
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])

    utilities.pool_initializer = start_shielded


class _StartHook(MetaPathFinder):
    """An import hook that runs our checks before `import jittor`, and our fixes during it."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        if fullname == "jittor":
            refuse_if_broken()
            _keep_subnormals()
            _shield_workers()
            if not core_is_compiled():
                print(FIRST_START.format(cache=cache_folder()), file=sys.stderr, flush=True)
        if fullname == "jittor.compile_extern":  # the core is loaded by now
            _keep_interrupts()
        if fullname != "jittor.compiler":
            return None
        spec: Any = PathFinder.find_spec(fullname, path)
        load = spec.loader.exec_module

        def load_and_choose(module: ModuleType) -> None:
            try:
                load(module)
            except SystemExit as stop:  # with status 0, as if the program had done its work
                raise ImportError(REBUILT.format(cache=cache_folder())) from stop
            _compile_ops_quickly(module)

        spec.loader.exec_module = load_and_choose
        return spec
