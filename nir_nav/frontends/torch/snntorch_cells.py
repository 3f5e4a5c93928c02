"""snnTorch's neurons: hooking their steps, and stating them as NIR nodes.

snnTorch is optional. A module that uses it has imported it, so it is only looked up here.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import nir
import numpy as np
import torch
from torch import Tensor

from nir_nav.arrays import Floats
from nir_nav.errors import ModelError
from nir_nav.frontends.nir.frameworks import SnnTorch
from nir_nav.frontends.nir.nodes import Shape, create_lif_node
from nir_nav.frontends.torch.cell_steps import CellStep, StepDispatcher
from nir_nav.frontends.torch.population import VOLTAGE_SUFFIX, PopulationNodes, flatten_parameter
from nir_nav.ir.firing import FiringRule

# By class: the state that its forward takes after the input, which also names its attributes.
STATE_KEYS = {
    "Leaky": ("mem",),
    "Synaptic": ("syn", "mem"),
    "RLeaky": ("spk", "mem"),
    "RSynaptic": ("spk", "syn", "mem"),
}
MECHANISMS_BY_FUNCTION = {"_base_sub": "subtract", "_base_zero": "zero", "_base_int": "none"}
_INSTANCES_LOCK = threading.RLock()


class SnnTorchState(NamedTuple):
    mem: Tensor
    syn: Tensor | None = None
    spk: Tensor | None = None


class _Thresholds(NamedTuple):
    v_th: Tensor
    v_reset: float = 0.0


class SnnTorchCell:
    """A neuron module, with its thresholds in `p` as a Norse cell has them. It modifies
    `module`.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        self.p = _Thresholds(module.threshold)
        self.state_keys = STATE_KEYS[_get_class_name(module)]
        self.compared_voltage = torch.zeros(0)  # of the last step that was computed
        self.voltage_offsets: Tensor | None = None  # for the next step that is computed
        self._forward = module.forward
        spike_function, fire_spikes, compute_reset = (
            module.spike_grad,
            module.fire,
            module.mem_reset,
        )

        def record_voltage(voltage: Tensor) -> Any:
            self.compared_voltage = voltage
            return fire_spikes(voltage)

        def perturb_after_reset(voltage: Tensor) -> Any:
            """snnTorch infers the last step's spikes from the voltage, which must be unchanged."""
            if self.voltage_offsets is not None:
                module.mem = voltage + self.voltage_offsets
            return compute_reset(voltage)

        vars(module).update(
            spike_grad=lambda margin: spike_function(margin).double(),  # it returns float32
            fire=record_voltage,
            mem_reset=perturb_after_reset,
        )
        for key in self.state_keys:  # left over from the module's last input
            setattr(module, key, torch.zeros(0, dtype=torch.float64))

    def compute_step(self, x: Tensor, state: SnnTorchState | None) -> tuple[Tensor, SnnTorchState]:
        values = [getattr(state, key) if state else torch.zeros_like(x) for key in self.state_keys]
        for key, value in zip(self.state_keys, values, strict=True):
            setattr(self.module, key, value)
        result = self._forward(x, *(() if self.module.init_hidden else values))
        spikes = result if isinstance(result, Tensor) else result[0]
        return spikes, SnnTorchState(**{key: getattr(self.module, key) for key in self.state_keys})


@dataclass
class _SnnTorchStep(CellStep):
    voltage_offsets: Tensor | None = None

    def compute_output(self) -> tuple[Tensor, Any]:
        self.cell.voltage_offsets = self.voltage_offsets
        return super().compute_output()

    def perturb_voltage(self, offsets: Tensor) -> None:
        self.voltage_offsets = offsets

    def compute_margins(self) -> Tensor:
        self.compute_output()
        return torch.as_tensor(self.cell.compared_voltage - self.cell.p.v_th)


def is_snntorch_neuron(module: torch.nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("snntorch"), "SpikingNeuron", ()))


def check_snntorch_neuron(name: str, module: Any) -> None:
    """Raise ModelError for a neuron or an option that nirnav cannot convert."""
    subject = f"layer {name!r} is an snnTorch {type(module).__name__}"
    if not _get_class_name(module):
        raise ModelError(
            f"{subject}, whose dynamics nirnav cannot convert; use {', '.join(STATE_KEYS)}, with "
            f"their own forward"
        )
    options = {
        "inhibition": module.inhibition,
        "state_quant": module.state_quant,
        "graded_spikes_factor": (module.graded_spikes_factor != 1).any(),
    }
    for option, is_set in options.items():
        if is_set:
            raise ModelError(f"{subject} with {option}, which NIR cannot express; leave it out")
    margins = torch.tensor([[-10, -0.1, -1e-9, 0, 1e-9, 0.1, 10]], dtype=torch.float64)
    if not module.spike_grad(margins).double().equal((margins > 0).double()):
        raise ModelError(
            f"{subject} whose spike_grad is not a step function in the forward pass; use one from "
            f"snntorch.surrogate"
        )
    mechanism = _get_reset_mechanism(module)
    if mechanism is None or module.reset_dict[mechanism] != module.reset_mechanism_val:
        raise ModelError(
            f"{subject} whose reset_mechanism or state_function was changed after its "
            f"construction, which snnTorch applies only in part; pass it to the constructor"
        )
    if mechanism != "none" and (module.threshold <= 0).any():
        raise ModelError(
            f"{subject} with a threshold of {module.threshold.min():g}; with a reset it must be "
            f"above 0"
        )


def install_snntorch_hook(name: str, module: Any, dispatcher: StepDispatcher) -> None:
    cell = SnnTorchCell(module)

    def run_hooked_step(input_: Tensor, *args: Tensor | None, **kwargs: Tensor | None) -> Any:
        arguments = dict(zip(cell.state_keys, args, strict=False)) | kwargs
        passed = {key: value for key, value in arguments.items() if value is not None}
        if passed and module.init_hidden:
            raise TypeError(f"layer {name!r} has init_hidden=True, but is passed its state")
        stored = {key: getattr(module, key) for key in cell.state_keys} | passed
        # As in snnTorch, a state of another shape stands for zeros.
        values = {
            key: value if value.shape == input_.shape else torch.zeros_like(input_)
            for key, value in stored.items()
        }
        state = SnnTorchState(**values) if stored["mem"].shape == input_.shape else None
        # Computed here as well as in the step, so that a trace sees the recurrent layer.
        total_input = input_ + module.recurrent(values["spk"]) if "spk" in values else input_
        population, step = dispatcher.start_step(name)
        spikes, new_state = dispatcher.dispatch_step(
            _SnnTorchStep(
                population,
                cell,
                step,
                total_input,
                state,
                lambda initial_state: cell.compute_step(input_, initial_state),
            )
        )
        for key in cell.state_keys:
            setattr(module, key, spikes if key == "spk" else getattr(new_state, key))
        if module.init_hidden and not module.output:
            return spikes
        return spikes, *(getattr(module, key) for key in cell.state_keys if key != "spk")

    module.forward = run_hooked_step


@contextmanager
def register_instances(neurons: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Make `snntorch.utils.reset`, which uses a global list, reset `neurons` and no others."""
    base = sys.modules["snntorch"].SpikingNeuron
    with _INSTANCES_LOCK:
        instances = base.instances
        base.instances = list(neurons)
        try:
            yield
        finally:
            base.instances = instances


def convert_snntorch_cell(
    name: str,
    cell: SnnTorchCell,
    output_shape: Shape,
    dt: float,
    *,
    are_spikes_read: bool,
    is_voltage_read: bool,
) -> PopulationNodes:
    """Use standard nodes wherever they state the neuron exactly. No spike depends on `dt`."""
    module = cell.module

    def read_parameter(key: str) -> Floats:
        return flatten_parameter(name, key, getattr(module, key, 0.0), output_shape)

    alpha = read_parameter("alpha").clip(0, 1)  # as snnTorch does
    beta = read_parameter("beta").clip(0, 1)
    threshold = read_parameter("threshold")
    zeros = np.zeros_like(threshold)
    rule = _get_firing_rule(cell)
    if rule.reset_mode == "none" and is_voltage_read and not are_spikes_read:
        if (beta == 1).all() and not alpha.any():
            return PopulationNodes({"": nir.I(zeros + 1 / dt)}, zeros)
        if (alpha < 1).all() and (beta < 1).all():
            return PopulationNodes({"": _create_leaky_node(alpha, beta, dt)}, zeros)
    if (alpha < 1).all() and (beta < 1).all():
        if rule == FiringRule("none"):
            chain = {VOLTAGE_SUFFIX: _create_leaky_node(alpha, beta, dt)}
            return PopulationNodes(chain | {"": nir.Threshold(threshold)}, zeros)
        if rule == FiringRule("subtract", "next_step"):
            # The reset bypasses the current, which therefore needs its own node.
            chain = {".current": _create_leaky_node(zeros, alpha, dt)} if alpha.any() else {}
            chain[VOLTAGE_SUFFIX] = _create_leaky_node(zeros, beta, dt)
            return PopulationNodes(chain | {"": nir.Threshold(threshold)}, zeros, -threshold)
        if rule == FiringRule("value") and not is_voltage_read:
            return PopulationNodes({"": _create_leaky_node(alpha, beta, dt, threshold)}, zeros)
    if is_voltage_read:
        raise ModelError(
            f"the module uses the state 'mem' of layer {name!r} as a value, which NIR can express "
            f"only with beta and alpha below 1, and reset_mechanism 'none', or 'subtract' with "
            f"reset_delay; use its spikes, or change those options"
        )
    if rule == FiringRule("value") and (beta == 1).all() and not alpha.any():
        return PopulationNodes({"": nir.IF(zeros + 1 / dt, threshold, zeros)}, zeros)
    node = create_lif_node(
        name, rule, current_decay_factor=alpha, voltage_decay_factor=beta, v_threshold=threshold
    )
    return PopulationNodes({"": node}, zeros)


def _create_leaky_node(
    alpha: Floats, beta: Floats, dt: float, threshold: Floats | None = None
) -> nir.NIRNode:
    """Return the node with these decay factors and an input gain of 1."""
    zeros = np.zeros_like(beta)
    parameters = {"r": 1 / (1 - beta), "v_leak": zeros}
    if threshold is not None:
        parameters |= {"v_threshold": threshold, "v_reset": zeros}
    if not alpha.any():
        return (nir.LI if threshold is None else nir.LIF)(tau=dt / (1 - beta), **parameters)
    return (nir.CubaLI if threshold is None else nir.CubaLIF)(
        tau_syn=dt / (1 - alpha), tau_mem=dt / (1 - beta), w_in=1 / (1 - alpha), **parameters
    )


def _get_firing_rule(cell: SnnTorchCell) -> FiringRule:
    """Return the rule that the snnTorch dialect gives an exported node of the same class."""
    options = {
        "reset_mechanism": _get_reset_mechanism(cell.module),
        "reset_delay": bool(cell.module.reset_delay),
    }
    return SnnTorch.model_validate(options).create_rule(
        is_recurrent="spk" in cell.state_keys, is_synaptic="syn" in cell.state_keys
    )


def _get_reset_mechanism(module: Any) -> str | None:
    state_function: Callable[..., Any] = module.state_function
    return MECHANISMS_BY_FUNCTION.get(getattr(state_function, "__name__", ""))


def _get_class_name(module: torch.nn.Module) -> str:
    """Return the key in STATE_KEYS of the class whose forward `module` has, or else ''."""
    package = sys.modules["snntorch"]
    names = (key for key in STATE_KEYS if type(module).forward is getattr(package, key).forward)
    return next(names, "")
