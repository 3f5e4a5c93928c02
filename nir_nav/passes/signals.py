"""Affine expressions over delayed sources, and building a Program from them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nir_nav.arrays import Floats
from nir_nav.ir import limits
from nir_nav.ir.neurons import NeuronModel
from nir_nav.ir.program import INPUT, Drive, Population, Program, Projection, count_inputs
from nir_nav.ir.topology import sort_topologically
from nir_nav.ir.weights import (
    Weights,
    add_weights,
    count_stored_values,
    drop_zeros,
    multiply_convolution,
)


@dataclass(frozen=True, eq=False)
class Signal:
    """A vector over time: the sum of each `terms[source, delay] @ source[t - delay]`, and of each
    `constants[start]` from step `start` on.
    """

    terms: dict[tuple[str, int], Weights] = field(default_factory=dict)
    constants: dict[int, Floats] = field(default_factory=dict)

    @classmethod
    def from_source(cls, source: str, size: int) -> Signal:
        return cls({(source, 0): sparse.identity(size, format="csr")})

    @classmethod
    def from_inputs(cls, program: Program, population: Population) -> Signal:
        """Return the input sum of `population`."""
        signal = cls(
            constants=dict(
                zip(population.drive.starts.tolist(), population.drive.increments, strict=True)
            )
        )
        for projection in program.projections_by_target[population.name]:
            signal += cls({(projection.source, projection.delay): projection.weights})
        return signal

    def __add__(self, other: Signal) -> Signal:
        return Signal(
            _add_by_key(self.terms, other.terms, add_weights),
            _add_by_key(self.constants, other.constants, np.add),
        )

    def apply_delay(self, delay: int) -> Signal:
        return Signal(
            {(source, lag + delay): matrix for (source, lag), matrix in self.terms.items()},
            {start + delay: vector for start, vector in self.constants.items()},
        )

    def apply_matrix(self, matrix: Weights, subject: str = "the graph") -> Signal:
        """subject: named in the error if the products have too many weights."""
        terms: dict[tuple[str, int], Weights] = {}
        weight_count = 0
        for key, term in self.terms.items():
            if convolution := multiply_convolution(matrix, term):
                terms[key] = convolution
                weight_count += convolution.kernel.size
                limits.check_limit(subject, weight_count, limits.MAX_WEIGHTS, "weights")
                continue
            for operand in (matrix, term):
                limits.check_limit(subject, operand.nnz, limits.MAX_WEIGHTS, "weights")
            left, right = matrix.tocsr(), term.tocsr()
            weight_count += _bound_product_size(left, right)
            limits.check_limit(subject, weight_count, limits.MAX_WEIGHTS, "weights")
            terms[key] = left @ right
        return Signal(terms, {start: matrix @ vector for start, vector in self.constants.items()})

    def apply_gain(self, gain: Floats) -> Signal:
        return self.apply_matrix(sparse.diags(gain, format="csr"))


class PopulationDefinition(NamedTuple):
    name: str
    size: int
    neuron: NeuronModel
    input: Signal

    @classmethod
    def from_population(cls, program: Program, population: Population) -> PopulationDefinition:
        signal = Signal.from_inputs(program, population)
        return cls(population.name, population.size, population.neuron, signal)


def build_program(
    dt: float,
    input_size: int,
    definitions: Iterable[PopulationDefinition],
    outputs: tuple[str, ...],
) -> Program:
    """Order the populations, and make a projection of each nonzero term of their inputs."""
    definitions_by_name = {definition.name: definition for definition in definitions}
    projections = {
        name: [
            Projection(source, name, weights, delay)
            for source, delay in sorted(definition.input.terms)
            if (weights := drop_zeros(definition.input.terms[source, delay])).nnz
        ]
        for name, definition in definitions_by_name.items()
    }
    all_projections = [projection for group in projections.values() for projection in group]
    weight_count = sum(count_stored_values(projection.weights) for projection in all_projections)
    limits.check_limit("the graph", weight_count, limits.MAX_WEIGHTS, "weights")
    undelayed_edges = [
        (projection.source, projection.target)
        for projection in all_projections
        if not projection.delay and projection.source != INPUT
    ]
    names = sort_topologically(definitions_by_name, undelayed_edges)
    return Program(
        dt,
        input_size,
        tuple(_create_population(definitions_by_name[name]) for name in names),
        tuple(projection for name in names for projection in projections[name]),
        outputs,
    )


def _create_population(definition: PopulationDefinition) -> Population:
    name, size, neuron, signal = definition
    increments: dict[int, Floats] = {0: np.zeros(count_inputs(size, neuron))}
    increments |= {start: vector for start, vector in signal.constants.items() if vector.any()}
    starts = sorted(increments)
    drive = Drive(np.array(starts), np.array([increments[start] for start in starts]))
    return Population(name, size, neuron, drive)


def _bound_product_size(left: sparse.csr_matrix, right: sparse.csr_matrix) -> int:
    """Return an upper bound on the stored entries of `left @ right`."""
    product_count = int(np.diff(right.indptr)[left.indices].sum(dtype=np.int64))
    return min(product_count, int(left.shape[0]) * int(right.shape[1]))


def _add_by_key[Key, Value](
    first: dict[Key, Value], second: dict[Key, Value], add: Callable[[Value, Value], Value]
) -> dict[Key, Value]:
    return first | {
        key: add(first[key], value) if key in first else value for key, value in second.items()
    }
