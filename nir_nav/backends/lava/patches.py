"""Every change that nirnav makes to lava-nc 0.10.0. All are in memory; its files are not modified.

| kind        | applied                                                        |
|-------------|----------------------------------------------------------------|
| import      | in any process, while the affected module executes             |
| numpy 2     | in any process that builds a network with a Conv               |
| supervision | in the worker                                                  |
| speed       | in the worker, unless NIRNAV_LAVA_STOCK=1; they change no value |

Lava is imported inside the functions, because the import patches must be installed first.
"""

import dataclasses
import importlib.util
import multiprocessing
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import methodcaller
from queue import SimpleQueue
from types import ModuleType
from typing import Any

# Import patches

VAR_MODEL = "lava.magma.compiler.var_model"


def _execute_with_hashable_dataclasses(execute_module: Callable[[], None]) -> None:
    """The module uses dataclass instances as field defaults, which must be hashable since 3.11."""
    dataclass = dataclasses.dataclass

    def create_dataclass(cls: type | None = None, /, **options: Any) -> Any:
        if cls is not None and cls.__module__ == VAR_MODEL:
            options["unsafe_hash"] = True
        return dataclass(cls, **options)

    dataclasses.dataclass = create_dataclass
    try:
        execute_module()
    finally:
        dataclasses.dataclass = dataclass


def _execute_with_unset_start_method(execute_module: Callable[[], None]) -> None:
    """The module calls `set_start_method("fork")`, which raises once a start method is set.

    Creating any `multiprocessing` lock sets one; a tqdm progress bar does.
    """
    multiprocessing.set_start_method(None, force=True)
    execute_module()


IMPORT_PATCHES = {
    VAR_MODEL: _execute_with_hashable_dataclasses,
    "lava.magma.runtime.message_infrastructure.multiprocessing": _execute_with_unset_start_method,
}


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        IMPORT_PATCHES[self.name](partial(super().exec_module, module))


class _PatchingFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in IMPORT_PATCHES else None
        if spec and spec.origin:
            spec.loader = _PatchingLoader(name, spec.origin)
        return spec


def install_import_hook() -> None:
    sys.meta_path.insert(0, _PatchingFinder())


# Patches for numpy 2


def reshape_port(port: Any, shape: tuple[int, ...]) -> Any:
    """Return `port.reshape(shape)`, whose own transform passes `newshape`, which numpy removed."""
    reshaped = port.reshape(shape)
    reshaped.get_transform_func_fwd = lambda: methodcaller("reshape", shape)
    return reshaped


@cache
def widen_conv_parameters() -> None:
    """Conv's model adds its int8 parameters to the image's sizes. Since numpy 2 the result is an
    int8 too, which overflows from a size of 128.
    """
    import numpy as np
    from lava.proc.conv import utils

    convolve = utils.conv

    def convolve_with_integers(image: Any, weights: Any, *parameters: Any) -> Any:
        return convolve(image, weights, *(np.asarray(value).tolist() for value in parameters))

    utils.conv = convolve_with_integers


# Supervision patch


def report_actor_exceptions(handle_error: Callable[[Exception], None]) -> None:
    """Lava does not propagate an actor's exception, so the other actors wait indefinitely."""
    from lava.magma.runtime import runtime

    run_actor = runtime.target_fn

    def run_supervised_actor(*args: Any, **kwargs: Any) -> None:
        try:
            run_actor(*args, **kwargs)
        except Exception as error:
            handle_error(error)

    runtime.target_fn = run_supervised_actor


# Speed patches


def install_speed_patches(*, on_chip: bool, has_convolutions: bool) -> bool:
    """Call before the runtime is created. Return whether its actors will be coroutines.

    If so, call `remove_unused_polling` once it is created; if not, Lava forks for each actor.
    """
    if os.environ.get("NIRNAV_LAVA_STOCK") == "1":
        return False
    _cache_model_search()
    if on_chip:
        return False
    _store_weights_by_column()
    if has_convolutions:
        _convolve_with_matrix_products()
    if not importlib.util.find_spec("greenlet"):
        return False
    _install_cooperative_scheduler()
    _set_variables_directly()
    return True


def _cache_model_search() -> None:
    """To find a process's models, Lava executes every module of its directory, per instance."""
    from lava.magma.compiler.compiler_graphs import ProcGroupDiGraphs

    find_models = ProcGroupDiGraphs._find_proc_models
    models_by_type: dict[type, list[type]] = {}

    def find_cached_models(proc: Any) -> list[type]:
        if type(proc) not in models_by_type:
            models_by_type[type(proc)] = find_models(proc)
        return models_by_type[type(proc)]

    ProcGroupDiGraphs._find_proc_models = staticmethod(find_cached_models)


def _store_weights_by_column() -> None:
    """A connection sums the columns of the neurons that fired, but stores its matrix by row, so
    every step reads all of it. A fixed-point model keeps what `truncate_weights` returns.
    """
    import numpy as np
    from lava.proc.dense import models as dense
    from lava.proc.sparse import models as sparse
    from lava.utils import weightutils

    def truncate_weights(*args: Any) -> Any:
        weights = weightutils.truncate_weights(*args)
        return np.asfortranarray(weights) if isinstance(weights, np.ndarray) else weights.tocsc()

    dense.truncate_weights = truncate_weights
    sparse.truncate_weights = truncate_weights


def _convolve_with_matrix_products() -> None:
    """Conv calls scipy for each pair of channels, and computes the outputs that its stride
    skips.
    """
    from lava.proc.conv import utils

    from nir_nav.backends.lava.conv_sums import convolve_image

    def compute_sums(
        image: Any, weights: Any, kernel_size: Any, stride: Any, padding: Any, dilation: Any,
        group_count: int,
    ) -> Any:  # fmt: skip
        assert tuple(dilation) == (1, 1)  # a netlist's dilation is zeros in the kernel
        return convolve_image(image, weights, stride, padding)

    utils.conv_scipy = compute_sums


def _install_cooperative_scheduler() -> None:
    """Waking one operating-system process for each actor takes most of a simulated step."""
    from lava.magma.compiler.channels.pypychannel import CspSelector
    from lava.magma.runtime import runtime
    from lava.magma.runtime.message_infrastructure.factory import MessageInfrastructureFactory

    from nir_nav.backends.lava.scheduler import CooperativeScheduler

    scheduler = CooperativeScheduler()
    MessageInfrastructureFactory.create = staticmethod(lambda kind: scheduler)
    CspSelector.select = staticmethod(scheduler.select_port)
    runtime.Queue = SimpleQueue


def _set_variables_directly() -> None:
    """`Var.set` sends a message for each element. Coroutines share the caller's memory."""
    from lava.magma.compiler.builders.py_builder import PyProcessBuilder
    from lava.magma.runtime.runtime import Runtime

    build_model = PyProcessBuilder.build
    models_by_var_id: dict[int, Any] = {}

    def build_registered_model(builder: Any) -> Any:
        model = build_model(builder)
        models_by_var_id.update(dict.fromkeys(model.var_id_to_var_map, model))
        return model

    def set_variable(runtime: Any, var_id: int, value: Any, index: None = None) -> None:
        model = models_by_var_id[var_id]
        getattr(model, model.var_id_to_var_map[var_id])[...] = value

    PyProcessBuilder.build = build_registered_model
    Runtime.set_var = set_variable


def remove_unused_polling(*, has_var_ports: bool) -> None:
    """In every step, Lava checks each attribute assignment for a new port, polls variable ports,
    and advances each channel's clock. Built models with the scheduler's channels need none of it,
    except the polling if they have variable ports.
    """
    from lava.magma.core.model.py.model import AbstractPyProcessModel, PyLoihiProcessModel

    del AbstractPyProcessModel.__setattr__
    if not has_var_ports:
        PyLoihiProcessModel.add_ports_for_polling = lambda model: None
    PyLoihiProcessModel.advance_to_time_step = lambda model, step: None
