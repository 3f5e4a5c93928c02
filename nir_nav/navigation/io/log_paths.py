"""Uniform access to a log's files, in a directory or in a zip archive.

Archive members are streamed. Their names are only compared, and never used as file system paths.
"""

import gzip
import io
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import IO, cast

from nir_nav.errors import DataError, summarize_exception

MAX_UNPACKED_BYTE_COUNT = 1 << 30
MAX_DEFLATE_RATIO = 1032  # the theoretical maximum
MAX_MEMBER_DEPTH = 32  # path components
HEAD_BYTE_COUNT = 1 << 14
CHUNK_BYTE_COUNT = 1 << 22
# zipfile bounds the memory of one read only for these methods.
SUPPORTED_COMPRESSION = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
READ_ERRORS = (OSError, EOFError, zlib.error, zipfile.BadZipFile, NotImplementedError)

type MemberTree = dict[str, MemberTree | zipfile.ZipInfo]
type LogPath = Path | ArchivePath


@dataclass(frozen=True)
class ArchivePath:
    """A file or directory in a zip archive, with the subset of Path that readers use."""

    archive: Path
    root: MemberTree = field(compare=False, repr=False)
    parts: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "/".join((str(self.archive), *self.parts))

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else self.archive.name

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> ArchivePath:
        return replace(self, parts=self.parts[:-1])

    def is_dir(self) -> bool:
        return isinstance(self._get_node(), dict)

    def iterdir(self) -> Iterator[ArchivePath]:
        node = self._get_node()
        assert isinstance(node, dict)
        return (replace(self, parts=(*self.parts, name)) for name in node)

    def get_member(self) -> zipfile.ZipInfo:
        node = self._get_node()
        if isinstance(node, dict):
            raise IsADirectoryError(str(self))
        return node

    def _get_node(self) -> MemberTree | zipfile.ZipInfo:
        node: MemberTree | zipfile.ZipInfo = self.root
        for name in self.parts:
            assert isinstance(node, dict)
            node = node[name]
        return node


def is_archive(path: LogPath) -> bool:
    """Archives inside an archive are not opened."""
    return isinstance(path, Path) and path.suffix.lower() == ".zip" and not path.is_dir()


def open_archive(path: Path) -> ArchivePath:
    """Return the archive's root directory, after checking its index against the limits."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
    except (*READ_ERRORS, ValueError) as error:
        raise DataError(
            f"{path} is not a complete zip archive ({summarize_exception(error)}); export or copy "
            f"it again"
        ) from error
    _check_unpacked_size(path, sum(member.file_size for member in members))
    root: MemberTree = {}
    for member in members:
        if member.flag_bits & 1 or member.compress_type not in SUPPORTED_COMPRESSION:
            raise DataError(
                f"{path} is encrypted, or compressed by a method other than deflate; unpack it "
                f"and pass the directory"
            )
        parts = [part for part in member.filename.replace("\\", "/").split("/") if part.strip(".")]
        if 0 < len(parts) <= MAX_MEMBER_DEPTH:
            _insert_member(root, parts, member)
    return ArchivePath(path, root)


def list_children(directory: LogPath) -> list[LogPath]:
    """Return the entries in name order, without hidden files and macOS resource forks."""
    try:
        children: list[LogPath] = list(directory.iterdir())
    except OSError:
        return []
    return sorted(
        (child for child in children if not child.name.startswith((".", "__MACOSX"))),
        key=lambda child: child.name,
    )


def find_path(directory: LogPath, *patterns: str) -> LogPath | None:
    """Return the first match of the first relative glob pattern that has one, ignoring case."""
    for pattern in patterns:
        matches = [directory]
        for component in pattern.lower().split("/"):
            matches = [
                child
                for parent in matches
                if parent.is_dir()
                for child in list_children(parent)
                if fnmatchcase(child.name.lower(), component)
            ]
        if matches:
            return matches[0]
    return None


@contextmanager
def open_binary(path: LogPath) -> Iterator[IO[bytes]]:
    """Open a file for reading, and decompress it if it is gzipped. Raise DataError on failure."""
    try:
        if path.suffix.lower() == ".gz":
            _check_gzip_size(path)
        with _open_unchecked(path) as file:
            yield file
    except IsADirectoryError:
        raise DataError(f"{path} is a directory; pass the path of one recording in it") from None
    except READ_ERRORS as error:
        raise DataError(f"cannot read {path}: {summarize_exception(error)}") from error


@contextmanager
def open_text(path: LogPath) -> Iterator[io.TextIOWrapper]:
    """Open UTF-8 text with universal newlines."""
    with (
        open_binary(path) as file,
        io.TextIOWrapper(file, "utf-8-sig", errors="replace") as text_file,
    ):
        yield text_file


def read_head(path: LogPath) -> str:
    """Return the start of a file as text with `\\n` line endings; empty if it is unreadable."""
    if isinstance(path, Path) and not os.path.isfile(path):
        return ""
    try:
        with _open_unchecked(path) as file:
            head = file.read(HEAD_BYTE_COUNT)
    except READ_ERRORS:
        return ""
    return head.decode("utf-8-sig", errors="replace").replace("\r", "\n")


@contextmanager
def _open_unchecked(path: LogPath) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        file: IO[bytes]
        if isinstance(path, ArchivePath):
            archive = stack.enter_context(zipfile.ZipFile(path.archive))
            file = stack.enter_context(archive.open(path.get_member()))
        else:
            file = stack.enter_context(path.open("rb"))
        if path.suffix.lower() == ".gz":
            file = cast(IO[bytes], stack.enter_context(gzip.GzipFile(fileobj=file, mode="rb")))
        yield file


def _check_gzip_size(path: LogPath) -> None:
    """A gzip file has no reliable size field, so one that could exceed the limit is measured."""
    packed_size = path.stat().st_size if isinstance(path, Path) else path.get_member().file_size
    if packed_size * MAX_DEFLATE_RATIO > MAX_UNPACKED_BYTE_COUNT:
        byte_count = 0
        with _open_unchecked(path) as file:
            while chunk := file.read(CHUNK_BYTE_COUNT):
                byte_count += len(chunk)
                _check_unpacked_size(path, byte_count)


def _check_unpacked_size(path: LogPath, byte_count: int) -> None:
    if byte_count > MAX_UNPACKED_BYTE_COUNT:
        raise DataError(
            f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTE_COUNT / 2**30:g} GiB; "
            f"if you trust it, unpack it and pass the result"
        )


def _insert_member(directory: MemberTree, parts: list[str], member: zipfile.ZipInfo) -> None:
    for name in parts[:-1]:
        node = directory.get(name)
        if not isinstance(node, dict):
            node = directory[name] = {}
        directory = node
    directory.setdefault(parts[-1], member)
