"""Locating Lava, and installing it on first use.

lava-nc cannot be a declared dependency: pip rejects its `Requires-Python` (3.10), and it requires
numpy 1. Its wheel is pure Python, and nirnav declares the libraries that it imports.
"""

import importlib.util
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console

from nir_nav.errors import BackendError

LAVA_REQUIREMENT = "lava-nc==0.10.0"
LAVA_WHEEL_SHA256 = "d646723e888a72868dac77d31beee3eef1f540366a8c1a8578a2dc3302470926"
INSTALL_TIMEOUT_S = 300


def provide_lava() -> Path:
    """Return the `sys.path` entry that contains Lava: the environment's, else the user's cache."""
    if os.name != "posix":
        raise BackendError("Lava needs Linux or macOS; on Windows use WSL, or --backend native")
    spec = importlib.util.find_spec("lava")
    # `lava` is a namespace package, so any directory of that name on `sys.path` is a portion.
    for portion in map(Path, (spec and spec.submodule_search_locations) or ()):
        if (portion / "magma").is_dir():
            return portion.parent.absolute()
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    install_directory = cache_directory / "nirnav/packages" / LAVA_REQUIREMENT.replace("==", "-")
    if not install_directory.is_dir():
        _install_lava(install_directory)
    return install_directory


def _install_lava(install_directory: Path) -> None:
    """Install into a staging directory and rename it, so that no partial install is ever used."""
    Console(stderr=True).print(
        f"Installing {LAVA_REQUIREMENT} into {install_directory} (first use only)",
        markup=False,
        highlight=False,
        soft_wrap=True,
    )
    try:
        install_directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=install_directory.parent) as staging_directory:
            target_directory = Path(staging_directory) / "site-packages"
            command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--color=never"]
            command += ["--python", sys.executable, "--target", str(target_directory)]
            command += ["--no-deps", "--require-hashes", "--compile-bytecode", "--requirement", "-"]
            subprocess.run(
                command,
                input=f"{LAVA_REQUIREMENT} --hash=sha256:{LAVA_WHEEL_SHA256}",
                cwd=staging_directory,
                check=True,
                capture_output=True,
                text=True,
                timeout=INSTALL_TIMEOUT_S,
            )
            target_directory.rename(install_directory)
    except (OSError, subprocess.SubprocessError) as error:
        if install_directory.is_dir():  # a concurrent process installed it first
            return
        output = error.stderr if isinstance(error, subprocess.CalledProcessError) else str(error)
        cause = " ".join(output.split()).removeprefix("error: ")
        python = shlex.quote(sys.executable)
        raise BackendError(
            f"cannot install {LAVA_REQUIREMENT} ({cause}); where PyPI is reachable, run `{python} "
            f"-m uv pip install --python {python} --no-deps {LAVA_REQUIREMENT}` (offline, give the "
            f"path of its wheel instead), or use --backend native"
        ) from error
