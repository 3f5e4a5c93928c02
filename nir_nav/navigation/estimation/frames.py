"""The front end interface: a recording to a network's input, and its output to a velocity."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from nir_nav.arrays import Array, Floats
from nir_nav.navigation.io.recording import Recording
from nir_nav.series import Series
from nir_nav.settings import Settings


@dataclass(frozen=True, eq=False)
class Frames:
    """A recording converted to the network's input.

    edges: (steps + 1,) s; step k covers edges[k] to edges[k + 1].
    features: (steps, inputs) in the network's units and frame.
    heading: (steps,) rad, of that frame in the world.
    odometry: (steps, 2) m/s, world frame, if the network only corrects a measured velocity.
    acceleration: (steps, 2) m/s^2, world frame, if the front end computes it.
    is_gap: (rows,) whether each step of the track is in a gap of the log, if it has a gap.
    notes: the recording's, then what the front end detected or repaired.
    """

    edges: Floats
    features: Series
    heading: Floats
    odometry: Floats | None = None
    acceleration: Floats | None = None
    is_gap: Array | None = None
    notes: tuple[str, ...] = ()


# Takes times (n,) and values (n, channels). Returns the track rows that they complete, as Frames
# for each rotation, or an empty list.
type FrameStream = Callable[[Floats, Floats], list[Frames]]


class BaseFrontEnd(Settings):
    rate: float  # Hz, of the network's steps
    longest_gap: ClassVar[float]  # s, the maximum interval between samples that is bridged

    @property
    @abstractmethod
    def channels(self) -> tuple[str, ...]:
        """The columns that it reads."""

    @property
    @abstractmethod
    def input_size(self) -> int:
        """The number of network inputs."""

    @property
    def output_size(self) -> int:
        return 2

    @property
    def row_rate(self) -> float:
        """Hz, of the track's rows."""
        return self.rate

    def count_multiplications(self, rotations: int) -> float:
        """Return the approximate count per step, for the energy model."""
        return 6.0 * self.input_size

    @abstractmethod
    def compute_frames(self, recording: Recording, yaws: Sequence[float] = (0.0,)) -> list[Frames]:
        """Return Frames for each of `yaws`, the rotations of the network's frame in rad."""

    @abstractmethod
    def create_frame_stream(self, yaws: Sequence[float]) -> FrameStream:
        """Return an incremental `compute_frames`, without the checks that need a full recording."""

    @abstractmethod
    def compute_velocity(self, frames: Frames, output: Floats) -> Floats:
        """Return (rows, 2) m/s, world frame, from one row of the track to the next."""
