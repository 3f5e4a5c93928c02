"""NeuroBench's complexity metrics of a run."""

from dataclasses import dataclass

from nir_nav.deployment.execution import ModelRun
from nir_nav.ir import costs
from nir_nav.model import Model


@dataclass(frozen=True)
class Workload:
    """Counts are for one step of one pass through the network.

    footprint: bytes, at the deployed width of each parameter.
    modelled_watts: of every pass and the task's own stages, in real time, at 4.6 pJ per
    multiply-accumulate and 0.9 pJ per accumulate.
    """

    parameters: int
    footprint: int
    activation_sparsity: float
    membrane_updates: float
    operations: costs.Operations
    modelled_watts: float


def measure_workload(
    model: Model, run: ModelRun, *, rate_hz: float, pass_count: int, stage_mac_count: float
) -> Workload:
    """run: with statistics. pass_count, stage_mac_count: per step, as the task requires."""
    activity = run.result.activity
    if run.program is None or activity is None:
        from nir_nav.backends.torch.dense import count_dense_network

        assert model.load_source is not None
        parameter_count, footprint, mac_count = count_dense_network(model.load_source().module)
        operations = costs.Operations(0, mac_count, mac_count)
        activity = costs.Activity({}, sparsity=0.0, membrane_updates=0.0)
    else:
        parameter_count = costs.count_parameters(run.program)
        footprint = costs.compute_footprint(run.program)
        operations = costs.count_operations(run.program, activity.event_rates)
    joules = pass_count * operations.joules + stage_mac_count * costs.JOULES_PER_MAC
    return Workload(
        parameter_count, footprint, activity.sparsity, activity.membrane_updates, operations,
        joules * rate_hz,
    )  # fmt: skip
