"""A network as Lava runs it: blocks of neurons, connections, and the host's signal.

Plain data that needs only numpy, because the Lava worker may run under another interpreter.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nir_nav.arrays import Array

HOST = -1  # the source of a connection from the host; its input image k is HOST - 1 - k
CONV_SUM_LIMIT = 1 << 23  # Conv wraps each sum to 24 bits, with the sign
MAX_CHIP_DELAY = 64  # steps: 1 for any connection, plus 63 in DelayDense


@dataclass(frozen=True, eq=False)
class Block:
    """One process: a LIF, gated cells, programmable neurons or, with no field set, a GradedVec.

    lif_parameters: Lava's du, dv and vth; one value each on the chip, else one per neuron.
    gate: the fields of a Gate.
    firing: the fields of a FiringRule, and the parameters of `ProgrammableNeurons`.
    """

    size: int
    input_count: int
    on_chip: bool
    lif_parameters: dict[str, Array] | None = None
    gate: tuple[str, int, float] | None = None
    firing: tuple[Sequence[Any], Array] | None = None

    @property
    def is_lif(self) -> bool:
        return self.lif_parameters is not None


@dataclass(frozen=True, eq=False)
class Connection:
    """One connection process between blocks, with its weights in coordinate format.

    delay: Lava steps from sending to receiving; stock processes allow 1 to MAX_CHIP_DELAY.
    """

    source: int
    target: int
    rows: Array
    columns: Array
    values: Array
    exponent: int
    delay: int
    on_chip: bool


@dataclass(frozen=True, eq=False)
class ConvKernel:
    """The parameters of a convolution, in the conventions of Lava's Conv.

    mantissas: (exponents, filters, x, y, channels per group), flipped in x and y.
    input_shape: x, y, channels. stride, padding: x, y; the padding is on both sides.
    """

    mantissas: Array
    exponents: list[int]
    input_shape: list[int]
    stride: list[int]
    padding: list[int]

    @property
    def group_count(self) -> int:
        return int(self.input_shape[2] // self.mantissas.shape[4])

    @cached_property
    def weights(self) -> Array:
        """(filters, x, y, channels per group): the integer sum over the exponents."""
        return np.tensordot(2.0 ** np.array(self.exponents), self.mantissas, 1).astype(np.int32)

    @cached_property
    def max_gain(self) -> int:
        """The bound on a sum's magnitude, for inputs of at most 1."""
        return int(np.abs(self.weights).sum(axis=(1, 2, 3), dtype=np.int64).max())


@dataclass(frozen=True, eq=False)
class ConvConnection:
    """A convolution from a whole block, or an input image, to a whole block. It takes one step."""

    source: int
    target: int
    kernel: ConvKernel
    on_chip: bool


@dataclass(frozen=True)
class InputImage:
    """The input, delayed by `lag` steps, in the order of `shape`: x, y, channels."""

    lag: int
    shape: list[int]


def reorder_images(inputs: Array, shape: Sequence[int]) -> Array:
    """Return (steps, x, y, channels), given (steps, size) in channel, y, x order."""
    return inputs.reshape(len(inputs), *shape[::-1]).transpose(0, 3, 2, 1)


def get_host_port_name(source: int) -> str:
    return "signal" if source == HOST else f"image{HOST - 1 - source}"


@dataclass(frozen=True, eq=False)
class Site:
    """The `neurons` of a population that occupy consecutive indices of `block` from `offset`."""

    population: str
    neurons: Array
    block: int
    offset: int

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + len(self.neurons))


@dataclass(frozen=True, eq=False)
class Netlist:
    """The host sends one copy of the input for each of `input_lags`, delayed by that many steps,
    followed by the clock, on one port. Each of `input_images` has a port of its own.

    clock: (channels, 3) start step, stop step, and the value that is sent between them.
    latencies: by population, Lava's step less the model's.
    """

    is_quantized: bool
    input_size: int
    input_lags: list[int]
    clock: Array
    blocks: list[Block]
    connections: list[Connection]
    sites: list[Site]
    latencies: dict[str, int]
    convolutions: list[ConvConnection]
    input_images: list[InputImage]

    @property
    def host_size(self) -> int:
        return self.input_size * len(self.input_lags) + len(self.clock)

    @property
    def signal_size(self) -> int:
        """The values that the host sends in a step, on all ports."""
        return self.host_size + self.input_size * len(self.input_images)

    @cached_property
    def host_ports(self) -> dict[str, slice]:
        """By port name, its columns of `create_host_signal`."""
        ports = {get_host_port_name(HOST): slice(0, self.host_size)} if self.host_size else {}
        for index in range(len(self.input_images)):
            start = self.host_size + index * self.input_size
            ports[get_host_port_name(HOST - 1 - index)] = slice(start, start + self.input_size)
        return ports

    @property
    def host_port_sizes(self) -> dict[str, int]:
        return {name: columns.stop - columns.start for name, columns in self.host_ports.items()}

    @property
    def max_input_lag(self) -> int:
        return max([*self.input_lags, *(image.lag for image in self.input_images)])

    @property
    def process_count(self) -> int:
        """On the chip. The simulator merges the exponents of a convolution into one process."""
        conv_count = sum(len(connection.kernel.exponents) for connection in self.convolutions)
        return len(self.blocks) + len(self.connections) + conv_count

    def get_size(self, block: int) -> int:
        return self.host_size if block == HOST else self.blocks[block].size

    def get_sites(self, population: str) -> list[Site]:
        return [site for site in self.sites if site.population == population]

    def create_host_signal(self, inputs: Array, first_step: int = 0) -> Array:
        """Return (steps, signal_size), given the input (steps, input_size) from `first_step` on."""

        def delay_inputs(lag: int) -> Array:
            return np.pad(inputs, ((lag, 0), (0, 0)))[: len(inputs)]

        copies = [delay_inputs(lag) for lag in self.input_lags]
        images = [
            reorder_images(delay_inputs(image.lag), image.shape).reshape(inputs.shape)
            for image in self.input_images
        ]
        steps = first_step + np.arange(len(inputs))[:, None]
        start, stop, value = self.clock.T
        clock = ((steps >= start) & (steps < stop)) * value
        return np.hstack([*copies, clock, *images]).astype(inputs.dtype)

    def save_files(self, directory: Path) -> None:
        arrays: list[Array] = []

        def encode_array(array: Array) -> dict[str, int]:
            arrays.append(np.asarray(array))
            return {"<array>": len(arrays) - 1}

        (directory / "netlist.json").write_text(json.dumps(asdict(self), default=encode_array))
        np.savez(directory / "netlist.npz", *arrays)

    @classmethod
    def load_files(cls, directory: Path) -> "Netlist":
        with np.load(directory / "netlist.npz") as arrays:

            def decode_array(item: dict[str, Any]) -> Any:
                return arrays[f"arr_{item['<array>']}"] if "<array>" in item else item

            data = json.loads((directory / "netlist.json").read_text(), object_hook=decode_array)
        for item in data["convolutions"]:
            item["kernel"] = ConvKernel(**item["kernel"])
        for key, item_class in (
            ("blocks", Block),
            ("connections", Connection),
            ("sites", Site),
            ("convolutions", ConvConnection),
            ("input_images", InputImage),
        ):
            data[key] = [item_class(**item) for item in data[key]]
        return cls(**data)
