"""A disk cache for Numba kernels that is invalidated by a change to anything that they inline.

Numba's own check covers only the file that defines a kernel.
"""

import hashlib
import inspect
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from numba import njit

# A top-level import, whose names may be in parentheses. Parsing the files would slow start-up.
FROM_IMPORT = re.compile(r"^from ([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)


def cached_njit[F: Callable[..., Any]](**options: Any) -> Callable[[F], F]:
    """Return `njit(cache=True, **options)`, keyed by the source of the kernel's module and of
    every module of its package that it imports, directly or not.
    """

    def decorate(function: F) -> F:
        dispatcher: Any = njit(cache=True, **options)(function)
        if dispatcher is not function:  # it is under NUMBA_DISABLE_JIT
            source_hash = _hash_sources(function.__module__, Path(inspect.getfile(function)))
            # Numba compares this field before it unpickles the index, which may name old classes.
            index_file = dispatcher._cache._cache_file
            index_file._version = (index_file._version, source_hash)
        return dispatcher  # type: ignore[no-any-return]

    return decorate


@cache
def _hash_sources(module_name: str, path: Path) -> str:
    package_directory = path.parents[module_name.count(".") - 1]
    paths = {path}
    pending = [path]
    while pending:
        imported = _find_imports(pending.pop(), package_directory) - paths
        paths |= imported
        pending += imported
    return hashlib.sha256("".join(map(_read_source, sorted(paths))).encode()).hexdigest()


@cache
def _read_source(path: Path) -> str:
    return path.read_text(encoding="utf-8")


@cache
def _find_imports(path: Path, package_directory: Path) -> set[Path]:
    """Return the files of the package that `path` imports."""
    candidates = set()
    for module_name, names in FROM_IMPORT.findall(_read_source(path)):
        package_name, *parts = module_name.split(".")
        if package_name == package_directory.name:
            base = package_directory.joinpath(*parts)
            candidates.add(base.with_suffix(".py"))
            if base.is_dir():
                candidates |= {base / f"{name}.py" for name in re.findall(r"\w+", names)}
    return set(filter(Path.is_file, candidates))
