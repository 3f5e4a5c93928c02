"""The NIR nodes that state one population of a module."""

from typing import NamedTuple

import nir
import numpy as np
from torch import Tensor

from nir_nav.arrays import Floats
from nir_nav.frontends.nir.nodes import Shape, broadcast_parameter

VOLTAGE_SUFFIX = ".voltage"


class PopulationNodes(NamedTuple):
    """Every array is (size,).

    chain: connected in this order, by the suffix that is added to the population's name. The node
    with VOLTAGE_SUFFIX, or else with none, holds the voltage.
    voltage_offset: what the module's voltages exceed that node's by.
    reset_gain: of the previous step's spikes in that node's input. NIR only resets to a value, so
    this is how it states a subtraction.
    """

    chain: dict[str, nir.NIRNode]
    voltage_offset: Floats
    reset_gain: Floats | None = None


def flatten_parameter(name: str, key: str, values: Tensor | float, shape: Shape) -> Floats:
    """Return one value for each neuron of population `name`, whose output has `shape`."""
    array = values.detach().numpy() if isinstance(values, Tensor) else np.array(values)
    return broadcast_parameter(name, key, array, shape).ravel().copy()
