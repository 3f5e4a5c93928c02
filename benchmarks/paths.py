"""The end-to-end benchmarks of `speed.py`: whole commands, their stages, and streaming."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import networks
import numpy as np
import pandas as pd
from common import measure_seconds, print_table

import nir_nav
from nir_nav.api.models import get_navigator, load_model
from nir_nav.deployment.execution import run_model
from nir_nav.navigation.estimation.gps import Fixes
from nir_nav.navigation.estimation.metrics import score_track
from nir_nav.navigation.estimation.smoothing import Smoother, Smoothing
from nir_nav.navigation.reports import render_evaluation

NIRNAV_ARGUMENTS = ("-m", "nir_nav")
COMMAND_HEADERS = ("command", "seconds", "peak MB")
SAMPLES_PER_HOUR = 360_000  # at 100 Hz
WARM_UP_SAMPLE_COUNT = 500
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def measure_command(*arguments, repeat_count=1):
    """Return the seconds and peak megabytes of the fastest run of Python with `arguments`."""
    measurements = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        output = subprocess.check_output(
            [sys.executable, "-c", PEAK_MEMORY_SCRIPT, sys.executable, *map(str, arguments)]
        )
        measurements.append((time.perf_counter() - start_time, float(output)))
    seconds, peak_megabytes = min(measurements)
    return f"{seconds:.2f}", f"{peak_megabytes:,.0f}"


def write_log(output_directory, hours, has_gps=False):
    """Write a CSV that repeats a simulated 10-minute walk at 100 Hz, with ground truth."""
    recording = nir_nav.simulate_walker(600.0)
    if has_gps:
        recording = nir_nav.SyntheticGps().add_fixes(recording)
    table = pd.DataFrame(recording.channels)
    lines = table[:-1].round(4).to_csv(header=False, index=False).splitlines()
    path = Path(output_directory, f"{hours}h{'-gps' * has_gps}.csv")
    with path.open("w") as file:
        file.write(",".join(["t", *table.columns]) + "\n")
        indices = range(round(hours * SAMPLES_PER_HOUR))
        file.writelines(f"{index / 100:.2f},{lines[index % len(lines)]}\n" for index in indices)
    return path


def generate_command_rows(directory):
    hour_path = write_log(directory, 1)
    run_arguments = (*NIRNAV_ARGUMENTS, "run", "lif-walk", "-o", directory / "track.csv")
    cells = measure_command("-c", "import norse.torch", repeat_count=3)
    yield 'python -c "import norse.torch"', *cells
    yield "nirnav --help", *measure_command(*NIRNAV_ARGUMENTS, "--help", repeat_count=3)
    cells = measure_command(*run_arguments, hour_path, repeat_count=3)
    yield "run lif-walk, 1 hour of 100 Hz CSV", *cells
    gps_path = write_log(directory, 1, has_gps=True)
    cells = measure_command(*run_arguments, gps_path, "--smooth", repeat_count=2)
    yield "the same with smoothing and GPS fusion", *cells
    report_path = directory / "eval.html"
    cells = measure_command(
        *NIRNAV_ARGUMENTS, "eval", "lif-walk", hour_path, "--report", report_path
    )
    yield "eval lif-walk, 1 hour, with its report", *cells
    yield "run lif-walk, 10 hours", *measure_command(*run_arguments, write_log(directory, 10))
    yield "demo", *measure_command(*NIRNAV_ARGUMENTS, "demo", "--out", directory)


def benchmark_commands(options):
    with tempfile.TemporaryDirectory() as directory:
        print_table("Whole commands", COMMAND_HEADERS, generate_command_rows(Path(directory)))


def benchmark_verification(options):
    def compute_row(directory, label, hours):
        log_path = write_log(directory, hours)
        report_path = directory / "report.html"
        cells = measure_command(
            *NIRNAV_ARGUMENTS, "verify", "lif-walk", log_path, "--report", report_path
        )
        return f"verify lif-walk, {label}", *cells, report_path.stat().st_size / 1e6

    durations = {"36 seconds": 0.01} | {f"{hours:g} h": hours for hours in options.hours}
    with tempfile.TemporaryDirectory() as directory:
        rows = (compute_row(Path(directory), label, hours) for label, hours in durations.items())
        print_table("Verifying on lava-sim", (*COMMAND_HEADERS, "report MB"), rows)


def benchmark_stages(options):
    model = load_model("lif-walk")
    navigator = get_navigator(model)
    cells = {}

    def time_stage(name, function):
        """Return the result of a first, untimed call, which also compiles the kernels."""
        result = function()
        cells[name] = f"{min(measure_seconds(function) for _ in range(2)):.2f}"
        return result

    with tempfile.TemporaryDirectory() as directory:
        log_path = write_log(directory, 1, has_gps=True)
        recording = time_stage("reading", lambda: nir_nav.read_recording(log_path))
        frames = time_stage("front end", lambda: navigator.compute_frames(recording))
        batch = [frames[0].features]
        model_run = time_stage("network", lambda: run_model(model, batch, None, None))
        track = navigator.dead_reckon(frames, model_run.result.outputs)
        fixes = Fixes.from_recording(recording)
        time_stage(
            "smoothing",
            lambda: Smoother(Smoothing(), 50).smooth_velocity(track.velocity, is_last=True),
        )
        fused_track = time_stage(
            "fusion", lambda: navigator.fusion.fuse_track(track, fixes.t, fixes.position)
        )
        time_stage("scores", lambda: score_track(fused_track, recording))
        track_path = Path(directory, "track.csv")
        time_stage("writing", lambda: nir_nav.write_track(fused_track, track_path))
        evaluation = nir_nav.evaluate("lif-walk", recording)
        time_stage("report", lambda: render_evaluation(evaluation, [(fused_track, recording)]))
    print_table("Seconds in each stage, for an hour of 100 Hz CSV", list(cells), [cells.values()])


def benchmark_streaming(options):
    def compute_row(model_name):
        recording = networks.simulate_recording(model_name, 120.0)
        stream = nir_nav.Stream(model_name)
        samples = zip(recording.t.tolist(), recording.dense(stream.channels), strict=True)
        seconds = [
            measure_seconds(lambda sample=sample: stream.push(*sample)) for sample in samples
        ]
        percentiles_us = 1e6 * np.percentile(seconds[WARM_UP_SAMPLE_COUNT:], [50, 99, 99.9])
        return model_name, *(f"{percentile:.0f}" for percentile in percentiles_us)

    print_table(
        "Streaming one 100 Hz sample at a time: microseconds",
        ("model", "median", "99th percentile", "99.9th"),
        map(compute_row, ("lif-walk", "l2mu-imu", "l2mu-rover", "spike-imu")),
    )
