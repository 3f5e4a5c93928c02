"""Exporting a Norse or snnTorch module as a deployable graph: tracing, assembly and self-check."""

import logging
import math
from contextlib import nullcontext, suppress
from typing import Any

import torch

from nir_nav.artifact.deployable import Deployable
from nir_nav.artifact.metadata import Metadata, check_dt
from nir_nav.errors import ModelError
from nir_nav.frontends.nir.nodes import Shape
from nir_nav.frontends.torch.assembly import AssembledGraph, assemble_graph
from nir_nav.frontends.torch.cells import check_cells, find_named_cells
from nir_nav.frontends.torch.chunked_convolution import ChunkedConvolutionMode
from nir_nav.frontends.torch.graph_module import NirGraphModule
from nir_nav.frontends.torch.runner import (
    PROBE_STEP_COUNT,
    InputShapeError,
    ModuleRunner,
    is_stock_module,
)
from nir_nav.frontends.torch.self_check import check_conversion, check_max_delay
from nir_nav.frontends.torch.snntorch_cells import is_snntorch_neuron
from nir_nav.frontends.torch.tracing import trace_module
from nir_nav.frontends.torch.unsupported import check_layers
from nir_nav.ir.formats import IntegerFormats
from nir_nav.ir.scales import Scales
from nir_nav.nn.quantized import QuantizedLIBoxCell, QuantizedLIFCell, QuantizedLinear
from nir_nav.nn.torch_state import use_single_thread
from nir_nav.settings import Settings

LOGGER = logging.getLogger("nirnav")
DEFAULT_DT = 1e-3  # s, as in Norse; for snnTorch, whose neurons have no time step
LONG_PROBE_STEP_COUNT = 131  # also a prime; for a module whose state holds long delays
CHECK_STEP_COUNT = 64  # on which module and graph are compared
MAX_CHECK_STEP_COUNT = 1024  # for a module whose delays may exceed the long probe
MAX_SEQUENCE_VALUES = 1 << 26  # in the input of one layer, over a whole sequence


@use_single_thread()
def export_module(
    module: torch.nn.Module, input_shape: Shape, dt: float | None = None
) -> Deployable:
    """A module with a `navigator` attribute becomes a navigation model."""
    dt = _resolve_dt(module, dt)
    runner = ModuleRunner(module, input_shape)
    assembled, check_step_count = _trace_and_assemble(runner, dt)
    scales = getattr(module, "scales", None)
    if not isinstance(scales, Scales):
        scales = _read_training_scales(module, assembled.cells, math.prod(input_shape))
    navigator = getattr(module, "navigator", None)
    if isinstance(navigator, Settings):
        navigator = navigator.model_dump(mode="json")
    settings = {
        "dt": dt,
        "navigator": navigator,
        "scales": scales,
        "readout": runner.readout,
        "voltage_offsets": assembled.voltage_offsets,
    }
    deployable = export_graph_module(
        NirGraphModule(assembled.graph, Metadata.parse_mapping(settings, "the module"))
    )
    graph_runner = create_graph_runner(deployable)
    with ChunkedConvolutionMode() if runner.runs_all_steps else nullcontext():
        check_conversion(runner, graph_runner, assembled, check_step_count)
        del graph_runner
        # Of the layers of torch and Norse, none that the trace accepts shifts values in time.
        # The trace of a module with a fixed number of steps has covered all of them.
        has_untraced_steps = runner.runs_all_steps and not runner.fixed_step_count
        if has_untraced_steps and not is_stock_module(module, ("torch", "norse")):
            input_counts = (population.input_count for population in deployable.program.populations)
            max_width = max(math.prod(input_shape), *input_counts)
            step_count = min(MAX_CHECK_STEP_COUNT, MAX_SEQUENCE_VALUES // max_width)
            check_max_delay(runner, PROBE_STEP_COUNT - 2, step_count)
    for note in runner.notes:
        LOGGER.info("%s", note)
    return deployable


def export_graph_module(module: NirGraphModule) -> Deployable:
    delayed_edges = tuple(sorted(module.graph.delayed_edges))
    return Deployable(module.to_graph(), module.metadata).with_metadata(delayed_edges=delayed_edges)


def create_graph_module(deployable: Deployable) -> NirGraphModule:
    metadata = deployable.metadata.model_copy(update={"dialect": None})  # the nodes state it
    return NirGraphModule(deployable.flat_graph, metadata)


def create_graph_runner(deployable: Deployable) -> ModuleRunner:
    """Return a runner for the graph rebuilt from Norse cells."""
    module = create_graph_module(deployable)
    return ModuleRunner(module, (sum(module.input_sizes.values()),))


def get_formats(module: torch.nn.Module) -> IntegerFormats | None:
    """Return the formats that the module's own forward pass computes in, if it is quantized."""
    cells = list(find_named_cells(module).values())
    is_quantized = len(_collect_input_scales(module)) == 1 and all(
        isinstance(cell, QuantizedLIFCell | QuantizedLIBoxCell) and cell.formats == cells[0].formats
        for cell in cells
    )
    return cells[0].formats if is_quantized and cells else None


def find_input_shape(module: torch.nn.Module, sample_shape: Shape | None) -> Shape:
    """Return the first shape that the module accepts: `sample_shape`, or a dense layer's width."""
    weights = (
        getattr(submodule, key, None)
        for submodule in module.modules()
        for key in ("input_weights", "mantissa", "weight")
    )
    dense_shapes = [
        (weight.shape[1],)
        for weight in weights
        if isinstance(weight, torch.Tensor) and weight.ndim == 2
    ]
    candidates = list(dict.fromkeys(([sample_shape] if sample_shape else []) + dense_shapes))
    for shape in candidates:
        with suppress(InputShapeError):
            return ModuleRunner(module, shape).input_shape
    if candidates:
        ModuleRunner(module, candidates[0])  # raises that candidate's InputShapeError
    check_layers(module)
    check_cells(module)
    raise ModelError(
        "the module's input shape cannot be inferred from its layers; pass the shape of one step, "
        "such as --input-shape 2,34,34"
    )


def _trace_and_assemble(runner: ModuleRunner, dt: float) -> tuple[AssembledGraph, int]:
    """Return the graph and the step count for its self-check. The trace is freed on return."""
    trace = trace_module(runner, runner.fixed_step_count or PROBE_STEP_COUNT)
    check_step_count = runner.fixed_step_count or CHECK_STEP_COUNT
    if trace.retains_early_values:
        del trace
        trace = trace_module(runner, LONG_PROBE_STEP_COUNT)
        check_step_count = (
            MAX_CHECK_STEP_COUNT
            if trace.retains_early_values
            else CHECK_STEP_COUNT + LONG_PROBE_STEP_COUNT
        )
    return assemble_graph(trace.layers, trace.output, runner.input_shape, dt), check_step_count


def _resolve_dt(module: torch.nn.Module, requested_dt: float | None) -> float:
    cells = find_named_cells(module)
    names_by_dt = {
        float(cell.dt): name for name, cell in cells.items() if not is_snntorch_neuron(cell)
    }
    if len(names_by_dt) > 1:
        description = " and ".join(f"{name!r} {dt:g} s" for dt, name in names_by_dt.items())
        raise ModelError(
            f"the layers have different time steps ({description}); set the same dt on all of them"
        )
    if not cells:
        check_layers(module)
        raise ModelError(
            f"the module ({type(module).__name__}) has no Norse neurons or snnTorch neurons to "
            f"convert; it needs a layer such as LIF, LI or IAF, or snnTorch's Leaky"
        )
    if not names_by_dt:
        return DEFAULT_DT if requested_dt is None else requested_dt
    [dt] = names_by_dt
    check_dt("the module", dt, requested_dt)
    return dt


def _collect_input_scales(module: torch.nn.Module) -> set[int]:
    return {
        submodule.input_scale
        for submodule in module.modules()
        if isinstance(submodule, QuantizedLinear) and submodule.input_scale
    }


def _read_training_scales(
    module: torch.nn.Module, cells: dict[str, Any], input_size: int
) -> Scales | None:
    """Return the scales of quantization-aware training, or None for a float module."""
    if get_formats(module) is None:
        return None
    [input_scale] = _collect_input_scales(module)
    return Scales(
        input=(float(input_scale),) * input_size,
        thresholds={
            name: cell.scale for name, cell in cells.items() if isinstance(cell, QuantizedLIFCell)
        },
        values={
            name: (float(cell.scale),) * len(cell.gain)
            for name, cell in cells.items()
            if isinstance(cell, QuantizedLIBoxCell)
        },
    )
