"""nirnav's native recording format: a table with a header row, plain or gzipped."""

import csv
import gzip
import io
import os
import re
import string
import unicodedata
import warnings
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from nir_nav.arrays import Array, Floats
from nir_nav.errors import DataError
from nir_nav.files import PathLike, write_atomically
from nir_nav.navigation.io.log_paths import LogPath, open_text, read_head
from nir_nav.navigation.io.reading import Reading
from nir_nav.navigation.io.recording import Recording

SEPARATORS = (",", ";", "\t", "|", " ")
MAX_HEADER_LINE_NUMBER = 100
BLOCK_CHARACTER_COUNT = 1 << 22  # parsed by one thread at a time
THREAD_COUNT = min(os.cpu_count() or 1, 4)
SPREADSHEET_ERROR_PATTERN = re.compile(r"#(?=N/A|[A-Z/0]+[!?])")  # its `#` would start a comment
BRACKETED_UNIT_PATTERN = re.compile(r"[(\[]([^()\[\]]*)[)\]]")
SPACE_BEFORE_UNIT_PATTERN = re.compile(r"(?<=\w) (?=[(\[])")  # not a column separator
NUMBER_PATTERN = re.compile(r"[-+.,]*(\d|nan$|inf)", re.IGNORECASE)
MARKDOWN_FENCE = "```"  # encloses a table that was copied from Markdown
SIMULATED_MARKER = "# simulated by nirnav"

# Canonical column name to the table's, or to several alternatives in order of preference.
type SourceNames = Mapping[str, str | tuple[str, ...]]


class HeaderError(DataError):
    """No row names the required columns."""


class UnknownTableError(HeaderError):
    """No row names two of the requested columns."""


class EmptyTableError(DataError):
    """The table has a header but no rows."""


@dataclass(frozen=True, eq=False)
class ParsedColumns:
    """The requested columns that a table has, by canonical name.

    line_numbers: of each row in the file.
    units: each unit that the table declares, with the number of the line that declares it.
    """

    values: dict[str, Floats]
    line_numbers: Array
    is_simulated: bool
    units: dict[str, tuple[str, int]]


class _SourceColumn(NamedTuple):
    name: str
    cell_index: int


def read_recording(
    path: LogPath,
    reading: Reading,
    channels: Sequence[str],
    default_names: SourceNames | None = None,
) -> Recording:
    """default_names: a format's column names, which `reading.columns` overrides."""
    mapped_names = {**(default_names or {}), **reading.columns}
    source_names = {name: mapped_names.get(name, name) for name in ("t", *channels)}
    required_names = ["t", *(name for name in reading.columns if name in source_names)]
    parsed = read_columns(path, source_names, required_names)
    values = reading.convert_to_canonical(convert_declared_units(path, parsed, reading))
    return Recording(str(path), values.pop("t"), values, parsed.is_simulated, parsed.line_numbers)


def convert_declared_units(
    path: LogPath, parsed: ParsedColumns, reading: Reading
) -> dict[str, Floats]:
    """Scale the columns in place from the units that the table declares, and return them."""
    for name, (unit, line_number) in parsed.units.items():
        location = f"{path}, line {line_number}"
        parsed.values[name] *= reading.resolve_unit_factor(name, unit, location)
    return parsed.values


def read_sensor_file(
    path: LogPath | None, source_names: SourceNames, required_names: Collection[str]
) -> ParsedColumns | None:
    """Like `read_columns`, but return None for an export's absent or empty file."""
    if path is None or not read_head(path).strip(string.whitespace + ",;"):
        return None
    try:
        return read_columns(path, source_names, required_names)
    except EmptyTableError:
        return None
    except HeaderError as error:
        expected = ", ".join(repr(_list_aliases(source_names[name])[0]) for name in required_names)
        raise DataError(
            f"{path} has no header row with the columns {expected}; export the log again"
        ) from error


def read_columns(
    path: LogPath, source_names: SourceNames, required_names: Collection[str]
) -> ParsedColumns:
    """source_names: canonical name to the table's. required_names: canonical names it must have."""
    with open_text(path) as file:
        is_simulated = file.readline(len(SIMULATED_MARKER)) == SIMULATED_MARKER
        file.seek(0)
        line_number, separator, header = _find_header(path, file, source_names, required_names)
        columns = {}
        units = {}
        for name, (index, *duplicates) in find_column_indices(header, source_names).items():
            source_name = _list_aliases(source_names[name])[0]
            if duplicates:
                raise DataError(
                    f"{path}, line {line_number}: column {source_name!r} appears twice; "
                    f"delete or rename one"
                )
            columns[name] = _SourceColumn(source_name, index)
            if unit_match := BRACKETED_UNIT_PATTERN.search(header[index]):
                units[name] = (unit_match[1], line_number)
        if unit_cells := _read_units_row(file, separator):
            line_number += 1
            units |= {
                name: (unit_cells[index], line_number)
                for name, (_, index) in columns.items()
                if index < len(unit_cells) and unit_cells[index].strip("-")
            }
        values, line_numbers = _read_rows(path, file, line_number, separator, len(header), columns)
    if not len(line_numbers):
        raise EmptyTableError(f"{path} has a header but no rows")
    return ParsedColumns(values, line_numbers, is_simulated, units)


def read_headerless_table(path: LogPath, column_count: int) -> Floats:
    """Return the first columns of a comma-separated table, as (rows, column_count)."""
    columns = {str(index): _SourceColumn(str(index + 1), index) for index in range(column_count)}
    with open_text(path) as file:
        first_row = next((line for line in file if line.strip()), "")
        cell_count = max(column_count, first_row.count(",") + 1)
        file.seek(0)
        values, _ = _read_rows(path, file, 0, ",", cell_count, columns)
    return np.stack(list(values.values()), axis=1)


def write_recording(recording: Recording, path: PathLike) -> None:
    table = pd.DataFrame({"t": recording.t, **recording.channels})
    preamble = f"{SIMULATED_MARKER}\n" if recording.simulated else ""
    with (
        write_atomically(path) as temporary_path,
        _open_for_writing(temporary_path) as file,
    ):
        file.write(preamble + table.to_csv(index=False, lineterminator="\n"))


def _open_for_writing(path: Path) -> io.TextIOWrapper:
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    file = open_file(path, "wt", encoding="utf-8", errors="replace")
    assert isinstance(file, io.TextIOWrapper)
    return file


def _normalize_name(name: str) -> str:
    """Map spellings such as `gps_x`, `GPS X` and `gpsX` to the same string."""
    return re.sub(r"[\s_-]", "", _normalize_unicode(name)).strip("\"'#%").lower()


def find_column_indices(header: Sequence[str], source_names: SourceNames) -> dict[str, list[int]]:
    """Return the indices of the cells with each source name, or else with it and a unit."""
    by_full_name = defaultdict(list)
    by_unitless_name = defaultdict(list)
    for index, cell in enumerate(map(_normalize_name, header)):
        by_full_name[cell].append(index)
        by_unitless_name[BRACKETED_UNIT_PATTERN.sub("", cell)].append(index)
    column_indices: dict[str, list[int]] = {}
    for name, source_name in source_names.items():
        for key in map(_normalize_name, _list_aliases(source_name)):
            if indices := by_full_name[key] or by_unitless_name[key]:
                column_indices.setdefault(name, indices)
    return column_indices


def _list_aliases(source_name: str | tuple[str, ...]) -> tuple[str, ...]:
    return (source_name,) if isinstance(source_name, str) else source_name


def _normalize_unicode(text: str) -> str:
    """Replace typographic characters with their ASCII equivalents."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text).replace("\u2212", "-")


def _read_units_row(file: io.TextIOWrapper, separator: str) -> list[str]:
    """Return the next line's cells if it has text and no number; otherwise leave it unread."""
    offset = file.tell()
    line = _normalize_unicode(file.readline(BLOCK_CHARACTER_COUNT))
    cells = [cell.strip(" \t\n\"'()[]") for cell in _split_cells(line, separator)]
    if not line.startswith("#") and any(cells) and not any(map(NUMBER_PATTERN.match, cells)):
        return cells
    file.seek(offset)
    return []


def _split_cells(line: str, separator: str) -> list[str]:
    return line.split() if separator == " " else line.split(separator)


def _find_header(
    path: LogPath,
    file: io.TextIOWrapper,
    source_names: SourceNames,
    required_names: Collection[str],
) -> tuple[int, str, list[str]]:
    """Return the line number, separator and cells of the header.

    It is the first line that has at least two of `source_names`, including all `required_names`.
    """
    best_match: list[str] = []
    for line_number in range(1, MAX_HEADER_LINE_NUMBER + 1):
        line = _normalize_unicode(file.readline(BLOCK_CHARACTER_COUNT))
        line = SPACE_BEFORE_UNIT_PATTERN.sub("", line)
        for separator in SEPARATORS:
            cells = _split_cells(line, separator)
            matched_names = set(find_column_indices(cells, source_names))
            if len(matched_names) > 1 and matched_names >= set(required_names):
                return line_number, separator, cells
            best_match = max(best_match, list(matched_names), key=len)
    missing = next((name for name in required_names if name not in best_match), "ax")
    missing_name = _list_aliases(source_names.get(missing, missing))[0]
    error_type = HeaderError if len(best_match) > 1 else UnknownTableError
    raise error_type(
        f"{path} has no header row with a column {missing_name!r}. A "
        f"recording is a UTF-8 table with columns such as t, ax, ay, az; map other names with "
        f"--column {missing}=NAME, or pass the log's --format"
    )


def _read_rows(
    path: LogPath,
    file: io.TextIOWrapper,
    line_offset: int,
    separator: str,
    cell_count: int,
    columns: Mapping[str, _SourceColumn],
) -> tuple[dict[str, Floats], Array]:
    """Parse the rest of `file` in blocks. Return the values of `columns`, and the line numbers.

    line_offset: the number of lines already read.
    """
    value_blocks: dict[str, list[Floats]] = {name: [np.zeros(0)] for name in columns}
    line_number_blocks = [np.zeros(0, np.int32)]
    with warnings.catch_warnings(), ThreadPoolExecutor(THREAD_COUNT) as pool:
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        # pandas only warns when it drops the cells of a first row that is too long.
        warnings.simplefilter("error", pd.errors.ParserWarning)
        pending = deque[Future[pd.DataFrame]]()
        while (block := file.read(BLOCK_CHARACTER_COUNT) + file.readline()) or pending:
            if block:
                pending.append(
                    pool.submit(_parse_block, path, block, line_offset, separator, cell_count)
                )
                line_offset += block.count("\n")
            if len(pending) > THREAD_COUNT or not block:
                table = pending.popleft().result()
                for name, (source_name, index) in columns.items():
                    value_blocks[name].append(_convert_to_floats(path, source_name, table[index]))
                line_number_blocks.append(table.index.to_numpy(np.int32))
    values = {name: np.concatenate(value_blocks.pop(name)) for name in columns}
    return values, np.concatenate(line_number_blocks)


def _parse_block(
    path: LogPath, block: str, line_offset: int, separator: str, cell_count: int
) -> pd.DataFrame:
    """Return the rows indexed by line number, without empty rows or a truncated last row."""
    complete_lines, _, last_line = block.rpartition("\n")
    if len(_split_cells(last_line, separator)) < cell_count or (
        last_line.endswith(separator) and not complete_lines.endswith(separator)
    ):
        block = complete_lines
    if not block.strip():
        return pd.DataFrame(columns=range(cell_count), dtype=float)
    block = SPREADSHEET_ERROR_PATTERN.sub("", _normalize_unicode(block))
    block = block.replace("\n" + MARKDOWN_FENCE, "\n#")
    if separator != ",":
        block = block.replace(",", ".")  # decimal commas
    try:
        table = pd.read_csv(
            io.BytesIO(block.encode()),
            sep=r"\s+" if separator == " " else separator,
            names=range(cell_count),
            index_col=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            comment="#",
            na_values=["NAN", "Nan"],
        )
    except (pd.errors.ParserError, pd.errors.ParserWarning, csv.Error) as error:
        line_match = re.search(r"in line (\d+)", str(error))
        line_number = line_offset + (int(line_match[1]) if line_match else 1)
        raise DataError(
            f"{path}, line {line_number}: the row does not split into the header's {cell_count} "
            f"columns; check its separators, quotes and decimal marks"
        ) from error
    table.index += line_offset + 1
    return table.dropna(how="all")


def _convert_to_floats(path: LogPath, column_name: str, cells: pd.Series) -> Floats:
    if cells.dtype.kind in "fiu":
        return np.array(cells, dtype=np.float64)
    numbers = pd.to_numeric(cells.astype(str), errors="coerce")
    invalid_cells = cells[numbers.isna() & cells.notna()]
    if len(invalid_cells):
        raise DataError(
            f"{path}, line {invalid_cells.index[0]}, column {column_name!r}: "
            f"{str(invalid_cells.iloc[0])[:40]!r} is not a number; correct it or delete the row"
        )
    return np.asarray(numbers, dtype=np.float64)
