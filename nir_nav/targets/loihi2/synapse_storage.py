"""The memory and the input axons that a core needs for some of a population's neurons."""

from collections.abc import Hashable, Iterator, Mapping

import numpy as np
from scipy import sparse

from nir_nav.arrays import Array
from nir_nav.ir.convolution import Convolution
from nir_nav.ir.program import INPUT, Population
from nir_nav.ir.quantized import QuantizedProgram
from nir_nav.ir.weights import Weights, drop_zeros
from nir_nav.targets.hardware import Hardware, Memory
from nir_nav.targets.loihi2.schedule import Schedule

MAX_KERNEL_MEMORY_FRACTION = 0.5  # of a core; the filters of a larger kernel are split over cores
MAX_CHUNK_TAPS = 1 << 22  # bounds the memory for finding the inputs of a convolution


class SynapseStorage:
    """A synapse is stored on the core of its target. A convolution is never unrolled: a core
    stores the filter of each channel in which it has a neuron, once.

    neuron_bytes: (size,) of each neuron's state and its rows of the matrices.
    """

    def __init__(
        self,
        program: QuantizedProgram,
        schedule: Schedule,
        population: Population,
        hardware: Hardware,
    ) -> None:
        self.population = population.name
        self._weights_by_source = _collect_weights(program, schedule, population)
        self._max_kernel_bytes = int(MAX_KERNEL_MEMORY_FRACTION * hardware.limits.bytes_per_core)
        memory = hardware.memory
        self.neuron_bytes = np.full(population.size, memory.bytes_per_neuron)
        self._filter_bytes: list[Array] = []  # for each convolution, (filters,)
        for parallel_weights in self._weights_by_source.values():
            for weights in parallel_weights:
                if isinstance(weights, Convolution):
                    counts = np.count_nonzero(weights.kernel, axis=(1, 2, 3))
                    self._filter_bytes.append(
                        _count_row_bytes(counts, weights.kernel[0].size, memory)
                    )
                else:
                    column_count = int(np.count_nonzero(np.bincount(weights.indices)))
                    counts = np.diff(weights.indptr)
                    self.neuron_bytes += _count_row_bytes(counts, column_count, memory)

    def sort_neurons(self, neurons: Array) -> Array:
        """Return ascending `neurons` in the order in which to fill cores.

        A convolution's targets are ordered by pixel and then by channel, so that a core reads
        only a band of the image.
        """
        if not self._filter_bytes:
            return neurons
        channel_count = len(self._filter_bytes[0])
        channels, pixels = np.divmod(neurons, len(self.neuron_bytes) // channel_count)
        channel_bytes = sum(int(filter_bytes.max()) for filter_bytes in self._filter_bytes)
        channels_per_core = max(1, self._max_kernel_bytes // max(1, channel_bytes))
        return np.asarray(neurons[np.lexsort((pixels, channels // channels_per_core))])

    def count_bytes(self, neurons: Array) -> int:
        byte_count = int(self.neuron_bytes[neurons].sum())
        for filter_bytes in self._filter_bytes:
            pixel_count = len(self.neuron_bytes) // len(filter_bytes)
            byte_count += int(filter_bytes[np.unique(neurons // pixel_count)].sum())
        return byte_count

    def find_sources(
        self, neurons: Array, known_sources: Mapping[Hashable, Array]
    ) -> dict[Hashable, Array]:
        """Return, for each source of the population, the indices that have a synapse on one of
        `neurons` or are in `known_sources`.
        """
        sources = {}
        for source, parallel_weights in self._weights_by_source.items():
            is_read = np.zeros(parallel_weights[0].shape[1], bool)
            if source in known_sources:
                is_read[known_sources[source]] = True
            for weights in parallel_weights:
                for columns in _iterate_columns(weights, neurons):
                    is_read[columns] = True
            sources[source] = np.flatnonzero(is_read)
        return sources


def _collect_weights(
    program: QuantizedProgram, schedule: Schedule, population: Population
) -> dict[Hashable, list[Weights]]:
    """The key is a population's name, or a tuple for a part of the host's signal."""
    weights: dict[Hashable, list[Weights]] = {}
    for projection in program.projections_by_target[population.name]:
        source: Hashable = projection.source
        if source == INPUT:  # the host sends a copy of the input for each delay
            source = (INPUT, schedule.get_lava_delay(projection))
        weights.setdefault(source, []).append(drop_zeros(projection.weights))
    if population.drive.levels.any():  # counted as one clock channel for each level
        weights["drive", population.name] = [sparse.csr_matrix(population.drive.levels.T)]
    return weights


def _count_row_bytes(weight_counts: Array, column_count: int, memory: Memory) -> Array:
    """A row is stored in dense or in sparse format, whichever is smaller."""
    sparse_bytes = weight_counts.astype(np.int64) * (
        memory.bytes_per_weight + memory.bytes_per_index
    )
    return np.asarray(np.minimum(sparse_bytes, column_count * memory.bytes_per_weight))


def _iterate_columns(weights: Weights, rows: Array) -> Iterator[Array]:
    """Yield the columns with a nonzero entry in any of the distinct `rows`, with repetitions."""
    if not isinstance(weights, Convolution):
        yield (weights if len(rows) == weights.shape[0] else weights[rows]).indices
        return
    chunk_size = max(1, MAX_CHUNK_TAPS // weights.kernel[0].size)
    for start in range(0, len(rows), chunk_size):
        yield _find_receptive_fields(weights, rows[start : start + chunk_size])


def _find_receptive_fields(weights: Convolution, rows: Array) -> Array:
    """Return the inputs that the outputs `rows` read through a nonzero weight."""
    _, output_height, output_width = weights.output_shape
    _, height, width = weights.input_shape
    filters, filter_indices = np.unique(rows // (output_height * output_width), return_inverse=True)
    pixels, pixel_indices = np.unique(rows % (output_height * output_width), return_inverse=True)
    is_selected = np.zeros((len(filters), len(pixels)), np.float32)
    is_selected[filter_indices, pixel_indices] = 1
    is_nonzero = (weights.kernel[filters] != 0).astype(np.float32)
    # The axes below are (channels, kernel height, kernel width, pixels).
    is_read = np.tensordot(is_nonzero, is_selected, (0, 0)) > 0
    channels = np.arange(is_read.shape[0])[:, None, None, None]
    tap_y = np.arange(is_read.shape[1])[:, None, None]
    tap_x = np.arange(is_read.shape[2])[:, None]
    y = pixels // output_width * weights.stride[0] - weights.padding[0] + tap_y
    x = pixels % output_width * weights.stride[1] - weights.padding[1] + tap_x
    is_read &= (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return np.asarray((channels * (height * width) + (y * width + x))[is_read])
