"""Each command's result, for the terminal."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import nir_nav
from nir_nav.cli.data_set_summaries import show_metrics, show_workload
from nir_nav.cli.terminal import print_line, print_table
from nir_nav.reporting.cores import format_indices

if TYPE_CHECKING:
    from nir_nav.arrays import Floats
    from nir_nav.deployment.inspection import Deployment, Inspection
    from nir_nav.deployment.records import RunRecord
    from nir_nav.navigation.evaluation import Evaluation
    from nir_nav.navigation.io.track import Track
    from nir_nav.navigation.log_summary import LogInfo
    from nir_nav.targets.hardware import Hardware
    from nir_nav.targets.protocol import Core
    from nir_nav.tasks.protocol import Metrics
    from nir_nav.verification.results import Verification

# Above this mean fitted rotation, the truth is probably in another frame.
MAX_ALIGNED_ROTATION_DEG = 20.0
SCORE_KEYS = ("ate", "rte", "error_1s", "velocity_error")


def show_run(result: Track | Floats | RunRecord, out: Path) -> None:
    if isinstance(result, nir_nav.RunRecord):
        if result.spikes or result.voltages:
            print_line(
                f"Recorded the spikes of {len(result.spikes)} populations and the voltages of "
                f"{len(result.voltages)}"
            )
        if result.prediction is None:
            print_line(
                f"Wrote {out}: {len(result.lengths):,} samples of up to {result.lengths.max():,} "
                f"steps of {result.output_series[0].shape[1]:,} outputs"
            )
        else:
            show_run(result.prediction, out)
    elif isinstance(result, nir_nav.Track):
        from nir_nav.navigation.odometry import compute_distance

        x, y = result.position[-1]
        print_line(
            f"Wrote {out}: {compute_distance(result):,.1f} m in {result.t[-1] - result.t[0]:,.1f} "
            f"s, ending at x {x:.2f} m, y {y:.2f} m"
        )
    elif result.ndim == 1:
        print_line(
            f"Wrote {out}: {len(result):,} outputs, reduced over time; the largest is output "
            f"{result.argmax()}"
        )
    else:
        print_line(f"Wrote {out}: {len(result):,} steps of {result.shape[1]:,} outputs")


def show_verification(result: Verification) -> None:
    print_line(f"{result.claim}; {result.extent}")
    print_table(
        ("population", "placement", ">compared", ">spikes", ">firing", ">different", "first at"),
        (
            (
                population.name,
                population.placement,
                population.compared,
                population.spikes,
                f"{population.firing_rate:.1%}",
                population.different,
                f"step {first.step}, neuron {first.neuron}"
                if (first := population.first_difference)
                else "",
            )
            for population in result.populations
        ),
    )
    for overflow in result.overflows:
        print_line(f"Overflow: {overflow}.")
    if any("ate" in scores for scores in result.scores.values()):
        _show_scores("fitted to the truth", result.scores)
    elif result.scores:
        show_metrics(result.scores)
    if cost := result.quantisation:
        moved = (
            f", and moves up to {max(cost.spikes_moved.values()):.1%} of a population's spikes"
            if cost.spikes_moved
            else ""
        )
        track = "" if cost.track_rmse is None else f", the track by {cost.track_rmse:.3f} m rms"
        print_line(
            f"Quantization changes the float output by {cost.output_rmse:.3g} rms (of "
            f"{cost.output_rms:.3g}){track}{moved}."
        )
    print_line(result.headline, "bold green" if result.passed else "bold red")
    for failure in result.failures[1:]:
        print_line(f"  also: {failure}")
    for link in result.links:
        print_line(f"  {link}")


def show_evaluation(result: Evaluation) -> None:
    count = len(result.recordings)
    data = "simulated data" if result.simulated else f"{count} recording{'s' * (count > 1)}"
    print_line(f"{result.model} on {result.backend}, {result.precision} precision, {data}")
    short_names = {Path(name).name: scores for name, scores in result.recordings.items()}
    rows = short_names if len(short_names) == len(result.recordings) else result.recordings
    rows = {**rows, "mean": result.mean}
    if result.synthetic_gps:
        print_line(
            f"GPS is synthetic: {result.synthetic_gps.rate:g} Hz, {result.synthetic_gps.noise:g} m "
            f"of noise."
        )
    if result.held_gps:
        print_table(
            ("recording", ">position RMSE m", ">mean error m", ">ATE m", ">1 s error m"),
            (
                (name, scores.position_rmse, scores.position_mean, scores.ate, scores.error_1s)
                for name, scores in {**rows, "held GPS": result.held_gps}.items()
            ),
        )
    else:
        _show_scores("recording", rows)
    workload = result.workload
    show_workload(workload)
    print_line(
        f"Modelled energy, with the stages around the network: {workload.modelled_watts * 1e6:.3g} "
        f"uJ a second of data."
    )
    if not result.aligned and result.mean.rotation > MAX_ALIGNED_ROTATION_DEG:
        print_line(
            f"The tracks fit the truth best when rotated by {result.mean.rotation:.0f} degrees on "
            f"average. If the truth has a frame of its own, only ATE means anything without "
            f"--align."
        )


def show_log(info: LogInfo) -> None:
    simulated = " (simulated)" * info.simulated
    print_line(
        f"{info.name}{simulated}: {info.samples:,} samples over {info.duration:,.1f} s, at "
        f"{info.rate:.4g} Hz"
    )
    print_line(f"{info.gaps:,} gaps; the longest interval is {info.longest_gap:.3g} s.")
    print_table(
        ("channel", "unit", ">measured", ">lowest", ">highest"),
        (
            (channel.name, channel.unit, channel.measured, channel.low, channel.high)
            for channel in info.channels
        ),
    )
    for note in info.notes:
        print_line(note)
    for model, error in info.models.items():
        print_line(f"{model}: {error or 'can run on it'}", "" if error else "green")


def show_inspection(result: Inspection) -> None:
    print_line(f"{result.model}: {len(result.nodes)} nodes, dt {result.dt:g} s")
    print_table(
        ("node", "kind", "shape", "reads"),
        (
            (
                node.name,
                node.kind,
                "x".join(map(str, node.shape)),
                ", ".join(
                    source + " (previous step)" * (source in node.delayed)
                    for source in node.sources
                ),
            )
            for node in result.nodes
        ),
    )
    if result.deployment:
        _show_deployment(result, result.deployment)
    for violation in result.broken_rules:
        print_line(
            f"Broken rule ({violation.rule}): {violation.message}",
            "red" if violation.fatal else "yellow",
        )
    if not result.broken_rules:
        print_line(
            f"No design rule is broken: the network fits wholly on {result.target.name}.", "green"
        )


def _show_deployment(result: Inspection, deployment: Deployment) -> None:
    print_table(
        ("population", ">neurons", "placement", "cores", ">latency", "number format", ">firing"),
        (
            (
                population.name,
                population.neurons,
                population.placement,
                format_indices(population.core_indices),
                population.latency,
                population.number_format,
                "" if population.firing_rate is None else f"{population.firing_rate:.1%}",
            )
            for population in deployment.populations
        ),
    )
    print_table(
        ("from", "to", ">delay", ">mantissas", ">exponent"),
        (
            (
                projection.source,
                projection.target,
                projection.delay,
                projection.weights,
                projection.exponent,
            )
            for projection in deployment.projections
        ),
    )
    operations = deployment.operations
    target = result.target
    print_line(f"Scales are {deployment.scales}; firing is {deployment.rates}.")
    processes = f", through {deployment.lava_processes} Lava processes"
    print_line(
        f"Latency: {deployment.latency} steps{processes if deployment.lava_processes else ''}."
    )
    print_line(
        f"Estimated on {target.name}: {deployment.cores} of {target.limits.cores} cores, "
        f"{deployment.memory_bytes / 1024:,.1f} KB."
    )
    if deployment.core_assignment:
        _show_core_peaks(target, deployment.core_assignment)
    print_line(
        f"Operations a step: {operations.accumulates:,.0f} accumulates and "
        f"{operations.multiply_accumulates:,.0f} multiply-accumulates (dense: "
        f"{operations.dense:,})."
    )
    print_line(
        f"Modelled synaptic power in real time: {deployment.modelled_watts * 1e6:,.3g} uW, beside "
        f"about {target.energy.static_watts:g} W static. Source: {target.energy.source}."
    )


def _show_core_peaks(hardware: Hardware, cores: Sequence[Core]) -> None:
    peaks = (
        ("neurons", "neurons_per_core", max(core.neuron_count for core in cores)),
        ("bytes", "bytes_per_core", max(core.memory_bytes for core in cores)),
        ("input axons", "fan_in_per_core", max(core.fan_in for core in cores)),
        ("output axons", "fan_out_per_core", max(core.fan_out for core in cores)),
    )
    figures = ", ".join(
        f"{peak:,} {unit} (limit {hardware.describe_limit(limit)})" for unit, limit, peak in peaks
    )
    print_line(f"Maximum per core: {figures}.")


def _show_scores(heading: str, rows: Mapping[str, Metrics]) -> None:
    print_table(
        (heading, ">ATE m", ">RTE 60 s m", ">1 s error m", ">velocity error m/s"),
        ((name, *(scores[key] for key in SCORE_KEYS)) for name, scores in rows.items()),
    )
