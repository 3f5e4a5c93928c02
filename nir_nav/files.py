"""Output files: written whole or not at all, and never over a file that the command reads."""

import dataclasses
import json
import os
import re
import secrets
import shutil
import stat
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import pydantic_core

from nir_nav.errors import NirnavError

type PathLike = str | os.PathLike[str]

# A model's code imports such files, or opens them in native libraries, without an `open` event.
PROTECTED_SUFFIXES = (".py", ".safetensors", ".h5", ".hdf5", ".db3")
MAX_NAME_BYTES = 240  # file systems take 255, and a staged file's name has a prefix


@dataclasses.dataclass
class _Transaction:
    """existing: the outputs that exist already, by (device, inode).

    staged: for each resolved output path, the file that replaces it on commit, once written.
    """

    existing: dict[tuple[int, int], Path] = dataclasses.field(default_factory=dict)
    staged: dict[Path, Path | None] = dataclasses.field(default_factory=dict)


_transaction = ContextVar[_Transaction | None]("output_transaction", default=None)


@contextmanager
def output_transaction(*paths: PathLike | None) -> Iterator[None]:
    """Declare a command's outputs. They appear together, and only if the block succeeds.

    Inside the block, opening a file that one of them would replace raises NirnavError.
    """
    transaction = _Transaction()
    for path in (Path(path) for path in paths if path is not None):
        status = _check_writable(path)
        if status and not stat.S_ISREG(status.st_mode):
            continue
        target = path.resolve()
        if target in transaction.staged:
            raise NirnavError(
                f"{path} is also read or written by this command; choose another name"
            )
        transaction.staged[target] = None
        if status:
            if target.suffix.lower() in PROTECTED_SUFFIXES:
                raise NirnavError(
                    f"cannot replace {path}: a {target.suffix} file holds a model's source, its "
                    f"weights or data; choose another name"
                )
            transaction.existing[status.st_dev, status.st_ino] = path
            _install_open_hook()
    try:
        with _transaction.set(transaction):
            yield
        for target, staged_path in transaction.staged.items():
            if staged_path:
                with _report_write_errors(target):
                    staged_path.replace(target)
    finally:
        for staged_path in filter(None, transaction.staged.values()):
            staged_path.unlink(missing_ok=True)


def register_input(path: PathLike) -> None:
    """Refuse to read a file that is an output of the current transaction.

    Python's own `open` calls this; a reader in a native library has to call it itself.
    """
    transaction = _transaction.get()
    if transaction and transaction.existing:
        with suppress(OSError, ValueError):
            status = os.stat(path)
            if output_path := transaction.existing.get((status.st_dev, status.st_ino)):
                alias = "" if output_path == Path(path) else f" (as {os.fspath(path)})"
                raise NirnavError(
                    f"{output_path} is also read by this command{alias}; choose another output path"
                )


@cache
def _install_open_hook() -> None:
    """An audit hook sees every input, including the files that a user's own function opens."""

    def handle_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | bytes | os.PathLike):
            register_input(os.fsdecode(arguments[0]))

    sys.addaudithook(handle_event)


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds.

    For an output of the current transaction, that happens when the transaction commits.
    """
    path = Path(path)
    status = _check_writable(path)
    with _report_write_errors(path):
        if status and not stat.S_ISREG(status.st_mode):  # a rename would destroy a device or pipe
            yield path
            return
        target = path.resolve()
        # It ends in the output's name, which selects the format, and identifies it after a kill.
        staged_path = target.with_name(f".{secrets.token_hex(6)}.{path.name}")
        transaction = _transaction.get()
        try:
            yield staged_path
            if status:
                shutil.copymode(target, staged_path)
            if transaction and target in transaction.staged:
                transaction.staged[target] = staged_path
            else:
                staged_path.replace(target)
        except BaseException:
            with suppress(OSError):
                staged_path.unlink()
            raise


def write_bytes(path: PathLike, data: bytes | memoryview) -> None:
    with write_atomically(path) as staged_path:
        staged_path.write_bytes(data)


def write_text(path: PathLike, text: str) -> None:
    """As UTF-8. The surrogates of a file name in another encoding are written as escapes."""
    if re.search("[\ud800-\udfff]", text):
        warnings.warn(
            f"{path}: a file name that is not UTF-8 is written with escapes", stacklevel=2
        )
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: PathLike, result: object) -> None:
    """Write a dataclass, with null for NaN."""
    write_text(path, json.dumps(_to_json_value(result), indent=2, ensure_ascii=False) + "\n")


def _to_json_value(value: Any) -> Any:
    """pydantic rejects strings with surrogates, so it gets only the leaves that are no strings."""
    match value:
        case str():
            return value
        case dict():
            return {key: _to_json_value(item) for key, item in value.items()}
        case list() | tuple():
            return [_to_json_value(item) for item in value]
        case _ if dataclasses.is_dataclass(value):
            return _to_json_value(vars(value))
    return json.loads(pydantic_core.to_json(value, inf_nan_mode="null"))


def create_directory(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise NirnavError(
            f"cannot create the directory {path}: {error.strerror}; choose another"
        ) from error
    return path


def _check_writable(path: Path) -> os.stat_result | None:
    """Return the status of the existing file, if there is one."""
    if (name_length := len(os.fsencode(path.name))) > MAX_NAME_BYTES:
        raise NirnavError(
            f"cannot write {path}: its name has {name_length} bytes (limit {MAX_NAME_BYTES}); "
            f"shorten it"
        )
    with _report_write_errors(path):
        try:
            status = path.stat()
        except FileNotFoundError:
            status = None
    if status is None and not path.parent.is_dir():
        raise NirnavError(
            f"cannot write {path}: the directory {path.parent} does not exist; create it"
        )
    if status and stat.S_ISDIR(status.st_mode):
        raise NirnavError(f"{path} is a directory; name a file to write")
    if not os.access(path if status else path.resolve().parent, os.W_OK):
        raise NirnavError(f"cannot write {path}: permission denied; choose another path")
    return status


@contextmanager
def _report_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NirnavError(f"cannot write {path}: {error.strerror or error}") from error
