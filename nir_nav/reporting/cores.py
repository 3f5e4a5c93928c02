"""The assignment of neurons to cores, as text for the terminal and for reports."""

from collections.abc import Sequence

MAX_LISTED_RANGES = 3


def format_indices(indices: Sequence[int]) -> str:
    """Return ascending `indices` as in "0-31, 40"."""
    ranges: list[tuple[int, int]] = []
    for index in indices:
        start = ranges.pop()[0] if ranges and ranges[-1][1] == index else index
        ranges.append((start, index + 1))
    return format_ranges(ranges)


def format_ranges(ranges: Sequence[tuple[int, int]]) -> str:
    """ranges: (start, stop), where `stop` is excluded. The text includes both ends."""
    text = ", ".join(
        f"{start}-{stop - 1}" if stop > start + 1 else str(start)
        for start, stop in ranges[:MAX_LISTED_RANGES]
    )
    return f"{text}, ... ({len(ranges):,} ranges)" if len(ranges) > MAX_LISTED_RANGES else text
