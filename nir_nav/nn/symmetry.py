"""Weight tying that makes a network equivariant to quarter-turn rotations and reflections.

Neurons form sets of eight, one for each symmetry of a square. A tied network learns from every
recording in all eight orientations at once, and cannot favor a direction. It is still an ordinary
dense network when it is deployed.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nir_nav.arrays import Array

GROUP_ORDER = 8
_QUARTER_ROTATION = np.array([[0, -1], [1, 0]])
_REFLECTION = np.diag([1, -1])
SQUARE_SYMMETRIES = [
    np.linalg.matrix_power(_QUARTER_ROTATION, rotation_count) @ reflection
    for reflection in (np.eye(2, dtype=int), _REFLECTION)
    for rotation_count in range(4)
]


@dataclass(frozen=True)
class GroupAction:
    """The eight symmetries as signed permutations: (8, size) source indices, and their signs."""

    index: Tensor
    sign: Tensor

    @classmethod
    def from_matrices(cls, matrices: list[Array]) -> GroupAction:
        stacked = torch.tensor(np.array(matrices), dtype=torch.float32)
        return cls(stacked.abs().argmax(-1), stacked.sum(-1))

    def __mul__(self, other: GroupAction) -> GroupAction:
        """Return the action on a flattened matrix of shape (self, other)."""
        index = self.index[:, :, None] * other.index.shape[1] + other.index[:, None]
        sign = self.sign[:, :, None] * other.sign[:, None]
        return GroupAction(index.flatten(1), sign.flatten(1))

    def __add__(self, other: GroupAction) -> GroupAction:
        """Return the action on the concatenation of the two vectors."""
        index = torch.cat([self.index, other.index + self.index.shape[1]], dim=1)
        return GroupAction(index, torch.cat([self.sign, other.sign], dim=1))

    def average_orbits(self, values: Tensor) -> Tensor:
        """Return the mean of `values` over the eight symmetries, which is invariant under each."""
        index, sign, orbit, relative_sign = (tensor.to(values.device) for tensor in self._orbits)
        means = (values.flatten().take(index) * sign).mean(0)
        return (means.take(orbit) * relative_sign).view_as(values)

    @cached_property
    def _orbits(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The action on each orbit's representative; each element's orbit and relative sign."""
        min_index, symmetry_index = self.index.min(0)
        representatives, orbit = min_index.unique(return_inverse=True)
        relative_sign = self.sign.gather(0, symmetry_index[None])[0]
        return self.index[:, representatives], self.sign[:, representatives], orbit, relative_sign


# A parameter, or None if the layer lacks it, and the action on it.
type WeightTie = tuple[Tensor | None, GroupAction]

PLANE_ACTION = GroupAction.from_matrices(SQUARE_SYMMETRIES)


def create_identity_action(size: int) -> GroupAction:
    return GroupAction(torch.arange(size).expand(GROUP_ORDER, -1), torch.ones(GROUP_ORDER, size))


def create_neuron_action(size: int) -> GroupAction:
    """Return the action that permutes each set of eight neurons; the remainder is invariant."""
    permutations = [
        np.array(
            [
                [np.array_equal(symmetry @ source, target) for source in SQUARE_SYMMETRIES]
                for target in SQUARE_SYMMETRIES
            ]
        )
        for symmetry in SQUARE_SYMMETRIES
    ]
    set_count, remainder = divmod(size, GROUP_ORDER)
    set_action = GroupAction.from_matrices(permutations)
    return create_identity_action(set_count) * set_action + create_identity_action(remainder)


def list_linear_ties(
    layer: torch.nn.Linear, output_action: GroupAction, input_action: GroupAction
) -> Iterable[WeightTie]:
    return (layer.weight, output_action * input_action), (layer.bias, output_action)


class WeightTying:
    def __init__(self, ties: Iterable[WeightTie]) -> None:
        self.ties = [(parameter, action) for parameter, action in ties if parameter is not None]

    @torch.no_grad()
    def initialize_weights(self) -> None:
        """Tie newly initialized random weights, preserving their norm."""
        for parameter, action in self.ties:
            tied = action.average_orbits(parameter)
            is_zero = tied.norm() <= 1e-5 * parameter.norm()  # as the bias of a vector output is
            parameter.copy_(tied * (0 if is_zero else parameter.norm() / tied.norm()))

    @torch.no_grad()
    def tie_weights(self) -> None:
        for parameter, action in self.ties:
            parameter.copy_(action.average_orbits(parameter))

    def tie_gradients(self) -> None:
        for parameter, action in self.ties:
            if parameter.grad is not None:
                parameter.grad = action.average_orbits(parameter.grad)
