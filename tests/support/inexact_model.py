"""A model with stored scales under which the chip rounds products that change spikes."""

import nir
import numpy as np
from graphs import DT, create_chain, create_lif

import nir_nav
from nir_nav.ir.scales import Scales


def create_inexact_model():
    """It has 4 inputs, and weights that are mantissas at an exponent of -8, without remainder."""
    mantissas = 2 * np.random.default_rng(0).integers(-40, 128, (16, 4))
    graph = create_chain(nir.Linear(mantissas / 256), hidden=create_lif(16, r=4 / 3), inputs=4)
    scales = Scales(input=(256,) * 4, thresholds={"hidden": 768})
    return nir_nav.convert(graph, dt=DT).with_metadata(scales=scales)
