"""The L2MU paper's two use cases, each compared with the same filter without its network.

python benchmarks/l2mu.py DATA [--variants]
"""

from dataclasses import replace

import numpy as np
from common import parse_arguments, print_table, train_variant

import nir_nav
from nir_nav import Stages, SyntheticGps
from nir_nav.api.training import load_recipe
from nir_nav.navigation.estimation.metrics import average_scores, score_track
from nir_nav.navigation.io.loading import read_recordings
from nir_nav.navigation.training.fusion_fitting import fit_fusion

TIMING_ROUND_COUNT = 300
GPS_SEEDS = range(5)
GPS_MODES = ("switch", "kalman")  # the paper's scheme, and the default


def create_baseline_scorer(model_name, tuning_recordings):
    """Return a function that scores the model's filter, fitted as in training, on zero outputs."""
    recipe = load_recipe(model_name)

    def compute_frames_and_zeros(recording):
        [frames] = recipe.compute_frames(recording)
        return [frames], [np.zeros((len(frames.features), recipe.front_end.output_size))]

    tuning_tracks = [
        recipe.dead_reckon(*compute_frames_and_zeros(recording)) for recording in tuning_recordings
    ]
    fusion = fit_fusion(
        recipe.fusion,
        recipe.training.fit_fusion,
        tuning_tracks,
        tuning_recordings,
        is_carried=recipe.is_carried,
    )
    navigator = recipe.navigator.model_copy(update={"fusion": fusion})

    def score_recording(recording):
        track = navigator.compute_track(recording, *compute_frames_and_zeros(recording))
        return score_track(track, recording)

    return lambda recordings: average_scores(list(map(score_recording, recordings)))


def generate_walker_rows(walks_directory):
    validation = read_recordings(walks_directory / "val")
    score_baseline = create_baseline_scorer(
        "l2mu-imu", [SyntheticGps().add_fixes(recording) for recording in validation]
    )
    for split_name in ("test", "loops"):
        recordings = read_recordings(walks_directory / split_name)
        errors = []
        for gps in (SyntheticGps(seed=seed) for seed in GPS_SEEDS):
            evaluation = nir_nav.evaluate("l2mu-imu", recordings, gps=gps)
            baseline = score_baseline([gps.add_fixes(recording) for recording in recordings])
            columns = (evaluation.held_gps, baseline, evaluation.mean)
            errors.append([scores.position_mean for scores in columns])
        max_model_error = max(model_error for _, _, model_error in errors)
        yield split_name, *np.mean(errors, axis=0).tolist(), max_model_error


def generate_rover_rows(nclt_directory):
    score_baseline = create_baseline_scorer("l2mu-rover", read_recordings(nclt_directory / "train"))
    for recording in read_recordings(nclt_directory / "test"):
        default = nir_nav.evaluate("l2mu-rover", recording)
        switched = nir_nav.evaluate("l2mu-rover", recording, stages=Stages(gps="switch"))
        columns = (default.held_gps, score_baseline([recording]), switched.mean, default.mean)
        date = recording.name[-14:-4]  # the name ends in YYYY-MM-DD.csv
        yield date, *(scores.position_rmse for scores in columns)


def generate_timing_rows(options):
    walks_directory = options.data / "walks"
    for timing in ("pipelined", "paper"):
        changes = {
            "network.timing": timing,
            "training.rounds": TIMING_ROUND_COUNT,
            "training.fit_fusion": [],
        }
        output_directory = options.runs / f"l2mu-imu-{timing}"
        model = train_variant("l2mu-imu", changes, walks_directory, output_directory)
        test_scores = nir_nav.evaluate(model, walks_directory / "test").mean
        loop_scores = nir_nav.evaluate(model, walks_directory / "loops").mean
        yield timing, test_scores.error_1s, loop_scores.ate


def generate_rover_variant_rows(options):
    nclt_directory = options.data / "nclt"
    for label, changes in (
        ("imu+wheels, pipelined", None),
        ("imu+wheels, the paper's timing", {"network.timing": "paper"}),
        ("imu, pipelined", {"front_end.sensors": "imu"}),
    ):
        model = "l2mu-rover"
        if changes:
            output_directory = options.runs / f"l2mu-rover-{'-'.join(changes.values())}"
            model = train_variant(model, changes, nclt_directory / "train", output_directory)
        errors = []
        for gps_mode in GPS_MODES:
            stages = Stages(gps=gps_mode)
            evaluation = nir_nav.evaluate(model, nclt_directory / "test", stages=stages)
            errors += [scores.position_rmse for scores in evaluation.recordings.values()]
        yield label, *errors


def simulate_drive(seed):
    gps = SyntheticGps(outages=3, outage_length=60, seed=seed)
    return replace(nir_nav.simulate_rover(600.0, seed=seed, rate=8, gps=gps), name=f"drive {seed}")


def generate_sensor_set_rows(options):
    calibration = {
        "front_end.wheel_scale": 1.0,
        "front_end.wheel_base": 0.5,
        "front_end.yaw_offset": 0.0,
    }
    for sensors in ("imu", "imu+wheels", "imu+wheels+gyro"):
        changes = calibration | {
            "front_end.sensors": sensors,
            "training.rounds": 40,
            "fusion.gps_latency": 0.0,
        }
        training_drives = [simulate_drive(seed) for seed in range(6)]
        output_directory = options.runs / f"simulated-{sensors}"
        model = train_variant("l2mu-rover", changes, training_drives, output_directory)
        test_drives = [simulate_drive(seed) for seed in range(100, 104)]
        errors = [
            nir_nav.evaluate(model, test_drives, stages=Stages(gps=gps_mode)).mean.position_rmse
            for gps_mode in GPS_MODES
        ]
        yield sensors, *errors


def run_benchmarks():
    options = parse_arguments(
        __doc__, variants={"action": "store_true", "help": "train the other timing and sensor sets"}
    )
    print_table(
        f"l2mu-imu: mean position error (m) with 1 Hz GPS of 1.5 m noise, over {len(GPS_SEEDS)} "
        f"seeds",
        ("walks", "held GPS", "filter, no network", "l2mu-imu", "its worst seed"),
        generate_walker_rows(options.data / "walks"),
    )
    print_table(
        "l2mu-rover: position RMSE (m)",
        ("session", "held GPS", "filter, no network", "the paper's scheme", "default"),
        generate_rover_rows(options.data / "nclt"),
    )
    if options.variants:
        print_table(
            f"l2mu-imu without GPS, {TIMING_ROUND_COUNT} rounds each",
            ("timing", "test: 1 s error (m)", "loops: ATE (m)"),
            generate_timing_rows(options),
        )
        headers = [
            f"{scheme} {date}" for scheme in ("switch", "default") for date in ("01-10", "04-05")
        ]
        print_table(
            "l2mu-rover: position RMSE (m)",
            ("variant", *headers),
            generate_rover_variant_rows(options),
        )
        print_table(
            "Simulated drives: position RMSE (m)",
            ("sensors", "switch", "default"),
            generate_sensor_set_rows(options),
        )


if __name__ == "__main__":
    run_benchmarks()
