"""Packing a Program of primitive neurons into the flat tables that the kernel reads."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
from scipy import sparse

from nir_nav.arrays import Array
from nir_nav.backends.native import tables
from nir_nav.backends.raster import count_row_bytes
from nir_nav.ir import limits
from nir_nav.ir.convolution import Convolution
from nir_nav.ir.firing import FiringRule
from nir_nav.ir.gates import Gate
from nir_nav.ir.neurons import ProgrammableLIF, ZeroResetLIF
from nir_nav.ir.program import INPUT, Population, Program, Projection
from nir_nav.ir.quantized import QuantizedProjection, is_quantized
from nir_nav.ir.weights import add_weights, get_values, replace_values
from nir_nav.kernels.arithmetic import create_register_format, widen_decay_factors
from nir_nav.kernels.intrinsics import TILE_WIDTH, copy_aligned

INT8_LIMIT = 1 << 7
INT16_LIMIT = 1 << 15
MIN_ROW_COUNT = 4  # that a 16-bit accumulator must hold, or else the weights are stored in 32 bits
# Above this density, adding whole rows is faster. It is higher for a matrix that exceeds the cache.
MIN_DENSE_DENSITY = 0.03
MIN_UNCACHED_DENSE_DENSITY = 0.1
MAX_CACHED_WEIGHTS = 1 << 20
MIN_KERNEL_DENSITY = 1 / 32


class _ArrayBuilder:
    """A flat array that is built by appending."""

    def __init__(self) -> None:
        self._parts: list[Array] = [np.zeros(0, np.int8)]
        self.size = 0

    def append_values(self, values: Array) -> int:
        """Append `values` and return their offset."""
        self._parts.append(np.ravel(values))
        self.size += values.size
        return self.size - values.size

    def build_array(self, dtype: type) -> Array:
        return copy_aligned(np.concatenate(self._parts, dtype=dtype, casting="unsafe"))

    def find_peak(self) -> float:
        return max(map(_find_peak, self._parts))


def _find_peak(values: Array) -> float:
    """Return the largest magnitude in two's complement, in which -128 counts as 127."""
    return float(max(values.max(initial=1), -1 - values.min(initial=0)))


class _WeightPacker:
    def __init__(self, *, has_integers: bool) -> None:
        self._has_integers = has_integers
        self._dense = _ArrayBuilder()
        self._paired = _ArrayBuilder()
        self._pointers = _ArrayBuilder()
        self._targets = _ArrayBuilder()
        self._sparse = _ArrayBuilder()
        self._kernels = _ArrayBuilder()
        self._convolutions: list[tuple[int, ...]] = []

    def add_convolution(self, row: tables.Row, convolution: Convolution) -> None:
        filter_count, channel_count, height, width = convolution.kernel.shape
        stride_x = convolution.stride[1]
        kernel = np.pad(convolution.kernel, [(0, 0)] * 3 + [(0, -width % stride_x)])
        runs = kernel.reshape(filter_count, channel_count, height, -1, stride_x)[:, :, :, ::-1]
        row["convolution_index"] = len(self._convolutions)
        self._convolutions.append(
            (
                self._kernels.append_values(runs.transpose(1, 2, 4, 3, 0)),
                height,
                runs.shape[3],
                filter_count,
                *convolution.input_shape[1:],
                *convolution.output_shape[1:],
                *convolution.stride,
                *convolution.padding,
            )
        )

    def add_matrix(self, row: tables.Row, matrix: sparse.csr_matrix, *, is_graded: bool) -> None:
        """Store `matrix` (sources, targets), and describe its layout in the projection's `row`."""
        start, stop = (
            (int(matrix.indices.min()), int(matrix.indices.max()) + 1) if matrix.nnz else (0, 0)
        )
        if row["rounds_products"]:  # its offset may reach the targets without a weight too
            start, stop = 0, matrix.shape[1]
        row["convolution_index"] = -1
        row["target_start"] = start
        row["target_stop"] = stop
        entry_count = matrix.shape[0] * (stop - start)
        is_cached = entry_count <= MAX_CACHED_WEIGHTS
        if row["rounds_products"] or matrix.nnz <= entry_count * (
            MIN_DENSE_DENSITY if is_cached else MIN_UNCACHED_DENSE_DENSITY
        ):
            offset = self._targets.append_values(matrix.indices)
            row["pointer_offset"] = self._pointers.append_values(
                matrix.indptr.astype(np.int64) + offset
            )
            self._sparse.append_values(matrix.data)
            return
        padding = (0, matrix.shape[0] % 2), (0, (start - stop) % TILE_WIDTH)
        weights = np.pad(matrix[:, start:stop].toarray(), padding)
        if self._has_integers:
            used_bits = int(np.bitwise_or.reduce(np.abs(weights), axis=None))
            row["weight_shift"] = (used_bits & -used_bits).bit_length() - 1
            weights = weights >> row["weight_shift"]
        peak = _find_peak(weights)
        row["is_dense"] = True
        row["dense_offset"] = self._dense.append_values(weights)
        row["max_row_count"] = max(INT16_LIMIT // (peak + 1), MIN_ROW_COUNT)
        if self._has_integers and is_graded and peak < INT8_LIMIT:
            row["is_paired"] = True
            pairs = weights.reshape(-1, 2, weights.shape[1]).swapaxes(1, 2)
            row["paired_offset"] = self._paired.append_values(pairs)

    def build_arrays(self) -> dict[str, Array]:
        """Return fields of Tables, each in the narrowest type that holds it, which is fastest."""
        dense_dtype: type = np.float64
        sparse_dtype: type = np.float64
        if self._has_integers:
            peak = self._dense.find_peak()
            dense_dtype = np.int16 if peak < INT16_LIMIT / MIN_ROW_COUNT else np.int32
            dense_dtype = np.int8 if peak < INT8_LIMIT else dense_dtype
            sparse_dtype = np.int16 if self._sparse.find_peak() < INT16_LIMIT else np.int32
        target_dtype = np.uint16 if self._targets.find_peak() < 1 << 16 else np.uint32
        return {
            "dense_weights": self._dense.build_array(dense_dtype),
            "paired_weights": self._paired.build_array(np.int8),
            "sparse_pointers": self._pointers.build_array(np.uint64),
            "sparse_targets": self._targets.build_array(target_dtype),
            "sparse_weights": self._sparse.build_array(sparse_dtype),
            "convolutions": np.array(self._convolutions, tables.CONVOLUTION_DTYPE),
            "kernels": self._kernels.build_array(np.int32 if self._has_integers else np.float64),
        }


def index_sources(program: Program) -> dict[str, int]:
    """Return the row of INPUT and of each population in `Tables.populations`."""
    return {name: index for index, name in enumerate([INPUT, *program.populations_by_name])}


def pack_program(program: Program) -> tables.Tables:
    indices = index_sources(program)
    populations = _allocate_ring_buffers(program, indices)
    projections = np.zeros(len(program.projections), tables.PROJECTION_DTYPE)
    projection_count = raster_width = 0
    weights = _WeightPacker(has_integers=is_quantized(program))
    parameters = [_ArrayBuilder() for _ in range(3)]
    drive_starts = _ArrayBuilder()
    drive_levels = _ArrayBuilder()
    for population in program.populations:
        row = populations[indices[population.name]]
        neuron = population.neuron
        row["input_count"] = population.input_count
        row["is_lif"] = type(neuron) is ZeroResetLIF
        row["is_programmable"] = isinstance(neuron, ProgrammableLIF)
        if isinstance(neuron, ProgrammableLIF):
            for key, value in zip(FiringRule._fields, neuron.rule.encode_fields(), strict=True):
                row[key] = value
        if population.max_spike_count:
            row["raster_offset"] = raster_width
            raster_width += count_row_bytes(population.size, population.max_spike_count)
        row["gate_kind"] = neuron.kind_index if isinstance(neuron, Gate) else -1
        row["max_spike_count"] = population.max_spike_count
        padding = (0, -population.size % tables.NEURON_ALIGNMENT)
        for builder, values in zip(parameters, _get_parameters(program, population), strict=True):
            row["neuron_offset"] = builder.append_values(np.pad(values, padding))
        by_port = np.arange(population.input_count).reshape(population.size, -1).T.ravel()
        row["drive_start"] = drive_starts.append_values(population.drive.starts)
        row["drive_stop"] = drive_starts.size
        row["level_offset"] = drive_levels.append_values(population.drive.levels[:, by_port])
        row["projection_start"] = projection_count
        for projection in _merge_spike_projections(program, population.name):
            entry = projections[projection_count]
            projection_count += 1
            entry["source"] = indices[projection.source]
            entry["delay"] = projection.delay
            entry["exponent"] = projection.exponent
            entry["rounding_offset"] = projection.rounding_offset
            entry["rounds_products"] = projection.rounds_products
            if _is_worth_convolving(projection) and population.input_count == population.size:
                assert isinstance(projection.weights, Convolution)
                weights.add_convolution(entry, projection.weights)
                continue
            matrix = projection.weights.tocsr()[by_port].T.tocsr()
            weights.add_matrix(entry, matrix, is_graded=program.sends_values(projection.source))
        row["projection_stop"] = projection_count
    dtype = np.int32 if is_quantized(program) else np.float64
    gates = [None] + [p.neuron if isinstance(p.neuron, Gate) else None for p in program.populations]
    return tables.Tables(
        registers=create_register_format(program.formats if is_quantized(program) else None),
        populations=populations,
        projections=projections,
        current_decay_factors=parameters[0].build_array(dtype),
        voltage_decay_factors=parameters[1].build_array(dtype),
        thresholds=parameters[2].build_array(dtype),
        firing_parameters=_pack_firing_parameters(program, populations[1:], parameters[2].size),
        drive_starts=drive_starts.build_array(np.uint64),
        drive_levels=drive_levels.build_array(dtype),
        outputs=np.array([indices[name] for name in program.outputs], np.uint64),
        gate_curves=_pack_gate_curves(gates),
        gate_sharpness=np.array([gate.sharpness if gate else 1.0 for gate in gates]),
        **weights.build_arrays(),
    )


def _pack_firing_parameters(program: Program, rows: Array, register_count: int) -> Array:
    parameters = np.zeros((4, register_count if rows["is_programmable"].any() else 0))
    for population, offset in zip(program.populations, rows["neuron_offset"].tolist(), strict=True):
        if isinstance(lif := population.neuron, ProgrammableLIF):
            parameters[:, offset : offset + population.size] = lif.stack_parameters(
                program.input_gain
            )
    return parameters


def _is_worth_convolving(projection: Projection) -> bool:
    """A kernel that is nearly all zeros, as a widely dilated one is, is faster unrolled."""
    weights = projection.weights
    if not isinstance(weights, Convolution) or projection.rounds_products:
        return False
    density = np.count_nonzero(weights.kernel) / weights.kernel.size
    return bool(density >= MIN_KERNEL_DENSITY or weights.nnz > limits.MAX_WEIGHTS)


def _get_parameters(program: Program, population: Population) -> list[Array]:
    """Return the current decay factors, voltage decay factors and thresholds, for the kernel."""
    lif = population.neuron
    if not isinstance(lif, ZeroResetLIF):
        return [np.zeros(population.size)] * 3
    factors = [lif.current_decay_factor, lif.voltage_decay_factor]
    if is_quantized(program):
        factors = [widen_decay_factors(values, program.formats) for values in factors]
    return [*factors, lif.strict_threshold * program.input_gain]


def _merge_spike_projections(program: Program, target: str) -> list[Projection]:
    """Integer sums of spikes are exact, so parallel projections become one with no exponent."""
    merged: dict[Hashable, Projection] = {}
    for projection in program.projections_by_target[target]:
        if isinstance(projection, QuantizedProjection) and not program.sends_values(
            projection.source
        ):
            values = (get_values(projection.weights) * 2.0**projection.exponent).astype(np.int64)
            weights = replace_values(projection.weights, values)
            key = (projection.source, projection.delay)
            if key in merged:
                weights = add_weights(weights, merged[key].weights)
            merged[key] = replace(projection, weights=weights, exponent=0)
        else:
            merged[projection] = projection
    return list(merged.values())


def _pack_gate_curves(gates: list[Gate | None]) -> Array:
    if not any(gates):
        return np.zeros((0, 0), np.int32)
    curves = [(gate or Gate("relu")).compute_tables() for gate in gates]
    return np.concatenate(curves).astype(np.int32)


def _allocate_ring_buffers(program: Program, indices: dict[str, int]) -> Array:
    """Return the population table, with ring buffers that hold each source's longest delay."""
    rows = np.zeros(len(indices), tables.POPULATION_DTYPE)
    max_delays = dict.fromkeys(indices, 0)
    for projection in program.projections:
        max_delays[projection.source] = max(max_delays[projection.source], projection.delay)
    value_offset = event_offset = 0
    for name, index in indices.items():
        size = program.get_size(name)
        slot_count = 1 << max_delays[name].bit_length()
        value_stride = size + size % 2
        max_event_count = value_stride // 2
        if not program.sends_values(name):
            max_event_count = size * program.populations_by_name[name].max_spike_count
        event_stride = int(tables.LIST_START) + max_event_count + tables.LIST_PADDING
        row = rows[index]
        row["size"] = size
        row["sends_values"] = program.sends_values(name)
        row["slot_mask"] = slot_count - 1
        row["value_offset"] = value_offset
        row["value_stride"] = value_stride
        row["event_offset"] = event_offset
        row["event_stride"] = event_stride
        value_offset += slot_count * value_stride
        event_offset += slot_count * event_stride
    return rows
