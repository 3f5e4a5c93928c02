"""Whether the integer input resolves the typical sample, and not only the largest."""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np

from nir_nav.arrays import Array, Floats
from nir_nav.ir.program import INPUT
from nir_nav.ir.quantized import QuantizedProgram
from nir_nav.series import SequenceBatch, Series, count_steps, iterate_chunks, map_lazily

WINDOW_STEP_COUNT = 128
WINDOW_COUNT = 8  # for estimates whose cost does not grow with the run
OCTAVE_COUNT = 48  # below a channel's peak; all smaller magnitudes count as the last
OUTLIER_GAP_OCTAVES = 5  # that hold no sample, between the outliers and the rest
OUTLIER_FRACTION = 0.1  # of a channel's samples that are not zero


def sample_steps(series: Series) -> Floats:
    """All steps of a short series; evenly spaced windows of a long one."""
    starts = range(0, len(series), max(WINDOW_STEP_COUNT, len(series) // WINDOW_COUNT))
    return np.vstack([series[start : start + WINDOW_STEP_COUNT] for start in starts])


def pool_short_series(batch: SequenceBatch) -> SequenceBatch:
    """Return evenly spaced sequences as one, if each is too short for statistics of its own."""
    if max(map(len, batch)) >= WINDOW_STEP_COUNT:
        return batch
    stride = math.ceil(count_steps(batch) / (WINDOW_STEP_COUNT * WINDOW_COUNT))
    return [np.vstack([series[:] for series in batch[::stride]])]


def compute_coarse_fractions(values: Floats, errors: Floats, limit: float) -> Floats:
    """(columns,): the fraction of nonzero values whose relative error exceeds `limit`."""
    coarse_counts = np.count_nonzero(np.abs(errors) > limit * np.abs(values), axis=0)
    return np.asarray(coarse_counts / np.maximum(np.count_nonzero(values, axis=0), 1))


def find_coarse_input(
    program: QuantizedProgram, batch: SequenceBatch, limit: float
) -> tuple[int, float] | None:
    """Return a channel, and its median magnitude, if most of its samples round by more than
    `limit` of themselves.
    """
    scale = program.input_scales[INPUT]
    for series in batch:
        samples = sample_steps(series)
        errors = np.rint(samples * scale) / scale - samples
        fractions = compute_coarse_fractions(samples, errors, limit)
        if fractions.max() > 0.5:
            magnitudes = np.abs(samples[:, fractions.argmax()])
            return int(fractions.argmax()), float(np.median(magnitudes[magnitudes > 0]))
    return None


@dataclass(frozen=True, eq=False)
class ClippedSeries:
    series: Series
    limits: Floats

    def __len__(self) -> int:
        return len(self.series)

    def __getitem__(self, steps: slice) -> Array:
        return np.clip(self.series[steps], -self.limits, self.limits)


def clip_outliers(batch: SequenceBatch) -> SequenceBatch | None:
    """Return the inputs with their outliers clipped, or None if they have none.

    An outlier's response would dominate every rms, and hide what the other samples have lost.
    """
    peaks = reduce(
        np.maximum, (np.abs(x).max(axis=0) for series in batch for x in iterate_chunks(series))
    )
    peak_exponents = np.frexp(peaks)[1]
    channel_count = len(peaks)
    histogram = np.zeros((OCTAVE_COUNT, channel_count), np.int64)  # row 0 holds the peak
    for chunk in (chunk for series in batch for chunk in iterate_chunks(series)):
        steps, channels = np.nonzero(chunk)
        octaves = peak_exponents[channels] - np.frexp(chunk[steps, channels])[1]
        cells = np.minimum(octaves, OCTAVE_COUNT - 1) * channel_count + channels
        histogram += np.bincount(cells, minlength=histogram.size).reshape(histogram.shape)
    counts_above = histogram.cumsum(axis=0) - histogram
    gap = OUTLIER_GAP_OCTAVES
    follows_gap = (
        (histogram[gap:] > 0)
        & (counts_above[gap:] == counts_above[:-gap])
        & (counts_above[gap:] <= OUTLIER_FRACTION * histogram.sum(axis=0))
    )
    if not follows_gap.any():
        return None
    # Below the last gap, where several tiers of outliers lie above one another.
    octaves = np.max(follows_gap * np.arange(gap, OCTAVE_COUNT)[:, None], axis=0)
    limits = np.exp2(peak_exponents - octaves.astype(float))
    return map_lazily(lambda series: ClippedSeries(series, limits), batch)
