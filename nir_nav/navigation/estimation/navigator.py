"""The stages around a network: front end, rotation averaging, correction, smoothing, fusion."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, get_args

import numpy as np
from pydantic import Discriminator, Field, NonNegativeInt, Tag, model_validator

from nir_nav.arrays import Floats
from nir_nav.choices import GpsMode, OrientationSource, Stages, check_choice
from nir_nav.errors import ModelError
from nir_nav.kernels.caching import cached_njit
from nir_nav.navigation.estimation.correction import Correction, Corrector
from nir_nav.navigation.estimation.frames import Frames
from nir_nav.navigation.estimation.front_end import FrontEnd
from nir_nav.navigation.estimation.fusion import Fusion
from nir_nav.navigation.estimation.gps import Fixes, apply_gps_switch
from nir_nav.navigation.estimation.mirroring import check_turn_directions
from nir_nav.navigation.estimation.smoothing import Smoother, Smoothing
from nir_nav.navigation.estimation.wheeled import WheeledFrontEnd
from nir_nav.navigation.io.recording import Recording
from nir_nav.navigation.io.track import Track
from nir_nav.settings import Settings


def _get_front_end_kind(settings: Any) -> Any:
    return (
        settings.get("kind", "gravity-aligned")
        if isinstance(settings, dict)
        else getattr(settings, "kind", None)
    )


AnyFrontEnd = Annotated[
    Annotated[FrontEnd, Tag("gravity-aligned")] | Annotated[WheeledFrontEnd, Tag("wheeled")],
    Discriminator(_get_front_end_kind),
]


class Navigator(Settings):
    """rotations: the number of rotated input copies that are run and averaged (Spike-IMU's RAA).

    gps: how a recording's fixes are used, if it has any.
    """

    front_end: AnyFrontEnd = FrontEnd()
    rotations: int = Field(1, ge=1, le=64)
    rotation_seed: NonNegativeInt = 0
    correction: Correction | None = None
    smoothing: Smoothing | None = None
    gps: GpsMode = "kalman"
    fusion: Fusion = Fusion()

    @model_validator(mode="after")
    def _check_correction_front_end(self) -> Navigator:
        if self.correction and not isinstance(self.front_end, FrontEnd):
            raise ValueError(
                f"`correction` needs the gravity-aligned front end, but `front_end.kind` is "
                f"{self.front_end.kind!r}; omit `correction`"
            )
        return self

    @property
    def multiplication_count(self) -> float:
        """Per step, outside the network and before fusion. Smoothing keeps running sums."""
        smoothing_count = 12 * len(self.smoothing.scales) + 3 if self.smoothing else 0
        correction_count = 6 * len(self.correction.taus) if self.correction else 0
        return (
            self.front_end.count_multiplications(self.rotations)
            + correction_count
            + smoothing_count
        )

    @property
    def is_carried(self) -> bool:
        return isinstance(self.front_end, FrontEnd)

    @property
    def yaws(self) -> list[float]:
        """The rotation of each copy of the input, in rad."""
        yaws = np.random.default_rng(self.rotation_seed).uniform(
            -np.pi / 2, np.pi / 2, self.rotations
        )
        return yaws.tolist() if self.rotations > 1 else [0.0]

    def apply_stages(self, stages: Stages) -> Navigator:
        """Return a copy with the overrides that `stages` sets."""
        settings = self.model_dump()
        if stages.rotations is not None:
            settings["rotations"] = stages.rotations
        if stages.gps is not None:
            settings["gps"] = stages.gps
        if stages.smooth is not None:
            settings["smoothing"] = (settings["smoothing"] or {}) if stages.smooth else None
        if stages.gps_noise is not None:
            settings["fusion"]["gps_noise"] = stages.gps_noise
        if stages.orientation is not None:
            check_choice("orientation", stages.orientation, get_args(OrientationSource))
            if not isinstance(self.front_end, FrontEnd):
                raise ModelError(
                    "--orientation applies to a walker's model, but this one is a rover's and "
                    "reads the column 'yaw'; omit the option"
                )
            if stages.orientation == "log":
                settings["front_end"]["orientation"] = "device"
            elif self.front_end.orientation == "device":
                settings["front_end"]["orientation"] = "vqf"
        return Navigator.parse_mapping(settings, "the options")

    def check_network(self, name: str, input_size: int, output_size: int, dt: float) -> None:
        front_end = self.front_end
        expected = (front_end.input_size, front_end.output_size, round(1 / front_end.rate, 9))
        actual = (input_size, output_size, round(dt, 9))
        if actual != expected:
            raise ModelError(
                f"{name} has {actual} inputs, outputs and dt, but its front end needs {expected}; "
                f"change the network or its `navigator`"
            )

    def compute_frames(self, recording: Recording) -> list[Frames]:
        """Return the network's input for each rotation."""
        return self.front_end.compute_frames(recording, self.yaws)

    def dead_reckon(self, frames: Sequence[Frames], outputs: Sequence[Floats]) -> Track:
        """Return the track from the origin, without GPS."""
        return DeadReckoner(self, float(frames[0].edges[0])).append_outputs(
            frames, outputs, is_last=True
        )

    def compute_track(
        self, recording: Recording, frames: Sequence[Frames], outputs: Sequence[Floats]
    ) -> Track:
        """Return the track, which starts at the first GPS fix or, with no fixes, at the origin."""
        notes = tuple(dict.fromkeys(recording.notes + frames[0].notes))
        track = replace(self.dead_reckon(frames, outputs), notes=notes)
        fixes = Fixes.from_recording(recording)
        if not len(fixes.t):
            return track
        track = replace(
            track,
            position=track.position + fixes.position[0],
            origin=fixes.origin,
            notes=track.notes + fixes.notes,
        )
        if self.gps == "ignore" or len(fixes.t) == 1:
            return track
        if isinstance(self.front_end, FrontEnd):
            check_turn_directions(recording.name, track, fixes)
        if self.gps != "switch":
            is_smoothed = self.gps == "smooth"
            return self.fusion.fuse_track(
                track,
                fixes.t,
                fixes.position,
                fixes.accuracy,
                smooth=is_smoothed,
                is_carried=self.is_carried,
            )
        if not (isinstance(self.front_end, WheeledFrontEnd) and self.front_end.refines):
            raise ModelError(
                "--gps switch needs a model with a GPS-refinement network, such as l2mu-rover"
            )
        return apply_gps_switch(
            track, fixes, self.front_end.compute_refinement(frames[0], outputs[0])
        )


class DeadReckoner:
    """Integrates the network's output chunk by chunk. Row 0 is at rest at `start_time` s."""

    def __init__(self, navigator: Navigator, start_time: float) -> None:
        self.start_time = start_time
        self.row_count = 0
        self.rate = navigator.front_end.row_rate
        self.smoother = Smoother(navigator.smoothing, self.rate) if navigator.smoothing else None
        correction = navigator.correction
        self._corrector = Corrector(correction, self.rate) if correction else None
        self._front_end = navigator.front_end
        self._last_position = np.zeros(2)

    def append_outputs(
        self, frames: Sequence[Frames], outputs: Sequence[Floats], *, is_last: bool = False
    ) -> Track:
        velocities = list(map(self._front_end.compute_velocity, frames, outputs, strict=True))
        velocities = velocities or [np.zeros((0, 2))]
        velocity = (
            velocities[0]
            if len(velocities) == 1
            else sum(velocities[1:], velocities[0]) / len(velocities)
        )
        if self._corrector and frames and frames[0].acceleration is not None:
            velocity = self._corrector.correct_velocity(velocity, frames[0].acceleration)
        if self.smoother:
            velocity = self.smoother.smooth_velocity(velocity, is_last=is_last)
        if frames and frames[0].is_gap is not None:  # only a whole recording has gaps
            velocity = np.where(frames[0].is_gap[:, None], 0.0, velocity)
        if not self.row_count:
            velocity = np.concatenate([np.zeros((1, 2)), velocity])
        t, position = _integrate_velocity(
            velocity, self._last_position, self.start_time, self.row_count, self.rate
        )
        self.row_count += len(t)
        return Track(t, position, velocity)


@cached_njit()
def _integrate_velocity(
    velocity: Floats, last_position: Floats, start_time: float, first_row: int, rate: float
) -> tuple[Floats, Floats]:
    """Return the times and positions of the rows, and update `last_position`."""
    position = np.empty_like(velocity)
    for row in range(len(velocity)):
        for axis in range(2):
            last_position[axis] += velocity[row, axis] / rate
            position[row, axis] = last_position[axis]
    return start_time + np.arange(first_row, first_row + len(velocity)) / rate, position
