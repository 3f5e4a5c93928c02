"""Finding, checking and hooking the neuron layers of a module, whichever library they are from."""

from typing import Any

import norse.torch as norse
import torch

from nir_nav.errors import ModelError
from nir_nav.frontends.torch import snntorch_cells, unsupported
from nir_nav.frontends.torch.cell_steps import (
    StepDispatcher,
    install_encoder_hook,
    install_norse_hook,
)
from nir_nav.frontends.torch.norse_cells import CELL_TYPES, get_node_type

# Of a module that fixes its own number of steps. A trace needs a step with two before it.
MIN_FIXED_STEP_COUNT = 3


def find_named_cells(module: torch.nn.Module) -> dict[str, Any]:
    return {
        getattr(submodule, "population", name or type(submodule).__name__.lower()): submodule
        for name, submodule in module.named_modules()
        if isinstance(submodule, CELL_TYPES) or snntorch_cells.is_snntorch_neuron(submodule)
    }


def check_cells(module: torch.nn.Module) -> None:
    """Raise ModelError if `module` itself, or any of its cells, cannot be converted."""
    if message := unsupported.describe_refusal("", module):
        raise ModelError(message)
    for name, cell in find_named_cells(module).items():
        if snntorch_cells.is_snntorch_neuron(cell):
            snntorch_cells.check_snntorch_neuron(name, cell)
        else:
            get_node_type(name, cell)
        if getattr(cell, "seq_length", MIN_FIXED_STEP_COUNT) < MIN_FIXED_STEP_COUNT:
            raise ModelError(
                f"layer {name!r} is a {type(cell).__name__} with seq_length {cell.seq_length}; "
                f"it must be at least {MIN_FIXED_STEP_COUNT}"
            )


def install_cell_hooks(module: torch.nn.Module, dispatcher: StepDispatcher) -> None:
    unsupported.install_refusals(module)
    for name, cell in find_named_cells(module).items():
        cell.register_forward_pre_hook(lambda *_, name=name: dispatcher.count_call(name))
        if snntorch_cells.is_snntorch_neuron(cell):
            snntorch_cells.install_snntorch_hook(name, cell, dispatcher)
        elif isinstance(cell, norse.ConstantCurrentLIFEncoder):
            install_encoder_hook(name, cell, dispatcher)
        else:
            install_norse_hook(name, cell, dispatcher)
