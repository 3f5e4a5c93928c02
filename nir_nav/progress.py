"""Progress bars on standard error, is_enabled only in a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


class ProgressDisplay:
    def __init__(self, progress: Progress) -> None:
        self.progress = progress

    def add_bar(self, label: str, total: int, completed: int = 0) -> Callable[[int], None]:
        """Add a bar and return the function that advances it."""
        task = self.progress.add_task(label, total=total, completed=completed)
        return lambda amount: self.progress.advance(task, amount)

    def print_line(self, line: str) -> None:
        self.progress.console.print(line, markup=False, highlight=False, soft_wrap=True)


@contextmanager
def create_progress(is_enabled: bool) -> Iterator[ProgressDisplay]:
    console = Console(stderr=True, quiet=not is_enabled)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
    )
    progress = Progress(*columns, console=console, transient=True, refresh_per_second=4)
    if not (is_enabled and console.is_terminal):
        yield ProgressDisplay(progress)
        return
    with progress:
        yield ProgressDisplay(progress)
