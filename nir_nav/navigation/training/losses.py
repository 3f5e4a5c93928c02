"""Training losses. Each takes the error (steps, batch, 2) in the world frame."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Above this error the loss grows linearly, so that running does not dominate walking.
PSEUDO_HUBER_DELTA = 0.2
SEQUENCES_PER_STEP = 16  # approximate overlap of the composite loss's sequences


def compute_world_errors(outputs: Tensor, heading: Tensor, targets: Tensor) -> list[Tensor]:
    """Return the error of each (x, y) pair of `outputs`; zero where `targets` is NaN.

    outputs: in the network's frame. targets: in the world frame.
    """
    cos = heading.cos()
    sin = heading.sin()
    errors = []
    for output, target in zip(outputs.split(2, dim=-1), targets.split(2, dim=-1), strict=True):
        x, y = output.unbind(-1)
        error = torch.stack([cos * x - sin * y, sin * x + cos * y], dim=-1) - target.nan_to_num()
        errors.append(error * target.isfinite())
    return errors


def compute_window_loss(
    error: Tensor, windows: Sequence[tuple[float, float]], rate: float
) -> Tensor:
    """Penalize the mean error over every window of each length. windows: (seconds, weight)."""
    cumulative_error = error.cumsum(0)
    loss = error.new_zeros(())
    for seconds, weight in windows:
        lag = min(max(1, round(seconds * rate)), len(error) - 1)
        mean_errors = (cumulative_error[lag:] - cumulative_error[:-lag]) / lag
        loss = loss + weight * _compute_pseudo_huber_loss(mean_errors.square().sum(-1))
    return loss


def compute_composite_loss(
    error: Tensor, velocity_weight: float, rate: float, sequence_seconds: float | None = None
) -> Tensor:
    """Apply Spike-IMU's equation 10 to each sequence, with its cumulative term in metres.

    sequence_seconds: the length of the overlapping sequences; None makes `error` one sequence.
    """
    length = len(error)
    if sequence_seconds:
        length = min(max(1, round(sequence_seconds * rate)), length)
    sequences = error.unfold(0, length, max(1, length // SEQUENCES_PER_STEP))
    position_errors = sequences.cumsum(-1) / rate
    squared_errors = velocity_weight * sequences.square() + position_errors.square()
    return _compute_pseudo_huber_loss(squared_errors.sum(-2).mean(-1))


def _compute_pseudo_huber_loss(squared_errors: Tensor) -> Tensor:
    return ((squared_errors + PSEUDO_HUBER_DELTA**2).sqrt() - PSEUDO_HUBER_DELTA).mean()
