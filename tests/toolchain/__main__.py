"""Prints the shell commands that make the compiler wrapper the `g++` on PATH."""

import os
import shlex

from tests.toolchain import compiler

folder = compiler().parent
print(f"export REAL_COMPILER={shlex.quote(os.environ['REAL_COMPILER'])}")
print(f'export PATH={shlex.quote(str(folder))}:"$PATH"')
