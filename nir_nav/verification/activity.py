"""A progress bar for work whose amount is not known in advance."""

from collections.abc import Iterator
from contextlib import contextmanager

from nir_nav.progress import create_progress


@contextmanager
def show_activity(label: str, is_enabled: bool) -> Iterator[None]:
    with create_progress(is_enabled) as display:
        display.progress.add_task(label, total=None)
        yield
