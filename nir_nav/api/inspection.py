"""`inspect`, for a model and for a log."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from nir_nav import resources
from nir_nav.api.inputs import Inputs, load_model_and_inputs
from nir_nav.api.models import ModelLike, TargetLike, get_navigator, load_model
from nir_nav.deployment.inspection import Inspection, inspect_model
from nir_nav.files import PathLike, output_transaction, write_json
from nir_nav.frontends.nir.dialects import create_dialect
from nir_nav.navigation.estimation.navigator import Navigator
from nir_nav.navigation.io.loading import read_recording
from nir_nav.navigation.io.recording import Recording
from nir_nav.navigation.log_summary import LogInfo, summarize_log
from nir_nav.series import SequenceBatch
from nir_nav.tasks.protocol import join_batches


def inspect(
    model: ModelLike,
    *,
    target: TargetLike = None,
    dt: float | None = None,
    input_shape: Sequence[int] | None = None,
    dialect: str | None = None,
    reset: str | None = None,
    dialect_options: Mapping[str, Any] | None = None,
    input: Inputs | None = None,
    json: PathLike | None = None,
) -> Inspection:
    """Describe a model's graph, and its placement, cost and rule violations on `target`.

    With `input`, firing is measured on it, and a graph without scales is calibrated on it.
    """
    with output_transaction(json):
        loaded, inputs = load_model_and_inputs(
            model,
            input,
            dt,
            input_shape,
            target,
            dialect=create_dialect(dialect, reset, dialect_options),
        )
        navigator = get_navigator(loaded)
        simulate_input = partial(_simulate_input, navigator) if navigator else None
        inspection = inspect_model(loaded, join_batches(inputs), simulate_input)
        if json is not None:
            write_json(json, inspection)
        return inspection


def inspect_log(log: PathLike | Recording, *, json: PathLike | None = None) -> LogInfo:
    """Describe a log's clock and channels, and which pretrained models can run on it."""
    with output_transaction(json):
        recording = log if isinstance(log, Recording) else read_recording(log)
        front_ends = {
            name: navigator.front_end
            for name, directory in resources.list_pretrained_models().items()
            if (directory / resources.GRAPH_FILE_NAME).exists()
            and (navigator := get_navigator(load_model(name)))
        }
        info = summarize_log(recording, front_ends)
        if json is not None:
            write_json(json, info)
        return info


def _simulate_input(navigator: Navigator) -> SequenceBatch:
    from nir_nav.navigation.io.simulator import simulate_rover, simulate_walker

    recording = simulate_rover() if navigator.front_end.kind == "wheeled" else simulate_walker()
    return [navigator.compute_frames(recording)[0].features]
