"""The cost of quantization in metres."""

from collections.abc import Sequence
from dataclasses import replace

from nir_nav.navigation.estimation.metrics import compute_rmse
from nir_nav.navigation.task import NavigationSample
from nir_nav.tasks.protocol import PreparedInput, group_by_input
from nir_nav.verification.chain import ChainResult
from nir_nav.verification.results import Verification


def add_track_distance(chain: ChainResult, inputs: Sequence[PreparedInput]) -> Verification:
    """Return the verification with `track_rmse` set, if any of `inputs` is a recording."""
    if chain.quantization is None:
        return chain.verification
    float_outputs = group_by_input(inputs, chain.quantization.runs.float_outputs)
    fixed_outputs = group_by_input(inputs, chain.quantization.runs.fixed_outputs)
    distances = [
        compute_rmse(
            prepared.decode_outputs(exact).position - prepared.decode_outputs(rounded).position
        )
        for prepared, exact, rounded in zip(inputs, float_outputs, fixed_outputs, strict=True)
        if isinstance(prepared.sample, NavigationSample)
    ]
    track_rmse = sum(distances) / len(distances) if distances else None
    cost = replace(chain.quantization.cost, track_rmse=track_rmse)
    return replace(chain.verification, quantisation=cost)
