"""Two executables' runs of the same batch, compared spike by spike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nir_nav.arrays import Floats
from nir_nav.backends.batching import run_in_blocks
from nir_nav.backends.protocol import Executable, Probes, StepCallback, Trace, ignore_steps
from nir_nav.series import SequenceBatch, count_steps, map_lazily
from nir_nav.verification.results import (
    TIE_TOLERANCE,
    Check,
    LinkName,
    OutputDifference,
    OutputResult,
    PopulationResult,
    SpikeDifference,
)

FLOAT_TOLERANCE = 1e-9  # of the largest output; two orders of summation differ by far less
VOLTAGE_PROBE_STEP_COUNT = 64
SILENCE_REMEDY = "which proves nothing; give an input that drives it"


@dataclass(frozen=True, eq=False)
class Side:
    """label: follows a value in a message, as in "0.5 in PyTorch".

    thresholds: by spiking population, (size, 2) in model units: each neuron's first threshold, and
    the interval to each further one.
    margins: by spiking population, its voltages less its first thresholds at the last step of a
    prefix of the first sequence; empty if they were not read.
    """

    label: str
    executable: Executable
    batch: SequenceBatch
    traces: Sequence[Trace]
    thresholds: Mapping[str, Floats]
    margins: Mapping[str, Floats]

    @property
    def outputs(self) -> Sequence[Floats]:
        return map_lazily(lambda trace: trace.output, self.traces)


def run_side(
    label: str,
    executable: Executable,
    batch: SequenceBatch,
    thresholds: Mapping[str, Floats],
    on_steps: StepCallback = ignore_steps,
    *,
    read_voltages: bool = True,
) -> Side:
    traces = run_in_blocks(executable, batch, Probes.SPIKES, on_steps).traces
    margins = {}
    # A decay that is off by one may move no spike for thousands of steps, but changes a voltage.
    if read_voltages and thresholds:
        prefix = batch[0][:VOLTAGE_PROBE_STEP_COUNT]
        margins = executable.read_voltages(prefix, dict.fromkeys(thresholds, len(prefix) - 1))
    return Side(label, executable, batch, traces, thresholds, margins)


@dataclass(frozen=True)
class Tolerance:
    """spikes: the fraction of a population's spikes that may differ. output: in model units."""

    spikes: float = 0.0
    output: float = 0.0


class Comparison:
    """names: of the sequences. resolution: the fraction of the largest output within which two
    outputs count as equal.

    difference_counts: (sequences, spiking populations) spikes that differ.
    """

    def __init__(
        self, names: Sequence[str], reference: Side, deployed: Side, resolution: float
    ) -> None:
        self.names = names
        self.reference = reference
        self.deployed = deployed
        self.resolution = resolution
        shape = (len(reference.traces), len(reference.thresholds))
        self.difference_counts = np.zeros(shape, np.int64)
        for index, traces in enumerate(zip(reference.traces, deployed.traces, strict=True)):
            self.difference_counts[index] = [
                traces[0].spikes[name].count_differences(traces[1].spikes[name]).sum()
                for name in reference.thresholds
            ]

    def get_traces(self, index: int) -> tuple[Trace, Trace]:
        """Return the reference's and the deployed side's trace of one sequence."""
        return self.reference.traces[index], self.deployed.traces[index]

    @property
    def has_spike_differences(self) -> bool:
        return bool(self.difference_counts.any())

    @property
    def has_differences(self) -> bool:
        return self.has_spike_differences or self.output.different > 0

    def describe_populations(self, placements: Mapping[str, str]) -> list[PopulationResult]:
        return [replace(result, placement=placements[result.name]) for result in self.populations]

    def summarize_differences(self) -> str:
        spike_count = sum(result.spikes for result in self.populations)
        difference_count = sum(result.different for result in self.populations)
        return (
            f"{difference_count:,} of {spike_count:,} spikes and {self.output.different:,} of "
            f"{self.output.compared:,} outputs differ"
        )

    @cached_property
    def populations(self) -> list[PopulationResult]:
        """Without their placements."""
        first_differences = self._find_first_differences()
        step_count = count_steps(self.reference.batch)
        results = []
        for column, (name, thresholds) in enumerate(self.reference.thresholds.items()):
            spike_count = sum(trace.spikes[name].count_spikes() for trace in self.reference.traces)
            result = PopulationResult(
                name=name,
                neurons=len(thresholds),
                placement="",
                compared=len(thresholds) * step_count,
                spikes=spike_count,
                different=int(self.difference_counts[:, column].sum()),
                firing_rate=spike_count / (len(thresholds) * step_count),
                first_difference=first_differences.get(name),
            )
            results.append(result)
        return results

    @cached_property
    def output(self) -> OutputResult:
        difference_count = 0
        largest_error = 0.0
        first_difference = None
        outputs = zip(self.names, self.reference.outputs, self.deployed.outputs, strict=True)
        for name, expected, actual in outputs:
            errors = np.abs(expected - actual)
            differs = ~(errors <= self.resolution * np.abs(expected).max())
            difference_count += int(differs.sum())
            largest_error = float(np.maximum(largest_error, errors.max()))
            if first_difference is None and differs.any():
                step, index = divmod(int(differs.argmax()), differs.shape[1])
                first_difference = OutputDifference(
                    name, step, index, float(expected[step, index]), float(actual[step, index])
                )
        value_count = sum(output.size for output in self.reference.outputs)
        return OutputResult(value_count, difference_count, largest_error, first_difference)

    def describe_differences(self, tolerance: Tolerance) -> dict[str, str]:
        """Return, by check name, each difference beyond `tolerance`, the earliest first."""
        labels = self.reference.label, self.deployed.label
        spike_differences = [
            (result.name, result.first_difference)
            for result in self.populations
            if result.first_difference and result.different > tolerance.spikes * result.spikes
        ]
        spike_differences.sort(key=lambda item: (self.names.index(item[1].input), item[1].step))
        descriptions = {
            f"population {name}": (
                f"population {name!r} first differs at step {spike.step}, neuron {spike.neuron} of "
                f"{spike.input}: voltage {spike.reference_voltage:.9g} {labels[0]}, "
                f"{spike.deployed_voltage:.9g} {labels[1]}, threshold {spike.threshold:.9g}"
                + (" (a tie at the threshold, decided by float64 rounding)" if spike.tie else "")
            )
            for name, spike in spike_differences
        }
        if not self.has_spike_differences:
            descriptions |= self._describe_voltage_differences()
        first = self.output.first_difference
        if first and not self.output.largest_difference <= tolerance.output:
            descriptions["output"] = (
                f"output {first.output} first differs at step {first.step} of {first.input}: "
                f"{first.reference:.9g} {labels[0]}, {first.deployed:.9g} {labels[1]}"
            )
        return descriptions

    def run_checks(self, link: LinkName, tolerance: Tolerance, remedy: str = "") -> list[Check]:
        """Check each population and the output. `remedy` is appended to the first difference."""
        failures: dict[str, str | None] = {}
        for name, description in self.describe_differences(tolerance).items():
            failures[name] = f"{description}. {remedy}" if remedy and not failures else description
        for result in self.populations:
            silence = f"population {result.name!r} never fires, {SILENCE_REMEDY}"
            failures.setdefault(f"population {result.name}", None if result.spikes else silence)
        is_silent = not (self.populations or any(map(np.any, self.reference.outputs)))
        silence = f"the output is zero throughout, {SILENCE_REMEDY}"
        failures.setdefault("output", silence if is_silent else None)
        return [Check(link, name, failure) for name, failure in failures.items()]

    def _describe_voltage_differences(self) -> dict[str, str]:
        descriptions = {}
        step = min(VOLTAGE_PROBE_STEP_COUNT, len(self.reference.batch[0])) - 1
        for name, thresholds in self.reference.thresholds.items() if self.deployed.margins else ():
            expected, actual = (
                side.margins[name] + side.thresholds[name][:, 0]
                for side in (self.reference, self.deployed)
            )
            magnitude = max(np.abs(expected).max(), np.abs(thresholds[:, 0]).max())
            index = int(np.argmax(np.abs(actual - expected)))
            limit = max(self.resolution, FLOAT_TOLERANCE) * magnitude
            if not abs(actual[index] - expected[index]) <= limit:
                descriptions[f"population {name}"] = (
                    f"population {name!r} fires the same spikes, but at step {step} of "
                    f"{self.names[0]}, neuron {index} has voltage "
                    f"{expected[index]:.9g} {self.reference.label}, {actual[index]:.9g} "
                    f"{self.deployed.label}"
                )
        return descriptions

    def _find_first_differences(self) -> dict[str, SpikeDifference]:
        """Voltages are not recorded, so each side is run again up to the difference."""
        differences: dict[str, SpikeDifference] = {}
        sides = (self.reference, self.deployed)
        steps_by_run: dict[int, dict[str, int]] = {}
        for name, counts in zip(self.reference.thresholds, self.difference_counts.T, strict=True):
            if counts.any():
                run_index = int(np.argmax(counts > 0))
                expected, actual = (trace.spikes[name] for trace in self.get_traces(run_index))
                step = int(np.argmax(expected.count_differences(actual) > 0))
                steps_by_run.setdefault(run_index, {})[name] = step
        for run_index, steps in steps_by_run.items():
            margins = [
                side.executable.read_voltages(side.batch[run_index], steps) for side in sides
            ]
            for name, step in steps.items():
                differences[name] = self._describe_spike_difference(
                    run_index, name, step, margins[0][name], margins[1][name]
                )
        return differences

    def _describe_spike_difference(
        self, run_index: int, name: str, step: int, reference_margins: Floats,
        deployed_margins: Floats,
    ) -> SpikeDifference:  # fmt: skip
        expected, actual = (
            trace.spikes[name].unpack_spikes(slice(step, step + 1))[0]
            for trace in self.get_traces(run_index)
        )
        index = int(np.argmax(expected != actual))
        first_threshold, interval = self.reference.thresholds[name][index].tolist()
        threshold = first_threshold + interval * int(min(expected[index], actual[index]))
        voltages = (
            first_threshold + float(reference_margins[index]),
            float(self.deployed.thresholds[name][index, 0] + deployed_margins[index]),
        )
        distance = max(abs(voltage - threshold) for voltage in voltages)
        return SpikeDifference(
            input=self.names[run_index],
            step=step,
            neuron=index,
            reference_fired=bool(expected[index] > actual[index]),
            reference_voltage=voltages[0],
            deployed_voltage=voltages[1],
            threshold=threshold,
            tie=self.resolution > 0 and distance <= TIE_TOLERANCE * (abs(threshold) or 1),
        )
