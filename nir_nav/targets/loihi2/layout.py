"""From a Program of primitive neurons to a Netlist. Projections between two blocks share a
connection, and the host's clock channels carry every drive.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nir_nav.arrays import Array
from nir_nav.ir.gates import Gate
from nir_nav.ir.program import INPUT, Population, Program, Projection
from nir_nav.ir.quantized import is_quantized
from nir_nav.targets.loihi2.convolutions import ConvPlan
from nir_nav.targets.loihi2.formats import LOIHI2_FORMATS
from nir_nav.targets.loihi2.host import find_host_reasons
from nir_nav.targets.loihi2.netlist import (
    HOST,
    Block,
    Connection,
    ConvConnection,
    InputImage,
    Netlist,
    Site,
)
from nir_nav.targets.loihi2.placement import assign_blocks
from nir_nav.targets.loihi2.schedule import Schedule
from nir_nav.targets.loihi2.weight_slicing import slice_parallel_weights

NO_STOP_STEP = 1 << 62
CLOCK_RADIX = 128  # the clock sends powers of this, so that 8-bit weights are a bias's digits


def create_netlist(program: Program) -> Netlist:
    schedule = Schedule(program)
    host_names = find_host_reasons(program, schedule).keys()
    plan = ConvPlan(program, schedule, host_names)
    blocks, sites = assign_blocks(program, schedule, host_names, plan.neuron_orders)
    convolutions, input_images = _create_convolutions(plan, schedule, blocks, sites)
    conv_projections = {projection for group in plan.kernels for projection in group}
    matrix_projections = [p for p in program.projections if p not in conv_projections]
    # The host delays its own input, so each connection from it takes one step.
    lags = {schedule.get_lava_delay(p) - 1 for p in matrix_projections if p.source == INPUT}
    input_lags = sorted(lags) if lags or input_images else [0]
    builder = _ConnectionBuilder(program, schedule, sites, input_lags)
    for projection in matrix_projections:
        builder.add_projection(projection)
    for population in program.populations:
        builder.add_drive(population)
    connections = builder.create_connections(blocks)
    if is_quantized(program):
        connections = list(slice_parallel_weights(connections, blocks))
    return Netlist(
        is_quantized=is_quantized(program),
        input_size=program.input_size,
        input_lags=input_lags,
        clock=np.array(list(builder.clock_indices), np.int64).reshape(-1, 3),
        blocks=blocks,
        connections=connections,
        sites=sites,
        latencies={name: schedule.latencies[name] for name in program.populations_by_name},
        convolutions=convolutions,
        input_images=input_images,
    )


def _create_convolutions(
    plan: ConvPlan, schedule: Schedule, blocks: Sequence[Block], sites: Sequence[Site]
) -> tuple[list[ConvConnection], list[InputImage]]:
    block_indices = {site.population: site.block for site in sites}
    convolutions = []
    images: list[InputImage] = []
    for (projection, *_), kernel in plan.kernels.items():
        if projection.source == INPUT:
            image = InputImage(schedule.get_lava_delay(projection) - 1, kernel.input_shape)
            if image not in images:
                images.append(image)
            source = HOST - 1 - images.index(image)
        else:
            source = block_indices[projection.source]
        target = block_indices[projection.target]
        convolutions.append(ConvConnection(source, target, kernel, blocks[target].on_chip))
    return convolutions, images


class _ClockChannel(NamedTuple):
    """The host sends `value` from step `start` up to step `stop`, and otherwise 0."""

    start: int
    stop: int
    value: int


@dataclass
class _PendingConnection:
    """entries: (rows, columns, values) of the weights that have been added."""

    source: int
    target: int
    exponent: int
    delay: int
    entries: list[tuple[Array, Array, Array]] = field(default_factory=list)


class _ConnectionBuilder:
    def __init__(
        self, program: Program, schedule: Schedule, sites: list[Site], input_lags: list[int]
    ) -> None:
        self._program = program
        self._schedule = schedule
        self._output_sites: dict[str, list[Site]] = {}
        for site in sites:
            self._output_sites.setdefault(site.population, []).append(site)
        self._input_sites = dict(self._output_sites)
        for population in program.populations:
            if isinstance(population.neuron, Gate):  # it has several inputs, and its own block
                [site] = self._output_sites[population.name]
                inputs = np.arange(population.input_count)
                self._input_sites[population.name] = [replace(site, neurons=inputs)]
        self._input_lags = input_lags
        self.clock_indices: dict[_ClockChannel, int] = {}
        self._pending: dict[Hashable, _PendingConnection] = {}
        self._rounded_sum_counts: Counter[Hashable] = Counter()

    def add_projection(self, projection: Projection) -> None:
        delay = self._schedule.get_lava_delay(projection)
        if projection.source == INPUT:
            input_size = self._program.input_size
            offset = self._input_lags.index(delay - 1) * input_size
            sources = [Site(INPUT, np.arange(input_size), HOST, offset)]
            delay = 1
        else:
            sources = self._output_sites[projection.source]
        matrix = projection.weights.tocsr()
        for target in self._input_sites[projection.target]:
            for source in sources:
                weights = sparse.coo_matrix(matrix[target.neurons][:, source.neurons])
                if not weights.nnz:
                    continue
                key = (source.block, target.block, projection.exponent, delay)
                # Sums that are rounded separately must stay in separate connections.
                if projection.exponent < LOIHI2_FORMATS.min_exact_exponent:
                    self._rounded_sum_counts[key, target] += 1
                connection = self._pending.setdefault(
                    (key, self._rounded_sum_counts[key, target]), _PendingConnection(*key)
                )
                connection.entries.append(
                    (weights.row + target.offset, weights.col + source.offset, weights.data)
                )
                if projection.rounding_offset:
                    channel = _ClockChannel(0, NO_STOP_STEP, projection.rounding_offset // 2)
                    self._add_clock(connection, target, np.full(len(target.neurons), 2), channel)

    def add_drive(self, population: Population) -> None:
        """A stock bias would start before the population's input arrives, so the clock is used."""
        starts = population.drive.starts + self._schedule.latencies[population.name] - 1
        stops = [*starts[1:].tolist(), NO_STOP_STEP]
        for site in self._input_sites[population.name]:
            levels = population.drive.levels[:, site.neurons]
            if not levels.any():
                continue
            connection = self._select_drive_connection(site.block, float(np.abs(levels).max()))
            for start, stop, level in zip(starts.tolist(), stops, levels, strict=True):
                if not is_quantized(self._program):
                    self._add_clock(connection, site, level, _ClockChannel(start, stop, 1))
                    continue
                value = 1 << (-connection.exponent - 1)
                while level.any():
                    digit = level
                    if np.abs(level).max() >= CLOCK_RADIX:
                        digit = (level + CLOCK_RADIX // 2) % CLOCK_RADIX - CLOCK_RADIX // 2
                    self._add_clock(connection, site, 2 * digit, _ClockChannel(start, stop, value))
                    level = (level - digit) // CLOCK_RADIX
                    value *= CLOCK_RADIX

    def create_connections(self, blocks: list[Block]) -> list[Connection]:
        connections = []
        for pending in self._pending.values():
            rows, columns, values = map(np.concatenate, zip(*pending.entries, strict=True))
            connection = Connection(
                pending.source, pending.target, rows, columns, values, pending.exponent,
                pending.delay, on_chip=blocks[pending.target].on_chip,  # stored with its target
            )  # fmt: skip
            connections.append(connection)
        return connections

    def _select_drive_connection(self, block: int, peak: float) -> _PendingConnection:
        """Return a connection from the host that carries integers up to `peak` exactly."""
        is_float = not is_quantized(self._program)
        for connection in self._pending.values():
            exponent = connection.exponent
            has_range = exponent < 0 and peak * 2.0**-exponent < LOIHI2_FORMATS.state_limit
            if (connection.source, connection.target) == (HOST, block) and (has_range or is_float):
                return connection
        key = (HOST, block, 0 if is_float else LOIHI2_FORMATS.min_exact_exponent, 1)
        return self._pending.setdefault((key, 0), _PendingConnection(*key))

    def _add_clock(
        self, connection: _PendingConnection, site: Site, weights: Array, channel: _ClockChannel
    ) -> None:
        rows = np.flatnonzero(weights)
        if rows.size:
            index = self.clock_indices.setdefault(channel, len(self.clock_indices))
            column = len(self._input_lags) * self._program.input_size + index
            connection.entries.append(
                (rows + site.offset, np.full(len(rows), column), weights[rows])
            )
