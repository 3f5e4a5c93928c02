"""The errors of correct conversions, from which the quantization link's default bounds are set.

python benchmarks/quantization_bounds.py DATA
"""

import sys
from pathlib import Path

import numpy as np
from common import parse_arguments, print_table

from nir_nav import Deployable
from nir_nav.api.inputs import prepare_input, read_inputs
from nir_nav.api.models import load_model
from nir_nav.artifact.metadata import Metadata
from nir_nav.deployment.compilation import quantize_model
from nir_nav.verification.quantization import assess_quantization

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from graphs import DT
from random_graphs import RandomGraph, merge_graphs

FIRST_SEED = 1000  # the tests use lower seeds
WALK_DIRECTORIES = ("walks/val", "malls/val", "outdoor/val")


def generate_random_cases(graph_count, step_count):
    for seed in range(FIRST_SEED, FIRST_SEED + graph_count):
        graph, delayed_edges, inputs, _, _ = merge_graphs([RandomGraph(seed)])
        if step_count > len(inputs):
            inputs = np.random.default_rng(seed).choice(inputs, step_count)
        yield load_model(Deployable(graph, Metadata(dt=DT, delayed_edges=delayed_edges))), [inputs]


def generate_zoo_cases(model_name, data_directory):
    model = load_model(model_name)
    directories = ["nclt/train"] if model_name == "l2mu-rover" else WALK_DIRECTORIES
    paths = [data_directory / directory for directory in directories]
    for raw_input in read_inputs(paths, read_truth=False):
        yield model, prepare_input(model, raw_input).batch


def summarize_cases(label, cases):
    errors = []
    losses = []
    failure_count = 0
    for model, batch in cases:
        result = assess_quantization(model.float_program, quantize_model(model, batch), batch, None)
        errors.append(max(result.cost.population_errors.values()))
        losses.append(result.cost.output_loss)
        failure_count += bool(result.failure)
    cells = (f"{np.median(values):.2%}, {max(values):.2%}" for values in (errors, losses))
    return label, len(errors), *cells, failure_count


def generate_rows(data_directory):
    yield summarize_cases("random graphs, 40 steps", generate_random_cases(1000, 40))
    yield summarize_cases("random graphs, 1,000 steps", generate_random_cases(300, 1000))
    for model_name in ("lif-walk", "l2mu-imu", "spike-imu", "l2mu-rover"):
        yield summarize_cases(model_name, generate_zoo_cases(model_name, data_directory))


if __name__ == "__main__":
    print_table(
        "Median and largest",
        ("", "runs", "population error", "end-to-end loss", "failed"),
        generate_rows(parse_arguments(__doc__).data),
    )
