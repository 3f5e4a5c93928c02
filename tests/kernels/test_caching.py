import subprocess
import sys
from pathlib import Path

import nir_nav

KERNEL_SOURCE = """
from nir_nav.kernels.caching import cached_njit
from package.steps import (
    scale_value,
)

@cached_njit()
def run_kernel(value):
    return scale_value(value) + 1
"""
INLINED_SOURCE = """
from numba import njit
from package import constants

@njit(inline="always")
def scale_value(value):
    return value * constants.FACTOR
"""
SCRIPT = "from package.kernel import run_kernel as k; print(k(10), len(k.stats.cache_hits))"


def test_a_kernel_is_recompiled_only_after_a_module_that_it_imports_changes(tmp_path):
    def run_kernel():
        """Return the kernel's result and its number of cache hits, in a new process."""
        command = [sys.executable, "-B", "-c", SCRIPT]
        return tuple(map(int, subprocess.check_output(command, cwd=tmp_path).split()))

    package = tmp_path / "package"
    package.mkdir()
    (package / "kernel.py").write_text(KERNEL_SOURCE)
    (package / "steps.py").write_text(INLINED_SOURCE)
    (package / "constants.py").write_text("FACTOR = 2")
    assert run_kernel() == (21, 0)
    (package / "unrelated.py").write_text("FACTOR = 4")
    assert run_kernel() == (21, 1)
    (package / "constants.py").write_text("FACTOR = 3")
    assert run_kernel() == (31, 0)
    (package / "steps.py").write_text(INLINED_SOURCE.replace("*", "+"))
    assert run_kernel() == (14, 0)


def test_no_kernel_uses_numba_s_own_cache_check():
    paths = Path(nir_nav.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if "cache=True" in path.read_text()] == ["caching.py"]
