"""The Spike-IMU paper's experiments, on the walks or on a directory of RoNIN sequences.

python benchmarks/spike_imu.py DATA --table 1|2|3|5 [--ronin DIRECTORY]

1: the encoders on sin x + sin 2x.  2: the smoothing filter.  3: the ablations, with error
distributions.  5: operations, modelled energy, size and speed (the paper's V and VI).
"""

import time
from functools import cache

import numpy as np
import torch
from common import parse_arguments, print_table, train_variant

import nir_nav
from nir_nav import Stages
from nir_nav.navigation.estimation.metrics import (
    align_to_truth,
    compute_displacement_error,
    score_track,
)
from nir_nav.navigation.estimation.resampling import interpolate_truth
from nir_nav.navigation.io.loading import read_recordings
from nir_nav.navigation.models.spike_imu import SpikeIMU, SpikeIMUSettings
from nir_nav.nn.torch_state import use_single_thread
from nir_nav.reporting.figures import draw_distributions
from nir_nav.training.optimizer import Soap

FITTING_STEP_COUNT = 1200
PREDICTION_STEP_COUNT = 200
CHUNK_STEP_COUNT = 30  # per update
RADIANS_PER_STEP = 0.1
CURVE_COUNT = 100
TRAINING_CURVE_COUNT = 97
ENCODER_EPOCH_COUNT = 12
ENCODER_SEED_COUNT = 5
ABLATION_ROUND_COUNT = 120


@use_single_thread()
def measure_encoder_errors(encoder, seed):
    """Train to predict the next value. Return the RMSE of fitting and of autoregression."""
    phases = np.random.default_rng(0).uniform(0, 2 * np.pi, CURVE_COUNT)
    steps = np.arange(FITTING_STEP_COUNT + PREDICTION_STEP_COUNT + 1)
    x = RADIANS_PER_STEP * steps[:, None] + phases
    curves = torch.tensor(np.sin(x) + np.sin(2 * x), dtype=torch.float32)[..., None]
    training_curves = curves[: FITTING_STEP_COUNT + 1, :TRAINING_CURVE_COUNT]
    test_curves = curves[:, TRAINING_CURVE_COUNT:]
    torch.manual_seed(seed)
    network = SpikeIMU(
        SpikeIMUSettings(encoder=encoder, local=16, features=24, hidden=(32, 32)), 1, 1, 1.0
    )
    optimizer = Soap(network.named_parameters())
    input_chunks = training_curves[:-1].split(CHUNK_STEP_COUNT)
    target_chunks = training_curves[1:].split(CHUNK_STEP_COUNT)
    for epoch in range(ENCODER_EPOCH_COUNT):
        decay = 1 - epoch / ENCODER_EPOCH_COUNT
        state = None
        for inputs, targets in zip(input_chunks, target_chunks, strict=True):
            output, _, state = network.forward_sequence(inputs, state)
            network.zero_grad()
            (output - targets).square().mean().backward()
            optimizer.update_parameters(
                lambda name, decay=decay: decay * (0.01 if "encoder" in name else 0.005)
            )
    with torch.no_grad():
        fitted, _, state = network.forward_sequence(test_curves[:FITTING_STEP_COUNT])
        predicted = [fitted[-1]]
        for _ in range(PREDICTION_STEP_COUNT - 1):
            output, state = network(predicted[-1], state)
            predicted.append(output)
    errors = (
        fitted - test_curves[1 : FITTING_STEP_COUNT + 1],
        torch.stack(predicted) - test_curves[FITTING_STEP_COUNT:-1],
    )
    return [float(error.square().mean(0).sqrt().mean()) for error in errors]


def print_encoder_table(options, datasets):
    def compute_row(encoder):
        errors = np.array(
            [measure_encoder_errors(encoder, seed) for seed in range(ENCODER_SEED_COUNT)]
        )
        return encoder, *(f"{column.mean():.3f} ± {column.std(ddof=1):.3f}" for column in errors.T)

    print_table(
        f"Table I: RMSE on three unseen curves, mean and deviation over {ENCODER_SEED_COUNT} seeds",
        ("encoder", "fitting", "prediction"),
        map(compute_row, ("tffse", "linear", "conv")),
    )


def print_smoothing_table(options, datasets):
    def compute_row(name):
        evaluations = (
            nir_nav.evaluate(
                "spike-imu", datasets[name], stages=Stages(smooth=smooth), align=name == "loops"
            )
            for smooth in (False, True)
        )
        return name, *(evaluation.mean.velocity_error for evaluation in evaluations)

    print_table(
        "Table II: velocity error (m/s)",
        ("recordings", "before the filter", "after"),
        map(compute_row, datasets),
    )


def print_ablation_tables(options, datasets):
    def train_ablation(name, changes):
        schedule = {
            "training.rounds": ABLATION_ROUND_COUNT,
            "training.fit_fusion": [],
            # A short run needs higher learning rates.
            "training.learning_rate": 0.01,
            "training.encoder_learning_rate": 0.016,
        }
        output_directory = options.runs / f"spike-imu-{name}"
        return train_variant(
            "spike-imu", changes | schedule, options.data / "walks", output_directory
        )

    integer_model = train_ablation("integer", {})
    binary_model = train_ablation("binary", {"network.levels": 1, "network.dynamic": False})
    configurations = {
        "ronin-tcn": ("ronin-tcn", Stages()),
        "ronin-tcn with RAA and AMSF": ("ronin-tcn", Stages(rotations=2, smooth=True)),
        "spike-imu": ("spike-imu", Stages()),
        "no AMSF": ("spike-imu", Stages(smooth=False)),
        "no RAA": ("spike-imu", Stages(rotations=1)),
        f"integer, {ABLATION_ROUND_COUNT} rounds": (integer_model, Stages()),
        f"binary, {ABLATION_ROUND_COUNT} rounds": (binary_model, Stages()),
    }
    metrics = ("ATE (m)", "RTE 30 s (m)", "1 s error (m)", "velocity error (m/s)")
    for name, recordings in datasets.items():
        align = name == "loops"
        errors_by_label = {  # each (recordings, metrics)
            label: np.array(
                [compute_errors(model, stages, recording, align) for recording in recordings]
            )
            for label, (model, stages) in configurations.items()
        }
        print_table(
            f"Table III: {name}",
            ("model", *metrics),
            ((label, *errors.mean(axis=0).tolist()) for label, errors in errors_by_label.items()),
        )
        samples = {
            metric: {label: errors[:, index] for label, errors in errors_by_label.items()}
            for index, metric in enumerate(metrics)
        }
        draw_distributions(samples).savefig(options.runs / f"spike-imu-{name}.png", dpi=130)


@cache
def resolve_model(model):
    """Return a zoo name unchanged, and convert a checkpoint path only once."""
    return model if isinstance(model, str) else nir_nav.convert(model)


def compute_errors(model, stages, recording, align):
    track = nir_nav.run(resolve_model(model), recording, stages=stages)
    scores = score_track(track, recording, align=align)
    truth = interpolate_truth(recording, track.t)
    position = align_to_truth(track.position, truth)[0] if align else track.position
    return (
        scores.ate,
        compute_displacement_error(track.t, position - truth, 30.0),
        scores.error_1s,
        scores.velocity_error,
    )


def print_cost_table(options, datasets):
    recordings = next(iter(datasets.values()))
    baseline_watts = nir_nav.evaluate("ronin-tcn", recordings).workload.modelled_watts

    def compute_row(model_name):
        workload = nir_nav.evaluate(model_name, recordings).workload
        start_time = time.perf_counter()
        step_count = len(nir_nav.run(model_name, recordings[0]).t)
        throughput = step_count / (time.perf_counter() - start_time)
        counts = (
            workload.parameters,
            workload.operations.multiply_accumulates,
            workload.operations.accumulates,
        )
        return (
            model_name,
            *(f"{count:,.0f}" for count in counts),
            workload.activation_sparsity,
            f"{workload.modelled_watts * 1e6:.3g}",
            f"{baseline_watts / workload.modelled_watts:.3g}",
            f"{throughput:,.0f}",
        )

    print_table(
        "Tables V and VI: one pass of one step; energy with every rotation and stage",
        (
            "model",
            "parameters",
            "MACs",
            "ACs",
            "sparsity",
            "uJ a second of data",
            "x less than the TCN",
            "steps a second",
        ),
        map(compute_row, ("ronin-tcn", "spike-imu", "lif-walk", "l2mu-imu")),
    )


TABLES = {
    "1": print_encoder_table,
    "2": print_smoothing_table,
    "3": print_ablation_tables,
    "5": print_cost_table,
}


def run_benchmarks():
    options = parse_arguments(
        __doc__,
        table={"nargs": "+", "choices": TABLES, "default": TABLES},
        ronin={"help": "score on the RoNIN sequences in this directory instead"},
    )
    directories = (
        {"RoNIN": options.ronin}
        if options.ronin
        else {name: options.data / "walks" / name for name in ("test", "loops")}
    )
    datasets = {name: read_recordings(directory) for name, directory in directories.items()}
    for table in options.table:
        TABLES[table](options, datasets)


if __name__ == "__main__":
    run_benchmarks()
