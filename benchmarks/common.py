"""Shared by the benchmarks: argument parsing, table output, timing and recipe variants."""

import argparse
import time
from pathlib import Path

import nir_nav
from nir_nav.api.training import load_recipe


def parse_arguments(description, **extra_options):
    """extra_options: by option name, the keyword arguments of `add_argument`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the directory that contains walks/ and nclt/")
    parser.add_argument(
        "--runs", type=Path, default=Path("runs"), help="the output directory for trained variants"
    )
    for name, keywords in extra_options.items():
        parser.add_argument(f"--{name}", **keywords)
    return parser.parse_args()


def print_table(title, headers, rows):
    """Print a Markdown table row by row, because computing a row may take minutes."""
    print(f"\n{title}\n\n| " + " | ".join(headers) + " |\n|" + "---|" * len(headers), flush=True)
    for row in rows:
        cells = (f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |", flush=True)


def measure_seconds(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def train_variant(model_name, changes, data, output_directory):
    """Return the checkpoint path of a zoo recipe with `changes`. A finished run is not repeated."""
    recipe = load_recipe(model_name).apply_changes(changes)
    return nir_nav.train(recipe, data, output_directory, progress=True)
