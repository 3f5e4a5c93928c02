"""The commands that train a navigation network."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import nir_nav
from nir_nav.cli.options import (
    Columns,
    Data,
    Format,
    MappingFile,
    RecipeName,
    Rounds,
    Units,
    create_logs,
)
from nir_nav.cli.terminal import print_line


def run_train_command(
    data: Data,
    out: Annotated[
        Path, Option("--out", "-o", help="The run's directory. A run that is in it is resumed.")
    ],
    recipe: Annotated[
        str | None, Argument(metavar="RECIPE", help="A zoo name or a TOML file.")
    ] = None,
    start_from: Annotated[
        str | None,
        Option("--from", metavar="MODEL", help="Fine-tune this zoo model or checkpoint."),
    ] = None,
    rounds: Rounds = None,
    device: Annotated[str, Option(help="For spike-imu and ronin-tcn, such as cuda.")] = "cpu",
    format: Format = None,
    columns: Columns = None,
    units: Units = None,
    mapping: MappingFile = None,
) -> None:
    """Train a network; a LIF or L2MU one in the chip's integer arithmetic."""
    best_path = nir_nav.train(
        recipe,
        create_logs([data], format, columns, units, mapping)[0],
        out,
        start_from=start_from,
        rounds=rounds,
        device=device,
        progress=True,
    )
    print_line(f"Wrote {best_path}")


def run_tune_command(
    recipe: RecipeName,
    data: Data,
    out: Annotated[
        Path,
        Option(
            "--out", "-o", help="The directory for the study, which is resumed, and its results."
        ),
    ],
    trials: Annotated[int, Option(help="In the whole study.")] = 30,
    rounds: Rounds = None,
    storage: Annotated[
        str | None, Option(metavar="URL", help="A database in which workers share the study.")
    ] = None,
    format: Format = None,
    columns: Columns = None,
    units: Units = None,
    mapping: MappingFile = None,
) -> None:
    """Search a recipe's sizes, decays and thresholds."""
    best_path = nir_nav.tune(
        recipe,
        create_logs([data], format, columns, units, mapping)[0],
        out,
        trials=trials,
        rounds=rounds,
        storage=storage,
        progress=True,
    )
    print_line(f"Wrote {best_path}")
