"""Running and counting a network that does not spike. It has no graph, so only torch can run it."""

from typing import NamedTuple

import numpy as np
import torch

from nir_nav.backends.protocol import RunResult, StepCallback
from nir_nav.nn.network import Network
from nir_nav.nn.torch_state import use_single_thread
from nir_nav.series import SequenceBatch, iterate_chunks


class DenseCounts(NamedTuple):
    parameter_count: int
    footprint_bytes: int
    multiplication_count: int  # per step


@torch.no_grad()
@use_single_thread()
def run_dense_network(
    network: torch.nn.Module, batch: SequenceBatch, on_steps: StepCallback
) -> RunResult:
    assert isinstance(network, Network)
    outputs = []
    for series in batch:
        state = None
        output_chunks = []
        for chunk in iterate_chunks(series):
            output, _, state = network.forward_sequence(torch.from_numpy(chunk)[:, None], state)
            output_chunks.append(output[:, 0].double().numpy())
            on_steps(len(chunk))
        outputs.append(np.concatenate(output_chunks))
    return RunResult.from_outputs(outputs)


def count_dense_network(network: torch.nn.Module) -> DenseCounts:
    layers = [module for module in network.modules() if isinstance(module, torch.nn.Linear)]
    return DenseCounts(
        sum(parameter.numel() for parameter in network.parameters()),
        sum(parameter.nbytes for parameter in network.parameters()),
        sum(layer.in_features * layer.out_features for layer in layers),
    )
