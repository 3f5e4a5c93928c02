"""SOAP (Vyas et al., arXiv:2409.11321): Adam in the eigenbasis of each matrix's gradient.

Spikes are nonnegative and strongly correlated, so a few directions dominate a layer's gradient,
and plain Adam needs several times as many updates.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

FIRST_MOMENT_DECAY = 0.9
SECOND_MOMENT_DECAY = 0.99
EIGENBASIS_INTERVAL = 20  # updates


class Soap:
    """`state` is a flat mapping of tensors, whose keys a checkpoint stores.

    undecayed: the parameters that are exempt from `weight_decay`.
    """

    def __init__(
        self,
        parameters: Iterable[tuple[str, Tensor]],
        weight_decay: float = 0.0,
        undecayed: Iterable[Tensor] = (),
    ) -> None:
        self._parameters = {name: tensor for name, tensor in parameters if tensor.requires_grad}
        self._weight_decay = weight_decay
        self._undecayed = set(undecayed)
        self.state = {"updates": torch.zeros((), dtype=torch.int64)}
        for name, parameter in self._parameters.items():
            matrix = parameter.detach().reshape(len(parameter), -1)
            self.state |= {f"{name}.{key}": torch.zeros_like(matrix) for key in ("mean", "square")}
            for side, size in zip(("rows", "columns"), matrix.shape, strict=True):
                self.state[f"{name}.{side}"] = matrix.new_zeros(size, size)
                self.state[f"{name}.{side}.basis"] = torch.eye(size).to(matrix)

    @torch.no_grad()
    def update_parameters(self, get_learning_rate: Callable[[str], float]) -> None:
        """Update every parameter from its gradient, at the learning rate for its name."""
        update_count = int(self.state["updates"].add_(1))
        bias_correction = (1 - SECOND_MOMENT_DECAY**update_count) ** 0.5 / (
            1 - FIRST_MOMENT_DECAY**update_count
        )
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                gradient = parameter.grad.reshape(len(parameter), -1)
                direction = self._compute_direction(name, gradient, update_count)
                learning_rate = get_learning_rate(name)
                if parameter not in self._undecayed:
                    parameter.mul_(1 - learning_rate * self._weight_decay)
                parameter.sub_(direction.view_as(parameter), alpha=learning_rate * bias_correction)

    def _compute_direction(self, name: str, gradient: Tensor, update_count: int) -> Tensor:
        mean = self.state[f"{name}.mean"]
        square = self.state[f"{name}.square"]
        left = self.state[f"{name}.rows.basis"]
        right = self.state[f"{name}.columns.basis"]
        for side, basis, view in (("rows", left, gradient), ("columns", right, gradient.T)):
            covariance = self.state[f"{name}.{side}"].addmm_(
                view, view.T, beta=SECOND_MOMENT_DECAY, alpha=1 - SECOND_MOMENT_DECAY
            )
            if update_count % EIGENBASIS_INTERVAL == 1:
                new_basis = torch.linalg.eigh(covariance.double()).eigenvectors.to(basis)
                overlap = (new_basis.T @ basis).square()  # maps the second moments to the new basis
                square.copy_(overlap @ square if side == "rows" else square @ overlap.T)
                basis.copy_(new_basis)
        mean.lerp_(gradient, 1 - FIRST_MOMENT_DECAY)
        square.lerp_((left.T @ gradient @ right).square(), 1 - SECOND_MOMENT_DECAY)
        return left @ (left.T @ mean @ right / (square.sqrt() + 1e-8)) @ right.T
