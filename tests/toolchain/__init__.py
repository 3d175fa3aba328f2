"""Makes Jittor compile faster in the tests. Ops keep the flags that they have everywhere else.

Headers are precompiled. Each process compiles in a lane, a folder with a lock of its own, so that
none waits for another, and all lanes share the ops that any has built. See docs/setup.md.
"""

import fcntl
import functools
import hashlib
import importlib.machinery
import itertools
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
#: Set this variable to 0 for Jittor's own way of compiling.
SWITCH = "FAST_COMPILE"
_held = []


@functools.cache
def compiler():
    """Return the path of a `g++` that runs the driver, in a folder named by a hash of its parts."""
    from importlib import metadata

    from .headers import write_light_headers

    # Remembered for child processes, which may find the wrapper first on their PATH.
    real = shutil.which(os.environ.get("cc_path", "g++"))
    real = os.environ.setdefault("REAL_COMPILER", real)
    scripts = HERE / "driver.py", HERE.parents[1] / "jt_stream/runtime/op_compiler.py"
    python = os.path.realpath(sys.executable)
    target = subprocess.check_output([real, "-march=native", "-dM", "-E", "-xc++", os.devnull])
    key = (
        [script.read_text() for script in (*scripts, HERE / "headers.py")],
        python,
        real,
        target,
        metadata.version("jittor"),
    )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    folder = cache / "jt_stream" / f"tests_{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}"
    for name in ("bin", "built"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    wrapper = folder / "bin/g++"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.access(wrapper, os.X_OK):
            for script in scripts:
                shutil.copy(script, folder)
            write_light_headers(folder / "include")
            words = python, "-ES", folder / "driver.py", folder / "built", real
            wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
            wrapper.chmod(0o755)
    return wrapper


def _claim_lane(folder):
    """Lock and return the first lane that no running process holds."""
    for number in itertools.count():
        lane = folder / str(number)
        for name in ("jit", "obj_files", "tmp"):
            (lane / name).mkdir(parents=True, exist_ok=True)
        claim = (lane / "claim").open("w")
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            claim.close()
        else:
            _held.append(claim)
            (lane / "lock").touch()
            return lane


def _redirect(jittor_compiler):
    flags, wrapper = jittor_compiler.flags, compiler()
    core = hashlib.sha256(flags.cache_path.encode()).hexdigest()[:12]
    lane = _claim_lane(wrapper.parents[1] / f"lanes_{core}")
    flags.cache_path, flags.cc_path = str(lane), str(wrapper)
    flags.python_path = f"{shlex.quote(str(wrapper))} --op"
    flags.cc_flags += " -fuse-ld=gold " * bool(shutil.which("ld.gold"))
    if "PYTEST_XDIST_WORKER" in os.environ:
        # The workers fill the cores already, and this compiler polls its threads once a second.
        flags.use_parallel_op_compiler = 0
    jittor_compiler.core.set_lock_path(str(lane / "lock"))


class _Hook:
    """Redirects Jittor as soon as its core is loaded, before its first op."""

    def find_spec(self, name, path=None, target=None):
        if name != "jittor.compiler":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def load_and_redirect(module):
            load(module)
            if module.cc_type == "g++":
                _redirect(module)

        spec.loader.exec_module = load_and_redirect
        return spec


def install():
    """Use the toolchain in this process, and in those that inherit its PYTHONPATH."""
    if os.environ.get(SWITCH) == "0" or any(isinstance(hook, _Hook) for hook in sys.meta_path):
        return
    sys.meta_path.insert(0, _Hook())
    paths = [str(HERE / "startup"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))
