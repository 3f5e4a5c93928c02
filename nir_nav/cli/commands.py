"""The commands. Each is a thin call into the function of the same name in `nir_nav`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import nir_nav
from nir_nav.choices import Stages
from nir_nav.cli import summaries
from nir_nav.cli.data_set_summaries import show_data_set_evaluation
from nir_nav.cli.options import (
    Backend,
    Columns,
    DialectOption,
    DialectOptions,
    Format,
    Gps,
    GpsNoise,
    InputShape,
    Json,
    MappingFile,
    Model,
    OptionalBackend,
    OptionalPrecision,
    Orientation,
    PrecisionOption,
    QuantizationTolerance,
    ReadoutOption,
    Report,
    Reset,
    Rotations,
    Smooth,
    Target,
    TimeStep,
    Units,
    create_logs,
    parse_dialect_options,
    parse_shape,
)
from nir_nav.cli.terminal import print_line
from nir_nav.cli.training_commands import run_train_command, run_tune_command
from nir_nav.errors import NirnavError

app = typer.Typer(
    help="Spiking navigation models from Norse, through NIR, to Lava, verified spike by spike.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class VerificationFailedError(Exception):
    """The only cause of exit status 1. The verdict has been printed."""


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_line(f"nirnav {version('nirnav')}")
        raise typer.Exit


@app.callback()
def accept_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


@app.command("demo")
def run_demo_command(
    out: Annotated[Path, Option("--out", "-o", help="The directory to write.")] = Path(
        "nirnav-demo"
    ),
) -> None:
    """Take lif-walk through NIR to Lava on a simulated walk, and write the report."""
    result = nir_nav.demo(out, progress=True)
    summaries.show_verification(result)
    print_line(
        f"Open {out / 'report.html'}; the graph, the simulated walk and its track are beside it."
    )
    if not result.passed:
        raise VerificationFailedError


app.command("train")(run_train_command)
app.command("tune")(run_tune_command)


@app.command("convert")
def run_convert_command(
    model: Model,
    out: Annotated[Path, Option("--out", "-o", help="The .nir file to write.")],
    dt: TimeStep = None,
    input_shape: InputShape = None,
    dialect: DialectOption = None,
    reset: Reset = None,
    dialect_options: DialectOptions = None,
    calibrate: Annotated[
        Path | None,
        Option(help="Input or a data set on which to choose and store fixed-point scales."),
    ] = None,
    readout: ReadoutOption = None,
    target: Target = None,
    quantization_tolerance: QuantizationTolerance = None,
) -> None:
    """Export a model to a .nir file, checking that the graph does what the module does."""
    program = nir_nav.convert(
        model,
        out,
        dt=dt,
        input_shape=parse_shape(input_shape),
        dialect=dialect,
        reset=reset,
        dialect_options=parse_dialect_options(dialect_options),
        calibrate=calibrate,
        readout=readout,
        target=target,
        quantization_tolerance=quantization_tolerance,
        progress=True,
    ).program
    neuron_count = sum(population.size for population in program.populations)
    print_line(
        f"Wrote {out}: {len(program.populations)} populations, {neuron_count:,} neurons, dt "
        f"{program.dt:g} s"
    )


@app.command("run")
def run_model_command(
    model: Model,
    input: Annotated[
        Path,
        Argument(metavar="INPUT", help="A recording, a .npy array (steps, inputs), or a data set."),
    ],
    out: Annotated[
        Path,
        Option(
            "--out", "-o", help="A .csv, .tum, .gpx or .geojson; for an array, a .npy; or a .npz."
        ),
    ],
    backend: OptionalBackend = None,
    precision: OptionalPrecision = None,
    target: Target = None,
    dt: TimeStep = None,
    input_shape: InputShape = None,
    dialect: DialectOption = None,
    reset: Reset = None,
    dialect_options: DialectOptions = None,
    rotations: Rotations = None,
    smooth: Smooth = None,
    gps: Gps = None,
    gps_noise: GpsNoise = None,
    orientation: Orientation = None,
    quantization_tolerance: QuantizationTolerance = None,
    plot: Annotated[Path | None, Option(help="Draw the track in this .png, .svg or .pdf.")] = None,
    report: Report = None,
    readout: ReadoutOption = None,
    record: Annotated[
        str | None,
        Option(metavar="spikes,voltages", help="Also write these, of every neuron, to the .npz."),
    ] = None,
    format: Format = None,
    columns: Columns = None,
    units: Units = None,
    mapping: MappingFile = None,
) -> None:
    """Run a model, and write its track or its output."""
    result = nir_nav.run(
        model,
        create_logs([input], format, columns, units, mapping)[0],
        out,
        backend=backend,
        precision=precision,
        target=target,
        dt=dt,
        input_shape=parse_shape(input_shape),
        dialect=dialect,
        reset=reset,
        dialect_options=parse_dialect_options(dialect_options),
        stages=Stages(rotations, smooth, gps, gps_noise, orientation),
        quantization_tolerance=quantization_tolerance,
        plot=plot,
        report=report,
        readout=readout,
        record=record,
        progress=True,
    )
    summaries.show_run(result, out)


@app.command("verify")
def run_verify_command(
    model: Model,
    input: Annotated[
        list[Path],
        Argument(
            metavar="INPUT...", help="Recordings, directories of them, .npy arrays, or a data set."
        ),
    ],
    backend: Backend = "lava-sim",
    precision: PrecisionOption = "fixed",
    target: Target = None,
    dt: TimeStep = None,
    input_shape: InputShape = None,
    dialect: DialectOption = None,
    reset: Reset = None,
    dialect_options: DialectOptions = None,
    deployed: Annotated[Path | None, Option(help="Check this .nir file against MODEL.")] = None,
    expected: Annotated[
        list[Path] | None,
        Option(help="The .npy output that another framework computed; once for each input."),
    ] = None,
    readout: ReadoutOption = None,
    spike_tolerance: Annotated[
        float, Option(help="The fraction of a population's spikes that may differ.")
    ] = 0.0,
    output_tolerance: Annotated[
        float, Option(help="How far an output may differ, in model units.")
    ] = 0.0,
    quantization_tolerance: QuantizationTolerance = None,
    report: Report = None,
    json: Json = None,
    junit: Annotated[Path | None, Option(help="Write the checks as JUnit XML.")] = None,
    format: Format = None,
    columns: Columns = None,
    units: Units = None,
    mapping: MappingFile = None,
) -> None:
    """Check each link from the model's source to a back end. Exits 1 if one fails."""
    result = nir_nav.verify(
        model,
        create_logs(input, format, columns, units, mapping),
        backend=backend,
        precision=precision,
        target=target,
        dt=dt,
        input_shape=parse_shape(input_shape),
        dialect=dialect,
        reset=reset,
        dialect_options=parse_dialect_options(dialect_options),
        deployed=deployed,
        expected=expected or None,
        readout=readout,
        spike_tolerance=spike_tolerance,
        output_tolerance=output_tolerance,
        quantization_tolerance=quantization_tolerance,
        report=report,
        json=json,
        junit=junit,
        progress=True,
    )
    summaries.show_verification(result)
    if not result.passed:
        raise VerificationFailedError


@app.command("eval")
def run_eval_command(
    model: Model,
    data: Annotated[
        list[Path],
        Argument(
            metavar="DATA...", help="A data set with labels or targets; or recordings with truth."
        ),
    ],
    backend: OptionalBackend = None,
    precision: OptionalPrecision = None,
    target: Target = None,
    dt: TimeStep = None,
    input_shape: InputShape = None,
    dialect: DialectOption = None,
    reset: Reset = None,
    dialect_options: DialectOptions = None,
    rotations: Rotations = None,
    smooth: Smooth = None,
    gps: Gps = None,
    gps_noise: GpsNoise = None,
    orientation: Orientation = None,
    readout: ReadoutOption = None,
    gps_rate: Annotated[
        float | None,
        Option(metavar="HZ", help="Add synthetic GPS, with 1.5 m of noise unless given."),
    ] = None,
    gps_outages: Annotated[int, Option(help="Synthetic outages in each recording.")] = 0,
    gps_outage_length: Annotated[float, Option(metavar="SECONDS")] = 20.0,
    gps_seed: int = 0,
    align: Annotated[
        bool, Option("--align", help="The truth has its own frame: rotate each track to fit it.")
    ] = False,
    quantization_tolerance: QuantizationTolerance = None,
    report: Report = None,
    json: Json = None,
    format: Format = None,
    columns: Columns = None,
    units: Units = None,
    mapping: MappingFile = None,
) -> None:
    """Score a model's predictions or tracks against the truth, and count what it costs."""
    if gps_rate is None and (gps_outages or gps_seed):
        raise NirnavError("--gps-outages and --gps-seed are for synthetic GPS; add --gps-rate")
    noise = nir_nav.SyntheticGps.noise if gps_noise is None else gps_noise
    result = nir_nav.evaluate(
        model,
        create_logs(data, format, columns, units, mapping),
        backend=backend,
        precision=precision,
        target=target,
        dt=dt,
        input_shape=parse_shape(input_shape),
        dialect=dialect,
        reset=reset,
        dialect_options=parse_dialect_options(dialect_options),
        stages=Stages(rotations, smooth, gps, gps_noise, orientation),
        gps=None
        if gps_rate is None
        else nir_nav.SyntheticGps(gps_rate, noise, gps_outages, gps_outage_length, gps_seed),
        readout=readout,
        align=align,
        quantization_tolerance=quantization_tolerance,
        report=report,
        json=json,
        progress=True,
    )
    if isinstance(result, nir_nav.DataSetEvaluation):
        show_data_set_evaluation(result)
    else:
        summaries.show_evaluation(result)


@app.command("inspect")
def run_inspect_command(
    model: Annotated[
        str, Argument(metavar="MODEL|LOG", help="A model, as for `run`, or a recording.")
    ],
    target: Target = None,
    dt: TimeStep = None,
    input_shape: InputShape = None,
    dialect: DialectOption = None,
    reset: Reset = None,
    dialect_options: DialectOptions = None,
    input: Annotated[
        Path | None, Option(help="Sample input on which to measure firing and overflow.")
    ] = None,
    json: Json = None,
    format: Format = None,
    columns: Columns = None,
    units: Units = None,
    mapping: MappingFile = None,
) -> None:
    """Show a model's graph, placement, costs and broken design rules; or what was read of a log."""
    from nir_nav.navigation.io.readers import detect_format

    [log] = create_logs([input or Path(model)], format, columns, units, mapping)
    if input is None and (format or columns or units or mapping or detect_format(Path(model))):
        summaries.show_log(nir_nav.inspect_log(log, json=json))
        return
    shape = parse_shape(input_shape)
    result = nir_nav.inspect(
        model,
        target=target,
        dt=dt,
        input_shape=shape,
        dialect=dialect,
        reset=reset,
        dialect_options=parse_dialect_options(dialect_options),
        input=input and log,
        json=json,
    )
    summaries.show_inspection(result)
