"""Routing each step of each neuron layer through a hook."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from norse.torch.functional.lif import lif_current_encoder
from norse.torch.functional.lif_box import LIFBoxFeedForwardState
from norse.torch.functional.lsnn import LSNNParameters
from torch import Tensor

from nir_nav.frontends.torch.norse_cells import (
    SEQUENCE_TYPES,
    UNREACHABLE_THRESHOLD,
    disable_threshold,
    get_lif_fields,
)
from nir_nav.ir.gates import FIRST_THRESHOLD, Gate
from nir_nav.nn.discrete_lif import DiscreteLIFParameters


@dataclass
class CellStep:
    """A pending step of one population. state: None if the cell is to create its initial state."""

    population: str
    cell: Any
    step: int
    input: Tensor
    state: Any
    _compute_step: Callable[[Any], tuple[Tensor, Any]]

    def compute_output(self) -> tuple[Tensor, Any]:
        return self._compute_step(self.state)

    def perturb_voltage(self, offsets: Tensor) -> None:
        """Add `offsets` to the voltage that this step starts from."""
        fields = get_lif_fields(self.state)
        perturbed = fields._replace(v=fields.v + offsets)
        self.state = perturbed if fields is self.state else self.state._replace(lif=perturbed)

    def compute_margins(self) -> Tensor:
        """Return the voltage that this step compares with its thresholds, minus the first."""
        parameters = self.cell.p
        if isinstance(parameters, Gate):
            return torch.as_tensor(self.compute_output()[1].v - FIRST_THRESHOLD)
        if isinstance(parameters, DiscreteLIFParameters):
            return torch.as_tensor(self.compute_output()[1].v_compared - parameters.v_th)
        state = self.state
        if isinstance(parameters, LSNNParameters) and state is not None:
            state = state._replace(b=torch.full_like(state.b, UNREACHABLE_THRESHOLD))
        self.cell.p = disable_threshold(parameters)
        try:
            voltage: Tensor = get_lif_fields(self._compute_step(state)[1]).v
        finally:
            self.cell.p = parameters
        return torch.as_tensor(voltage - get_lif_fields(parameters).v_th)


type StepHook = Callable[[CellStep], tuple[Tensor, Any]]
# Receives a population's name, and the output and new state of its step.
type StepListener = Callable[[str, Tensor, Any], None]


class StepDispatcher:
    """Numbers the steps of one run. population_counts: by cell, the populations that share it."""

    def __init__(self, hook: StepHook, population_counts: Counter[str]) -> None:
        self.step_counts: Counter[str] = Counter()
        self.listeners: list[StepListener] = []
        self._hook = hook
        self._population_counts = population_counts
        self._call_counts: Counter[str] = Counter()

    def count_call(self, name: str) -> None:
        """A cell that several populations share is called for each of them in turn."""
        self._call_counts[name] += 1

    def start_step(self, name: str) -> tuple[str, int]:
        """Return the population that the current call of cell `name` computes, and its step."""
        index = (self._call_counts[name] - 1) % max(self._population_counts[name], 1)
        population = f"{name}_{index + 1}" if index else name
        self.step_counts[population] += 1
        return population, self.step_counts[population] - 1

    def dispatch_step(self, step: CellStep) -> tuple[Tensor, Any]:
        with torch._C.DisableTorchFunction():  # the modes apply only to code between cells
            output, state = self._hook(step)
        for listener in self.listeners:
            listener(step.population, output, state)
        return output, state


class ModuleStack:
    """Tracks which submodule of `module` is running."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._entries = [("", module)]
        for path, submodule in module.named_modules():
            submodule.register_forward_pre_hook(
                lambda submodule, _, path=path: self._entries.append((path, submodule))
            )
            submodule.register_forward_hook(lambda *_: self._entries.__delitem__(-1))

    def name_layer(self, operation: str) -> str:
        """Return the name of the layer that `operation` is, if the running submodule calls it."""
        path, module = self._entries[-1]
        is_leaf = not any(True for _ in module.children())
        return path if is_leaf and path else ".".join(filter(None, (path, operation)))

    def describe_location(self) -> str:
        path, module = self._entries[-1]
        return f"layer {path!r} ({type(module).__name__})" if path else "the module's forward"


def install_norse_hook(name: str, cell: Any, dispatcher: StepDispatcher) -> None:
    """Wrap a cell's `forward`, or the `activation` that a sequence module calls per step."""
    attribute = "activation" if isinstance(cell, SEQUENCE_TYPES) else "forward"
    original_step = getattr(cell, attribute)

    def run_hooked_step(input_tensor: Tensor, state: Any = None, *args: Any) -> tuple[Tensor, Any]:
        def compute_step(initial_state: Any) -> tuple[Tensor, Any]:
            result: tuple[Tensor, Any] = original_step(
                input_tensor, initial_state, *args[:-2], *((cell.p, cell.dt) if args else ())
            )
            return result

        population, step = dispatcher.start_step(name)
        return dispatcher.dispatch_step(
            CellStep(population, cell, step, input_tensor, state, compute_step)
        )

    cell.step_function = getattr(cell, "activation", None)
    setattr(cell, attribute, run_hooked_step)


def install_encoder_hook(name: str, encoder: Any, dispatcher: StepDispatcher) -> None:
    """Replace the loop of a ConstantCurrentLIFEncoder by the same loop with hooked steps."""

    def encode_currents(input_currents: Tensor) -> Tensor:
        def compute_step(state: Any) -> tuple[Tensor, Any]:
            voltage = torch.zeros_like(input_currents) if state is None else state.v
            spikes, voltage = lif_current_encoder(input_currents, voltage, encoder.p, encoder.dt)
            return spikes, LIFBoxFeedForwardState(voltage)

        state = None
        outputs = []
        for _ in range(encoder.seq_length):
            population, step = dispatcher.start_step(name)
            spikes, state = dispatcher.dispatch_step(
                CellStep(population, encoder, step, input_currents, state, compute_step)
            )
            outputs.append(spikes)
        return torch.stack(outputs)

    encoder.forward = encode_currents


def iterate_state_tensors(state: Any) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of a cell's state, which may be nested, with their field names."""
    for key, value in state._asdict().items() if state else ():
        if isinstance(value, Tensor):
            yield key, value
        elif value is not None:
            yield from iterate_state_tensors(value)
