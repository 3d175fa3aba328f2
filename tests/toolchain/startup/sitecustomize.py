"""Installs the toolchain in the Python processes that tests start."""

import importlib.util
import sys
from pathlib import Path

spec = importlib.util.spec_from_file_location(
    "tests.toolchain", Path(__file__).parents[1] / "__init__.py"
)
sys.modules[spec.name] = toolchain = importlib.util.module_from_spec(spec)
spec.loader.exec_module(toolchain)
toolchain.install()
