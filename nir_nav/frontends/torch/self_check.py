"""Checking an export: module and graph must agree on a probe input that fires every layer."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nir_nav.arrays import Floats
from nir_nav.errors import ModelError
from nir_nav.frontends.torch.assembly import AssembledGraph
from nir_nav.frontends.torch.cell_steps import CellStep
from nir_nav.frontends.torch.max_pooling import MaxPoolingCell
from nir_nav.frontends.torch.norse_cells import SEQUENCE_TYPES, get_lif_fields, get_spike_levels
from nir_nav.frontends.torch.runner import ModuleRunner
from nir_nav.frontends.torch.snntorch_cells import SnnTorchCell
from nir_nav.frontends.torch.trace_comparison import TraceComparison

PROBE_GAINS = (1.0, 30.0, 1000.0)  # tried in order until every population has fired
PERTURBATION_PROBABILITY = 0.1  # per neuron and step
# All other voltages get this fraction of a perturbation. Sums of spikes can equal a threshold
# exactly, and float64 rounding would then decide the spike differently in module and graph.
DITHER_FACTOR = 1e-4
OUTPUT_KEY = ""  # identifies the module's output among the population names

# Takes a population's name, a step and a size, and returns the flat voltage offsets.
type _PerturbationSource = Callable[[str, int, int], Tensor]


def check_conversion(
    module_runner: ModuleRunner,
    graph_runner: ModuleRunner,
    assembled: AssembledGraph,
    step_count: int,
) -> None:
    """Voltages are also perturbed, since no input may fire an untrained network's deep layers."""
    spiking_cells = {name: cell for name, cell in assembled.cells.items() if get_spike_levels(cell)}
    silent_names = set(spiking_cells)
    stateful_cells = {
        name: cell for name, cell in spiking_cells.items() if not isinstance(cell, MaxPoolingCell)
    }
    module_populations = {name: name for name in stateful_cells}
    graph_populations = {assembled.voltage_nodes[name]: name for name in stateful_cells}
    draw_perturbation = _create_perturbation_source(stateful_cells)
    # snnTorch applies a reset to zero in the next step, where it would erase a perturbation.
    late_reset_names = {
        name
        for name, cell in stateful_cells.items()
        if isinstance(cell, SnnTorchCell) and assembled.voltage_nodes[name] == name
    }
    run_probe = partial(
        _run_probe, draw_perturbation=draw_perturbation, late_reset_names=late_reset_names
    )
    for gain in PROBE_GAINS:
        noise = np.random.default_rng(0).uniform(-1, 2, (step_count, 1, *module_runner.input_shape))
        if module_runner.calling_convention == "static":
            noise[1:] = noise[0]
        probe = torch.from_numpy(gain * noise)
        comparisons = {name: TraceComparison() for name in (*spiking_cells, OUTPUT_KEY)}
        module_sinks = {name: item.append_expected for name, item in comparisons.items()}
        graph_sinks = {name: item.append_actual for name, item in comparisons.items()}
        # The runs alternate, so that a step is compared and released before the next is computed.
        for _ in zip(
            run_probe(module_runner, probe, module_populations, module_sinks),
            run_probe(graph_runner, probe, graph_populations, graph_sinks),
            strict=True,
        ):
            pass
        if not all(comparison.is_finite for comparison in comparisons.values()):
            raise ModelError(
                "the module's output is NaN or infinite on a probe input; check its weights "
                "and time constants"
            )
        first_mismatch_steps = {
            name: step
            for name, comparison in comparisons.items()
            if (step := comparison.find_first_mismatch()) is not None
        }
        if first_mismatch_steps:
            name = min(first_mismatch_steps, key=first_mismatch_steps.__getitem__)
            subject = "the output" if name == OUTPUT_KEY else f"layer {name!r}"
            raise ModelError(
                f"{subject} differs between the module and its NIR graph at step "
                f"{first_mismatch_steps[name]} of a probe input; the module must be time-invariant "
                f"and deterministic, and its currents and feedback must start at zero"
            )
        silent_names -= {name for name in spiking_cells if comparisons[name].has_positive_value}
        if not silent_names:
            return
    raise ModelError(
        f"layer {min(silent_names)!r} never fires on a probe input, so its conversion cannot be "
        f"checked; lower its threshold"
    )


def check_max_delay(runner: ModuleRunner, max_delay: int, step_count: int) -> None:
    """Reject a delay of over `max_delay` steps, which the trace and a short probe would both miss.

    The input and every layer emit one impulse. No neuron is computed after it, so this is fast.
    """
    rng = np.random.default_rng(0)
    idle_results: dict[str, tuple[Tensor, Any]] = {}
    steady_values: dict[str, Tensor] = {}

    def check_steady_state(subject: str, step: int, values: Tensor) -> None:
        if step == max_delay + 1:
            steady_values[subject] = values.clone()
        elif subject in steady_values and not (
            steady_values[subject].equal(values) or steady_values[subject].allclose(values)
        ):
            raise ModelError(
                f"{subject} receives a value with a delay of about {step} steps (limit {max_delay} "
                f"for a module that takes a whole sequence); make it take one step and its state"
            )

    def emit_impulse(step: CellStep) -> tuple[Tensor, Any]:
        check_steady_state(f"layer {step.population!r}", step.step, step.input)
        if step.step:
            output, state = idle_results[step.population]
            # Norse's own loop over time only stacks the outputs; other code may modify them.
            forward = getattr(type(step.cell), "forward", None)
            is_read_only = forward in (base.forward for base in SEQUENCE_TYPES)
            return output if is_read_only else output.clone(), state
        output, state = step.compute_output()
        idle_results[step.population] = torch.zeros_like(output), state
        return torch.from_numpy(rng.uniform(1, 2, output.shape)), state

    impulse = torch.zeros(step_count, 1, *runner.input_shape, dtype=torch.float64)
    impulse[0] = torch.from_numpy(rng.uniform(1, 2, impulse.shape[1:]))
    for step, output in enumerate(runner.run_steps([impulse], emit_impulse)):
        check_steady_state("the output", step, output)


def _compute_voltage_range(parameters: Any) -> float:
    """Return the largest distance from the resting voltage to the threshold."""
    if not hasattr(parameters, "v_th"):
        return 1.0
    resting_voltage = getattr(parameters, "v_leak", parameters.v_reset)
    return float(torch.as_tensor(parameters.v_th - resting_voltage).detach().abs().max()) or 1.0


def _create_perturbation_source(cells: dict[str, Any]) -> _PerturbationSource:
    """The values depend only on the arguments. One step is cached for the second of two runs."""
    seeds = {name: index for index, name in enumerate(cells)}
    max_amplitudes = {
        name: 4 * _compute_voltage_range(get_lif_fields(cell.p)) for name, cell in cells.items()
    }

    @lru_cache(len(cells))
    def draw_perturbation(name: str, step: int, size: int) -> Tensor:
        rng = np.random.default_rng([seeds[name], step])
        amplitudes = rng.uniform(0, max_amplitudes[name], size)
        amplitudes *= np.where(rng.random(size) < PERTURBATION_PROBABILITY, 1, DITHER_FACTOR)
        return torch.from_numpy(amplitudes)

    return draw_perturbation


def _run_probe(
    runner: ModuleRunner,
    probe: Tensor,
    perturbed_populations: dict[str, str],
    sinks: Mapping[str, Callable[[Floats], None]],
    draw_perturbation: _PerturbationSource,
    late_reset_names: Collection[str],
) -> Iterator[None]:
    """Yield after each step of `probe`.

    perturbed_populations: for each population of `runner` to perturb, its name in the module.
    sinks: each receives its population's voltage minus threshold, or the output, flat.
    late_reset_names: of the populations whose neurons are not perturbed directly after a spike.
    """
    shapes: dict[str, torch.Size] = {}
    is_silent: dict[str, Tensor] = {}

    def perturb_and_record(step: CellStep) -> tuple[Tensor, Any]:
        if step.step and step.population in perturbed_populations:
            name = perturbed_populations[step.population]
            shape = shapes[step.population]
            perturbation = draw_perturbation(name, step.step, shape.numel()).view(shape)
            step.perturb_voltage(
                perturbation * is_silent[name] if name in is_silent else perturbation
            )
        if step.population in sinks:
            sinks[step.population](step.compute_margins().flatten().double().numpy())
        output, state = step.compute_output()
        shapes[step.population] = output.shape
        if step.population in late_reset_names:
            is_silent[step.population] = output == 0
        return output, state

    for output in runner.run_steps([probe], perturb_and_record):
        sinks[OUTPUT_KEY](output.detach().flatten().to(torch.float64, copy=True).numpy())
        yield
