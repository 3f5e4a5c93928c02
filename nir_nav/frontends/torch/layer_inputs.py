"""Resolving each traced layer's input to matrices over the outputs of other layers."""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nir_nav.arrays import Floats
from nir_nav.errors import ModelError
from nir_nav.frontends.torch.symbolic import Opaque, Value
from nir_nav.frontends.torch.tracing import INPUT_LAYER_INDEX, TracedLayer

type SourceMatrices = dict[tuple[int, int], sparse.csr_matrix]  # by (layer index, delay)


class AffineInput(NamedTuple):
    """A layer's input: `offset` plus the product of each matrix with its delayed source."""

    matrices: SourceMatrices
    offset: Floats


class _CallLocation(NamedTuple):
    first_id: int
    layer_index: int
    step: int


class InputResolver:
    def __init__(self, layers: list[TracedLayer]) -> None:
        self.layers = layers
        self.last_step = len(layers[INPUT_LAYER_INDEX].calls) - 1
        # A layer that is skipped until its first feedback exists counts as having run in the step
        # that produced that feedback.
        self.call_locations = sorted(
            _CallLocation(call.first_id, index, step)
            for index, layer in enumerate(layers)
            for step, call in enumerate(layer.calls)
        )
        self.first_ids = np.array([location.first_id for location in self.call_locations])

    def resolve_required_inputs(self, output: Value) -> tuple[AffineInput, dict[int, AffineInput]]:
        """Return the input of the output, of each population, and of each layer upstream of one."""
        output_map = self._resolve_input("output", output, self.last_step)
        pending = [index for index, layer in enumerate(self.layers) if layer.first_step]
        pending += [index for index, _ in output_map.matrices]
        layer_inputs: dict[int, AffineInput] = {}
        while pending:
            index = pending.pop()
            layer = self.layers[index]
            if (layer.build_node or layer.first_step) and index not in layer_inputs:
                layer_inputs[index] = self._resolve_input(
                    layer.name, layer.calls[-1].input, len(layer.calls) - 1
                )
                pending += [source for source, _ in layer_inputs[index].matrices]
        order = sorted(layer_inputs, key=lambda index: self.layers[index].calls[-1].first_id)
        return output_map, {index: layer_inputs[index] for index in order}

    def _resolve_input(self, name: str, value: Value, current_step: int) -> AffineInput:
        if isinstance(value, Opaque):
            raise ModelError(
                f"{name!r} depends on {value.cause}, which NIR cannot express; between neurons "
                f"use only linear layers, convolutions, average pooling, BatchNorm, sums and "
                f"reshaping, and max pooling or relu of spikes"
            )
        offset = value.constant.numpy().ravel()
        if not value.terms:
            raise ModelError(f"{name!r} does not depend on the module's input; remove it")
        ids, factors = (
            np.concatenate([part.numpy().ravel() for part in parts])
            for parts in zip(*value.terms, strict=True)
        )
        has_source = ids > 0
        rows = np.tile(np.arange(len(offset)), len(value.terms))[has_source]
        ids = ids[has_source].astype(np.int64)
        factors = factors[has_source]
        call_indices = np.searchsorted(self.first_ids, ids, side="right") - 1
        matrices = {}
        for call_index in np.unique(call_indices):
            first_id, layer_index, step = self.call_locations[call_index]
            is_static = self.layers[layer_index].is_static
            if step > current_step:
                raise ModelError(
                    f"{name!r} is not run in every step, as the nodes of a NIR graph are; call it "
                    f"once per step"
                )
            if step == 0 and not is_static:
                raise ModelError(
                    f"{name!r} reads values from {self.last_step} or more steps ago; keep running "
                    f"sums in a Norse LI cell, not in a tensor, and delays below {self.last_step} "
                    f"steps"
                )
            shape = (len(offset), math.prod(self.layers[layer_index].calls[-1].output_shape))
            mask = call_indices == call_index
            matrices[layer_index, 0 if is_static else current_step - step] = sparse.csr_matrix(
                (factors[mask], (rows[mask], ids[mask] - first_id)), shape
            )
        return AffineInput(matrices, offset)


def extract_diagonal(matrix: sparse.csr_matrix) -> Floats | None:
    """Return None unless `matrix` is square and diagonal."""
    entries = matrix.tocoo()
    is_diagonal = matrix.shape[0] == matrix.shape[1] and (entries.row == entries.col).all()
    return np.asarray(matrix.diagonal()) if is_diagonal else None
