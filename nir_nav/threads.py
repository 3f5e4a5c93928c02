"""Running independent jobs on all cores, with cancellation."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event


def map_in_threads[T](run_job: Callable[[int, Event], T], job_count: int) -> list[T]:
    """Return `run_job(index, cancellation)` for each index.

    `cancellation` is set after an exception or Ctrl-C; a job should then return early.
    """
    cancellation = Event()
    if job_count == 1:
        return [run_job(0, cancellation)]
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        try:
            return list(pool.map(lambda index: run_job(index, cancellation), range(job_count)))
        finally:
            cancellation.set()
