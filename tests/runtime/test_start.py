import ctypes
import os
import subprocess
import sys
from pathlib import Path

import jittor
import pytest

from jt_stream.runtime import op_compiler
from tests import toolchain

SETTINGS = ("nvcc_path", "cc_path", "cache_name", "use_mkl", "python_config_path", "cuda_arch")


def python(code, **settings):
    """Runs as a user who has set nothing but `settings`, without the tests' toolchain."""
    settings[toolchain.SWITCH] = "0"
    env = {name: value for name, value in os.environ.items() if name not in SETTINGS} | settings
    return subprocess.run(
        [sys.executable, "-c", code], env=env, capture_output=True, text=True, check=False
    )


def test_jittor_starts_with_onednn_and_no_settings():
    run = python(
        "import jt_stream, jittor as jt; "
        "print('ok', jt.mkl_ops is not None, (jt.ones(3) * 2).sum().item())"
    )
    assert "ok True 6.0" in run.stdout, run.stderr
    assert "compiles its core" not in run.stderr


@pytest.mark.parametrize("comment", ["", '//@begin replace "vmova" "vmovnt"'])
def test_an_op_gets_jittors_pass_over_the_assembly_if_it_asks(comment, tmp_path):
    source, built = tmp_path / "own_op.cc", tmp_path / "own_op.so"
    source.write_text(f'{comment}\nextern "C" int own() {{ return 41; }}\n\n//@end\n')
    tuner = Path(jittor.flags.jittor_path, "utils/asm_tuner.py")
    compiler = f"--cc_path={os.environ.get('REAL_COMPILER', 'g++')}"
    arguments = tuner, compiler, source, "-fPIC", "-shared", "-o", built
    subprocess.run([sys.executable, op_compiler.__file__, *arguments], check=True)
    assert ctypes.CDLL(str(built)).own() == 41
    assert (tmp_path / "own_op.post.s").exists() == bool(comment)


def test_a_compilers_error_is_shown_and_raised():
    run = python("import jt_stream, jittor as jt; jt.code([1], 'int32', cpu_src='nil;').sync()")
    assert run.returncode and "RuntimeError" in run.stderr and "not declared" in run.stderr


def test_importing_is_light_and_keeps_the_users_settings():
    code = (
        "import os, sys, jt_stream; "
        "print('jittor' in sys.modules, os.environ['nvcc_path'], os.environ['cache_name'])"
    )
    assert python(code, nvcc_path="/my/nvcc", cache_name="mine").stdout.split() == [
        "False",
        "/my/nvcc",
        "mine",
    ]


def test_nothing_changes_when_jittor_came_first():
    code = (
        "import os, jittor as jt; before = dict(os.environ); import jt_stream as js;"
        "print('ok', dict(os.environ) == before, "
        "js.ops.max_pool2d(jt.ones((1, 1, 2, 2)), 2).item())"
    )
    known = {
        name: os.environ[name]
        for name in ("nvcc_path", "cache_name", "python_config_path")
        if name in os.environ
    }
    run = python(code, **known)
    assert "ok True 1.0" in run.stdout, run.stderr


def test_the_first_compilation_is_announced(tmp_path):
    run = python(
        "import jt_stream, importlib.util; importlib.util.find_spec('jittor')", HOME=str(tmp_path)
    )
    assert "compiles its core once" in run.stderr and str(tmp_path) in run.stderr


def test_numpy_2_is_refused_before_jittor_starts(tmp_path):
    record = tmp_path / "numpy-2.1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: numpy\nVersion: 2.1.0\n")
    run = python(f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import jt_stream, jittor")
    assert run.returncode and 'pip install "numpy<2"' in run.stderr


def test_a_program_fails_if_jittor_ends_it_to_renew_the_cache(tmp_path):
    (package := tmp_path / "jittor").mkdir()
    (package / "__init__.py").write_text("from . import compiler")
    (package / "compiler.py").write_text("raise SystemExit(0)")
    run = python(f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import jt_stream, jittor")
    assert run.returncode and "Start the program again" in run.stderr
