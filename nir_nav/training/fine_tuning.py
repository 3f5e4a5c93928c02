"""Quantization-aware fine-tuning of any convertible model."""

import numpy as np
import torch
from torch import Tensor

from nir_nav.artifact.deployable import Deployable
from nir_nav.backends.native.backend import NativeExecutable
from nir_nav.backends.protocol import Probes
from nir_nav.errors import DataError
from nir_nav.frontends.torch.exporter import create_graph_module, export_graph_module
from nir_nav.nn.integer_arithmetic import apply_straight_through
from nir_nav.targets.protocol import Target


class QuantizedGraphModule(torch.nn.Module):
    """A module whose output is exactly what `target` computes from its current weights.

    Each forward pass compiles the weights and runs the integer network. The float network is then
    forced to fire the same spikes, and carries the surrogate gradients.
    """

    def __init__(self, deployable: Deployable, target: Target) -> None:
        super().__init__()
        self.circuit = create_graph_module(deployable)  # the prefix of users' saved state dicts
        self.target = target

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (steps, batch, *inputs) to float64 (steps, batch, outputs), from zero state."""
        deployable = export_graph_module(self.circuit)
        assert deployable.metadata.scales is not None
        float_program = self.target.lower_program(deployable.program)
        program = self.target.quantize_program(float_program, deployable.metadata.scales)
        batch = list(inputs.detach().double().flatten(2).transpose(0, 1).numpy())
        result = NativeExecutable(program).run_batch(batch, probes=Probes.SPIKES | Probes.OVERFLOWS)
        for overflow in result.fatal_overflows:
            raise DataError(
                f"{overflow}: the input or the weights have outgrown their scales; call "
                f"`on_chip_grid(module, sample)` again, and continue with the result"
            )
        spikes = {
            name: torch.from_numpy(
                np.stack([trace.spikes[name].unpack_spikes() for trace in result.traces], axis=1)
            )
            for name in result.traces[0].spikes
        }
        state = None
        outputs = []
        for step, x in enumerate(inputs):
            forced_spikes = {name: raster[step].double() for name, raster in spikes.items()}
            output, state = self.circuit(x, state, forced_spikes)
            outputs.append(output)
        exact_outputs = torch.from_numpy(np.stack(result.outputs, axis=1))
        return apply_straight_through(torch.stack(outputs), exact_outputs)
