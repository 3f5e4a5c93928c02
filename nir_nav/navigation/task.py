"""The navigation task: recordings in, tracks out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from nir_nav.arrays import Floats
from nir_nav.backends.protocol import RunResult
from nir_nav.navigation.estimation.frames import Frames
from nir_nav.navigation.estimation.metrics import average_scores, score_track
from nir_nav.navigation.estimation.navigator import Navigator
from nir_nav.navigation.io.recording import GEODETIC, GPS, GPS_ACCURACY, TRUTH, Recording
from nir_nav.navigation.io.track import Track
from nir_nav.series import SequenceBatch
from nir_nav.tasks.protocol import Metrics, PreparedInput


@dataclass(frozen=True, eq=False)
class NavigationSample:
    """frames: the front end's output, for each rotation."""

    recording: Recording
    frames: Sequence[Frames]


type NavigationInput = PreparedInput[NavigationSample, Track]


class NavigationTask:
    def __init__(self, navigator: Navigator) -> None:
        self.navigator = navigator

    def prepare_input(self, name: str, recording: Recording) -> NavigationInput:
        frames = self.navigator.compute_frames(recording)
        # Tracks and scores need only positions, and a long log's sensors take most of the memory.
        positions = {
            key: values
            for key, values in recording.channels.items()
            if key in GPS + GEODETIC + GPS_ACCURACY + TRUTH
        }
        sample = NavigationSample(replace(recording, channels=positions, lines=None), frames)
        return PreparedInput(name, self, sample, recording.simulated)

    def encode_samples(self, samples: Sequence[NavigationSample]) -> SequenceBatch:
        return [frames.features for sample in samples for frames in sample.frames]

    def decode_outputs(self, samples: Sequence[NavigationSample], result: RunResult) -> list[Track]:
        outputs = iter(result.outputs)
        return [
            self.compute_track(sample, list(islice(outputs, len(sample.frames))))
            for sample in samples
        ]

    def compute_track(self, sample: NavigationSample, outputs: Sequence[Floats]) -> Track:
        return self.navigator.compute_track(sample.recording, sample.frames, outputs)

    def compute_metrics(
        self, samples: Sequence[NavigationSample], predictions: Sequence[Track]
    ) -> Metrics:
        """Return Scores after the rotation that fits best, so the truth may be in any frame."""
        scores = [
            score_track(track, sample.recording, align=True)
            for sample, track in zip(samples, predictions, strict=True)
            if _has_truth(sample.recording)
        ]
        return average_scores(scores) if scores else {}


def _has_truth(recording: Recording) -> bool:
    return recording.has_channels(TRUTH) and len(recording.select_measured(TRUTH)[0]) > 1
