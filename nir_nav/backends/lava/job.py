"""One run of the Lava worker, as files in a private directory that both sides memory-map."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from nir_nav.arrays import Array


@dataclass(frozen=True)
class Job:
    """round_step_counts: the steps of each round. All state is reset between rounds, and the
    arrays that have a row for each step hold the rounds one after another.

    recorded_blocks: the blocks whose output is written to `block<index>.npy`.
    register_blocks: those whose current and voltage after every step are written to
    `registers<index>.npy` as (steps, 2, size).
    snapshots: (Lava step, block) pairs whose registers are written to `snapshot<index>.npy` as
    (3, size): the voltage before that step, and the current and the voltage after it.
    """

    round_step_counts: list[int]
    on_chip: bool
    recorded_blocks: list[int]
    register_blocks: list[int]
    snapshots: list[tuple[int, int]]

    @property
    def step_count(self) -> int:
        return sum(self.round_step_counts)

    def save_file(self, job_directory: Path) -> None:
        (job_directory / "job.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load_file(cls, job_directory: Path) -> "Job":
        return cls(**json.loads((job_directory / "job.json").read_text()))


def map_array(job_directory: Path, name: str) -> Array:
    """name: `signal` (steps, signal size), `progress` (1,) in steps, or a record of the Job."""
    return np.asarray(np.load(job_directory / f"{name}.npy", mmap_mode="r+"))


def allocate_array(job_directory: Path, name: str, shape: tuple[int, ...], dtype: type) -> None:
    np.lib.format.open_memmap(job_directory / f"{name}.npy", "w+", dtype, shape)


def report_failure(job_directory: Path, message: str) -> None:
    """Keep only the first failure; later ones are its consequences."""
    with suppress(OSError), (job_directory / "failure.txt").open("x") as file:
        file.write(message)


def read_failure(job_directory: Path) -> str | None:
    path = job_directory / "failure.txt"
    return (path.read_text() or None) if path.exists() else None
