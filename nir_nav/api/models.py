"""Loading a MODEL argument. torch is imported only if the model needs it."""

import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import nir

from nir_nav import resources
from nir_nav.artifact.deployable import Deployable
from nir_nav.choices import Stages
from nir_nav.errors import ModelError, NirnavError, summarize_exception
from nir_nav.files import PathLike, register_input
from nir_nav.frontends.nir.dialects import Dialect
from nir_nav.frontends.nir.nodes import Shape
from nir_nav.model import Model, SourceModule
from nir_nav.navigation.estimation.navigator import Navigator
from nir_nav.targets.protocol import Target
from nir_nav.targets.registry import DEFAULT_TARGET, create_target

if TYPE_CHECKING:
    import torch

type ModelLike = PathLike | torch.nn.Module | nir.NIRGraph | Deployable
type TargetLike = str | Target | None

LOGGER = logging.getLogger("nirnav")
EXECUTABLE_SUFFIXES = (".pt", ".pth", ".pkl", ".ckpt", ".py")  # loading one would run code


def load_model(
    model: ModelLike,
    dt: float | None = None,
    input_shape: Sequence[int] | None = None,
    sample_shape: Shape | None = None,
    *,
    target: TargetLike = None,
    force_export: bool = False,
    dialect: Dialect | None = None,
    requires_dialect_use: bool = True,
) -> Model:
    """sample_shape: of one step of the given input; it is tried if `input_shape` is None.

    target: None selects the one that the model was converted for.
    force_export: export a pretrained model from its weights, instead of reading its graph.
    dialect: for a graph that nirnav did not write. Unless `requires_dialect_use`, any other model
    ignores it.
    """
    loaded = _load_any_model(model, dt, input_shape, sample_shape, target, force_export, dialect)
    stored_dialect = loaded.artifact.metadata.dialect if loaded.artifact else None
    if requires_dialect_use:
        check_dialect_use([loaded], dialect)
    for line in stored_dialect.describe_assumptions() if stored_dialect else ():
        LOGGER.info("%s", line)
    return loaded


def check_dialect_use(models: Sequence[Model], dialect: Dialect | None) -> None:
    """Raise if `dialect` was given, and none of `models` is read by it."""
    stored = [model.artifact and model.artifact.metadata.dialect for model in models]
    if dialect is None or dialect in (choice or Dialect(name="nir") for choice in stored):
        return
    reading = (
        f"was converted with --dialect {stored[0].name}" if stored[0] else "states its neurons"
    )
    raise ModelError(
        f"{models[0].name} {reading}, and cannot be read in another way; leave out --dialect, "
        f"--reset and --dialect-option, or give them with the exporter's own .nir file"
    )


def _load_any_model(
    model: ModelLike,
    dt: float | None,
    input_shape: Sequence[int] | None,
    sample_shape: Shape | None,
    target: TargetLike,
    force_export: bool,
    dialect: Dialect | None,
) -> Model:
    target = create_target(target) if isinstance(target, str) else target
    load_module = partial(_load_module, dt=dt, target=target, sample_shape=sample_shape)
    if isinstance(model, Deployable):
        return _create_model("the graph", model, target)
    if isinstance(model, nir.NIRGraph):
        return _create_model("the graph", Deployable.from_graph(model, dt, dialect=dialect), target)
    if not isinstance(model, str | os.PathLike):
        return load_module(type(model).__name__, model, input_shape)
    name = os.fspath(model)
    path = Path(model)
    file_name, _, function_name = name.rpartition(":")
    if file_name.endswith(".py"):
        return load_module(name, _call_user_function(Path(file_name), function_name), input_shape)
    pretrained_models = resources.list_pretrained_models()
    if isinstance(model, str) and name in pretrained_models:
        path = pretrained_models[name]
        if not force_export and (path / resources.GRAPH_FILE_NAME).exists():
            deployable = Deployable.read(path / resources.GRAPH_FILE_NAME, dt)
            return _create_model(name, deployable, target, cache(partial(_load_checkpoint, path)))
    if path.is_dir() or path.suffix.lower() == ".safetensors":
        source = _load_checkpoint(path)
        return load_module(name, source.module, source.input_shape)
    if path.suffix.lower() in EXECUTABLE_SUFFIXES:
        raise ModelError(
            f"nirnav does not load {name} by itself, because that would run code; write a function "
            f"that returns your module with its weights, and name it as file.py:function"
        )
    if not path.suffix and not path.exists():
        raise ModelError(
            f"there is no model {name!r}; give a zoo name ({', '.join(pretrained_models)}), a .nir "
            f"file, a checkpoint, or file.py:function"
        )
    return _create_model(name, Deployable.read(path, dt, dialect), target)


def get_navigator(model: Model) -> Navigator | None:
    return model.stages if isinstance(model.stages, Navigator) else None


def apply_stages(model: Model, stages: Stages) -> Model:
    if stages == Stages():
        return model
    if (navigator := get_navigator(model)) is None:
        raise ModelError(
            f"{model.name} is a bare network; rotations, smoothing and GPS are for navigation "
            f"models"
        )
    return replace(model, stages=navigator.apply_stages(stages))


def _create_model(
    name: str,
    deployable: Deployable,
    target: Target | None,
    load_source: Callable[[], SourceModule] | None = None,
) -> Model:
    stored_target = deployable.metadata.target or DEFAULT_TARGET
    target = target or create_target(stored_target)
    if target.name != stored_target:  # its scales are for other formats
        target_name = None if target.name == DEFAULT_TARGET else target.name
        deployable = deployable.with_metadata(target=target_name, scales=None)
    navigator = _parse_navigator(deployable.metadata.navigator, name)
    if navigator:
        program = deployable.program
        navigator.check_network(name, program.input_size, program.output_size, program.dt)
        deployable = deployable.with_metadata(navigator=navigator.model_dump(mode="json"))
    return Model(name, target, deployable, navigator, load_source)


def _parse_navigator(settings: object, source: str) -> Navigator | None:
    if settings is None:
        return None
    return Navigator.parse_mapping(settings, f"{source}: navigator")


def _load_checkpoint(path: Path) -> SourceModule:
    from nir_nav.navigation.training.recipe import Recipe
    from nir_nav.training.checkpoint import Checkpoint

    checkpoint = Checkpoint.read(resources.resolve_checkpoint_path(path), Recipe)
    recipe = checkpoint.recipe
    return SourceModule(checkpoint.load_network(), (recipe.front_end.input_size,), recipe.navigator)


def _load_module(
    name: str,
    module: object,
    input_shape: Sequence[int] | None,
    *,
    dt: float | None,
    target: Target | None,
    sample_shape: Shape | None,
) -> Model:
    import torch

    from nir_nav.frontends.torch import exporter
    from nir_nav.frontends.torch.graph_module import NirGraphModule
    from nir_nav.frontends.torch.runner import is_stock_module
    from nir_nav.nn.network import Network
    from nir_nav.training.fine_tuning import QuantizedGraphModule

    if not isinstance(module, torch.nn.Module):
        raise ModelError(f"{name} gives a {type(module).__name__}; it must be a torch.nn.Module")
    if isinstance(module, QuantizedGraphModule):
        target = target or module.target
        module = module.circuit
    stages = _parse_navigator(getattr(module, "navigator", None), name)
    if isinstance(module, Network) and not module.is_spiking:
        source = SourceModule(module, (), stages)
        return Model(name, target or create_target(DEFAULT_TARGET), None, stages, lambda: source)
    if isinstance(module, NirGraphModule):
        deployable = exporter.export_graph_module(module)
        source = SourceModule(module, (deployable.flat_graph.input_size,), stages)
        return _create_model(name, deployable, target, lambda: source)
    shape = tuple(input_shape) if input_shape else exporter.find_input_shape(module, sample_shape)
    source = SourceModule(module, shape, stages)
    model = _create_model(name, exporter.export_module(module, shape, dt), target, lambda: source)
    return replace(model, has_user_code=not is_stock_module(module))


def _call_user_function(path: Path, function_name: str) -> object:
    """The only function that runs a user's code, which the user named explicitly."""
    if not path.is_file():
        raise ModelError(f"{path} does not exist; check the path")
    from nir_nav.nn.torch_state import isolate_random_state

    register_input(path)
    specification = importlib.util.spec_from_file_location(f"nirnav_model_{path.stem}", path)
    assert specification is not None and specification.loader is not None
    module = sys.modules[specification.name] = importlib.util.module_from_spec(specification)
    directory = str(path.resolve().parent)
    sys.path.insert(0, directory)  # so that it can import its siblings, as a script would
    try:
        with isolate_random_state():
            specification.loader.exec_module(module)
            if not callable(getattr(module, function_name, None)):
                raise ModelError(
                    f"{path} has no function {function_name!r}; name one that returns the module"
                )
            return getattr(module, function_name)()
    except NirnavError:
        raise
    except (Exception, SystemExit) as error:
        raise ModelError(
            f"{path}:{function_name} failed with {summarize_exception(error)}"
        ) from error
    finally:
        sys.path.remove(directory)
