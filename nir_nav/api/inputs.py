"""Loading an INPUT argument: recordings for a navigation model; arrays or a data set for any."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import mul
from pathlib import Path
from typing import Any

import nir
import numpy as np

from nir_nav.api.models import LOGGER, ModelLike, TargetLike, get_navigator, load_model
from nir_nav.arrays import Array, Floats
from nir_nav.choices import Readout
from nir_nav.errors import DataError
from nir_nav.files import PathLike
from nir_nav.frontends.nir.dialects import Dialect
from nir_nav.frontends.nir.nodes import Shape
from nir_nav.model import Model
from nir_nav.navigation.io.loading import get_reading, read_recordings, register_inputs
from nir_nav.navigation.io.readers import detect_format
from nir_nav.navigation.io.recording import CHANNELS, SENSORS, Recording
from nir_nav.navigation.task import NavigationTask
from nir_nav.progress import create_progress
from nir_nav.tasks import data_files
from nir_nav.tasks.arrays import ArrayTask
from nir_nav.tasks.data_iterables import is_iterable_data_set, read_iterable
from nir_nav.tasks.data_set import DataSet, convert_to_steps
from nir_nav.tasks.protocol import PreparedInput, make_names_distinct
from nir_nav.tasks.readout import choose_readout
from nir_nav.tasks.supervised import PreparedDataSet, ReadoutTask, prepare_data_set

type InputLike = PathLike | Recording | Array | Mapping[str, Any] | Iterable[Any]
type Inputs = InputLike | Sequence[InputLike]


@dataclass(frozen=True, eq=False)
class RawInput:
    """data: a recording, a data set, or (steps, *shape) in model units."""

    name: str
    data: Recording | DataSet | Floats

    @property
    def step_shape(self) -> Shape | None:
        """None for a recording."""
        if isinstance(self.data, DataSet):
            return self.data.inputs.step_shape or (1,)
        return None if isinstance(self.data, Recording) else self.data.shape[1:] or (1,)


def read_inputs(inputs: Inputs, *, read_truth: bool, progress: bool = False) -> list[RawInput]:
    """A directory stands for the recordings in it, or else is a data set of its .npy files."""
    raw_inputs = []
    items = _list_items(inputs)
    for item in items:
        if isinstance(item, Recording):
            raw_inputs.append(RawInput(item.name, item))
        elif is_data_set(item):
            if len(items) > 1:
                name = os.fspath(item) if isinstance(item, str | os.PathLike) else "one input"
                raise DataError(
                    f"{name} is a data set, which must be the only input; join the samples into "
                    f"one, or run the command for each"
                )
            data_set = _read_data_set(item, read_truth, progress)
            raw_inputs.append(RawInput(data_set.name, data_set))
        elif not isinstance(item, str | os.PathLike):
            raw_inputs.append(RawInput("the array", convert_to_steps("the array", item)))
        elif _is_array_path(item):
            register_inputs(item)
            name = os.fspath(item)
            raw_inputs.append(
                RawInput(name, convert_to_steps(name, data_files.load_npy(Path(item))))
            )
        else:
            recordings = read_recordings(item, CHANNELS if read_truth else SENSORS)
            raw_inputs += [RawInput(recording.name, recording) for recording in recordings]
    if not raw_inputs:
        raise DataError("no input was given; name a recording, an array or a data set")
    return raw_inputs


def is_data_set(item: Any) -> bool:
    if not isinstance(item, str | os.PathLike):
        return not isinstance(item, Recording) and is_iterable_data_set(item)
    path = Path(item)
    if not path.is_dir():
        return path.suffix.lower() == ".npz"
    has_recordings = get_reading(item).format or any(map(detect_format, [path, *path.iterdir()]))
    return not has_recordings and data_files.has_sample_files(path)


def _read_data_set(item: Any, read_truth: bool, progress: bool) -> DataSet:
    with create_progress(progress) as display:
        bar = display.progress.add_task("reading samples", total=None)
        sample_count = 0

        def on_samples(count: int) -> None:
            nonlocal sample_count
            sample_count += count
            display.progress.update(bar, description=f"reading sample {sample_count:,}")

        if isinstance(item, Mapping):
            data_set = data_files.read_mapping(item, on_samples)
        elif not isinstance(item, str | os.PathLike):
            data_set = read_iterable(item, on_samples, read_truth=read_truth)
        elif Path(item).is_dir():
            data_set = data_files.read_directory(Path(item), on_samples)
        else:
            data_set = data_files.read_npz(Path(item), on_samples)
    return data_set if read_truth else replace(data_set, labels=None, targets=None)


def read_arrays(inputs: Inputs) -> dict[str, Floats]:
    """Return the arrays by distinct names, in the order given."""
    for item in _list_items(inputs):
        is_other_file = isinstance(item, str | os.PathLike) and not _is_array_path(item)
        if is_other_file or isinstance(item, Recording) or is_data_set(item):
            raise DataError(f"{item} is not a .npy array; save the outputs with numpy.save")
    raw_inputs = read_inputs(inputs, read_truth=False)
    names = make_names_distinct([raw.name for raw in raw_inputs])
    return {name: np.asarray(raw.data) for name, raw in zip(names, raw_inputs, strict=True)}


def prepare_input(model: Model, raw: RawInput, readout: Readout | None = None) -> PreparedInput:
    """Select the task by the kind of input, and check that the model can take it.

    readout: replaces the one that the model stores.
    """
    navigator = get_navigator(model)
    input_size = navigator.front_end.input_size if navigator else model.float_program.input_size
    if isinstance(raw.data, Recording):
        if navigator is None:
            raise DataError(
                f"{model.name} is a bare network with no front end, so it cannot take the "
                f"recording {raw.name}; give a .npy array of shape (steps, {input_size})"
            )
        if readout is not None:
            raise DataError(f"{raw.name} is a recording, which gives a track; leave out --readout")
        return NavigationTask(navigator).prepare_input(raw.name, raw.data)
    choice = choose_readout(
        readout,
        model.artifact.metadata.readout if model.artifact else None,
        is_spiking=bool(model.artifact and model.float_program.spiking_outputs.all()),
    )
    if isinstance(raw.data, DataSet):
        store = raw.data.inputs
        if math.prod(store.step_shape) != input_size:
            shape = (len(store), int(store.lengths.max()), *store.step_shape)
            raise DataError(
                f"the inputs of {raw.name} have shape {shape} but {model.name} takes (samples, "
                f"steps, {input_size}); put the sample first and time second"
            )
        _check_axis_order(model, raw.name, store.step_shape)
        has_truth = raw.data.labels is not None or raw.data.targets is not None
        output_size = model.float_program.output_size if has_truth else 0
        return prepare_data_set(raw.data, choice, model.name, output_size)
    if math.prod(raw.data.shape[1:]) != input_size:
        raise DataError(
            f"{raw.name} has shape {raw.data.shape} but {model.name} takes (steps, {input_size}); "
            f"put time first, and give one sample, not a batch; a batch is the `inputs` of a .npz"
        )
    _check_axis_order(model, raw.name, raw.data.shape[1:])
    task = ArrayTask(None if choice.origin == "default" else choice.name)
    return PreparedInput(raw.name, task, raw.data)


def get_readout(prepared: PreparedInput) -> Readout | None:
    return prepared.task.readout if isinstance(prepared.task, ArrayTask | ReadoutTask) else None


def log_readout(prepared: PreparedInput) -> None:
    if isinstance(prepared, PreparedDataSet) and prepared.readout:
        LOGGER.info("%s", prepared.readout)


def load_model_and_inputs(
    model: ModelLike,
    inputs: Inputs | None,
    dt: float | None,
    input_shape: Sequence[int] | None,
    target: TargetLike = None,
    *,
    force_export: bool = False,
    dialect: Dialect | None = None,
    progress: bool = False,
) -> tuple[Model, list[PreparedInput]]:
    raw_inputs = [] if inputs is None else read_inputs(inputs, read_truth=False, progress=progress)
    step_shape = raw_inputs[0].step_shape if raw_inputs else None
    loaded = load_model(
        model,
        dt,
        input_shape,
        step_shape,
        target=target,
        force_export=force_export,
        dialect=dialect,
    )
    return loaded, [prepare_input(loaded, raw) for raw in raw_inputs]


def _list_items(inputs: Inputs) -> Sequence[Any]:
    return inputs if isinstance(inputs, list | tuple) and not is_data_set(inputs) else [inputs]


def _is_array_path(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".npy"


def _check_axis_order(model: Model, name: str, step_shape: Shape) -> None:
    """Refuse a shape that is not the Input node's with adjacent axes merged or split."""
    input_names = model.artifact.flat_graph.list_names(nir.Input) if model.artifact else []
    if len(input_names) != 1:
        return
    input_shape = model.deployable.flat_graph.shapes[input_names[0]][0]
    actual, expected = ({1, *accumulate(shape, mul)} for shape in (step_shape, input_shape))
    if not (actual <= expected or expected <= actual):
        raise DataError(
            f"{name} has steps of shape {step_shape} but {model.name} takes {input_shape}; "
            f"transpose the axes into that order (channels first), or flatten each step if its "
            f"values are in that order already"
        )
