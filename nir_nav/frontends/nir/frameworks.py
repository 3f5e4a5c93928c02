"""Each framework's neurons, given the nodes that its exporter writes.

A class's fields are the parameters that the exporter drops, with the framework's own names and
defaults.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args, get_origin

import nir
import numpy as np
from pydantic import Field, PositiveFloat, ValidationInfo, field_validator

from nir_nav.arrays import Floats
from nir_nav.errors import ModelError
from nir_nav.frontends.nir import nodes
from nir_nav.frontends.nir.euler import Dynamics, discretize_node
from nir_nav.ir.firing import MAX_SPIKE_COUNT, NO_MIN_VOLTAGE, FiringRule, ResetMode
from nir_nav.settings import Settings

SNNTORCH_EXPORT_DT = 1e-4  # seconds, whatever the network's step
FLOAT32_TOLERANCE = 1e-6  # relative
DT_TOLERANCE = 1e-3  # relative, of a step that a node's parameters imply

type SpikeLimit = Annotated[int, Field(ge=1)]


class NodeContext(NamedTuple):
    name: str
    node: Any
    dt: float
    graph_names: Collection[str]


class Framework(Settings):
    """summary: its firing rule. dropped: what its exporter leaves out of the file.

    options_by_reset: the fields that each value of `--reset` sets.
    """

    summary: ClassVar[str]
    dropped: ClassVar[str] = ""
    options_by_reset: ClassVar[Mapping[ResetMode, Mapping[str, Any]]]

    def translate_node(self, context: NodeContext) -> nir.NIRNode:
        raise NotImplementedError

    @field_validator("*", mode="before")
    @classmethod
    def normalize_text(cls, value: Any, info: ValidationInfo) -> Any:
        """Accept `None` as text, and a choice in any letter case or by its unique beginning."""
        if not isinstance(value, str):
            return value
        annotation = cls.model_fields[info.field_name or ""].annotation
        text = value.strip().removesuffix("()").lower()
        if get_origin(annotation) is not Literal:
            return None if text in ("none", "null") else value
        matches = [choice for choice in get_args(annotation) if choice.lower().startswith(text)]
        return matches[0] if len(matches) == 1 else value


class Nir(Framework):
    summary = "NIR's equations by forward Euler, and a spike where v > threshold"
    options_by_reset: ClassVar = {mode: {"reset": mode} for mode in get_args(ResetMode)}

    reset: ResetMode = "value"

    def translate_node(self, context: NodeContext) -> nir.NIRNode:
        if self.reset == "value":
            return context.node
        dynamics = discretize_node(context.name, context.node, context.dt)
        return _create_node(context, dynamics, FiringRule(self.reset))


class SnnTorch(Framework):
    summary = (
        "beta and alpha from time constants exported at 1e-4 s, and a spike where v > threshold"
    )
    dropped = "reset_mechanism and reset_delay"
    options_by_reset: ClassVar = {
        "value": {"reset_mechanism": "zero"},
        "subtract": {"reset_mechanism": "subtract"},
        "none": {"reset_mechanism": "none"},
    }

    reset_mechanism: Literal["subtract", "zero", "none"] = "subtract"
    reset_delay: bool = True

    def translate_node(self, context: NodeContext) -> nir.NIRNode:
        name, node, _, graph_names = context
        _check_node_type(context, "snnTorch", nir.LIF | nir.CubaLIF | nir.LI | nir.CubaLI)
        is_synaptic = hasattr(node, "tau_syn")
        is_recurrent = name.endswith(".lif") and f"{name[:-4]}.w_rec" in graph_names
        voltage_leak = SNNTORCH_EXPORT_DT / _read_time_constant(context, is_signed=True)
        current_leak = np.ones_like(voltage_leak)
        gain = voltage_leak * node.r
        if is_synaptic:
            current_leak = SNNTORCH_EXPORT_DT / _read_time_constant(context, "tau_syn", True)
            gain = gain * current_leak * node.w_in
        # snnTorch clamps its factors, which are float32.
        alpha, beta = (
            np.clip(1 - leak, 0, 1).astype(np.float32).astype(float)
            for leak in (current_leak, voltage_leak)
        )
        dynamics = Dynamics(alpha, beta, _snap_to_one(gain), voltage_leak * node.v_leak)
        rule = self.create_rule(is_recurrent=is_recurrent, is_synaptic=is_synaptic)
        return _create_node(context, dynamics, rule)

    def create_rule(self, *, is_recurrent: bool, is_synaptic: bool) -> FiringRule:
        is_delayed = self.reset_delay or (is_recurrent and is_synaptic)  # RSynaptic ignores it
        match self.reset_mechanism:
            case "subtract":
                return FiringRule("subtract", "next_step" if is_delayed else "provisional")
            case "zero":  # all but Leaky discard the input of the step after a spike as well
                is_held = is_delayed and (is_recurrent or is_synaptic)
                return FiringRule("value", refractory_step_count=int(is_held))
            case "none":
                return FiringRule("none")


class Sinabs(Framework):
    """norm_input: None is each layer's default, which is true only for LIF."""

    summary = "decays of exp(-1 / tau) with tau in steps, and a spike where v >= threshold"
    dropped = "spike_fn, reset_fn, min_v_mem (which from_model sets to -1), norm_input and tau_syn"
    options_by_reset: ClassVar = {
        "value": {"reset_fn": "MembraneReset"},
        "subtract": {"reset_fn": "MembraneSubtract"},
    }

    spike_fn: Literal["MultiSpike", "SingleSpike", "MaxSpike"] = "MultiSpike"
    max_num_spikes_per_bin: SpikeLimit | None = None
    reset_fn: Literal["MembraneSubtract", "MembraneReset"] = "MembraneSubtract"
    reset_value: float = 0.0
    min_v_mem: float | None = None
    norm_input: bool | None = None
    tau_syn: PositiveFloat | None = None

    def translate_node(self, context: NodeContext) -> nir.NIRNode:
        node = context.node
        _check_node_type(context, "Sinabs", nir.IF | nir.LIF | nir.LI)
        zeros = np.zeros_like(node.r)
        beta, gain = zeros + 1, node.r
        if not isinstance(node, nir.IF):
            beta = np.exp(-1 / _read_time_constant(context))
            if isinstance(node, nir.LIF) if self.norm_input is None else self.norm_input:
                gain = gain * (1 - beta)
        if isinstance(node, nir.LI):  # ExpLeak, which has no synaptic current
            return _create_node(context, Dynamics(zeros, beta, gain, zeros), FiringRule())
        alpha = np.exp(-1 / self.tau_syn) if self.tau_syn else 0.0
        is_single = self.spike_fn == "SingleSpike"
        rule = FiringRule(
            "value" if self.reset_fn == "MembraneReset" else "subtract",
            comparison=">=",
            max_spike_count=1 if is_single else _limit_spike_count(self.max_num_spikes_per_bin),
        )
        # MembraneReset adds its value after every step, whether or not the neuron has fired.
        addend = self.reset_value if rule.reset_mode == "value" else 0.0
        return _create_node(
            context,
            Dynamics(zeros + alpha, beta, gain * (alpha or 1), beta * addend),
            rule,
            v_initial=-addend,
            v_min=NO_MIN_VOLTAGE if self.min_v_mem is None else self.min_v_mem - addend,
        )


class Rockpool(Framework):
    summary = "decays of exp(-dt / tau), one spike for each threshold in v, and a subtractive reset"
    dropped = "recurrent weights (w_rec), bias and max_spikes_per_dt, without a trace"
    options_by_reset: ClassVar = {"subtract": {}}

    bias: float = 0.0
    max_spikes_per_dt: SpikeLimit | None = None

    def translate_node(self, context: NodeContext) -> nir.NIRNode:
        _, node, dt, _ = context
        _check_node_type(context, "Rockpool", nir.CubaLIF | nir.LIF | nir.LI)
        tau = _read_time_constant(context)
        beta = np.exp(-dt / tau)
        if not np.allclose(node.r * dt, tau * beta, DT_TOLERANCE, 0):
            _refuse_dt(context, "Rockpool", _solve_rockpool_dt(tau.item(0), node.r.item(0)))
        zeros = np.zeros_like(beta)
        dynamics = Dynamics(zeros, beta, zeros + 1, zeros + self.bias)
        if isinstance(node, nir.LI):  # ExpSynTorch
            dynamics = Dynamics(zeros, beta, beta, zeros)
        if isinstance(node, nir.CubaLIF):
            alpha = np.exp(-dt / _read_time_constant(context, "tau_syn"))
            dynamics = dynamics._replace(current_decay_factor=alpha, input_gain=alpha)
        rule = FiringRule("subtract", "same_step", ">=", _limit_spike_count(self.max_spikes_per_dt))
        return _create_node(context, dynamics, rule)


class SpikingJelly(Framework):
    """soft_reset: `v_reset=None`, which must be exported as a hard reset to 0."""

    summary = "forward Euler, a spike where v >= threshold, and v starting at v_reset"
    options_by_reset: ClassVar = {"value": {"soft_reset": False}, "subtract": {"soft_reset": True}}

    soft_reset: bool = False

    def translate_node(self, context: NodeContext) -> nir.NIRNode:
        name, node, dt, _ = context
        _check_node_type(context, "SpikingJelly", nir.IF | nir.LIF | nir.CubaLIF)
        if (implied_dt := _find_spikingjelly_dt(node)) and abs(implied_dt / dt - 1) > DT_TOLERANCE:
            _refuse_dt(context, "SpikingJelly", implied_dt)
        dynamics = discretize_node(name, node, dt)
        dynamics = dynamics._replace(input_gain=_snap_to_one(dynamics.input_gain))
        rule = FiringRule("subtract" if self.soft_reset else "value", comparison=">=")
        return _create_node(context, dynamics, rule, v_initial=node.v_reset)


class Norse(Framework):
    summary = "time constants exported times dt, an unscaled input, and v starting at v_leak"
    dropped = "v_reset and reset_method"
    options_by_reset: ClassVar = {
        "value": {"reset_method": "reset_value"},
        "subtract": {"reset_method": "reset_subtract"},
    }

    reset_method: Literal["reset_value", "reset_subtract"] = "reset_value"
    v_reset: float = 0.0

    def translate_node(self, context: NodeContext) -> nir.NIRNode:
        name, node, dt, _ = context
        _check_node_type(context, "Norse", nir.IF | nir.LIF | nir.CubaLIF | nir.LI)
        changes = {key: value / dt for key, value in vars(node).items() if key.startswith("tau")}
        if isinstance(node, nir.IF):
            changes["r"] = node.r / dt
        if isinstance(node, nir.CubaLIF):
            changes["w_in"] = node.w_in * changes["tau_syn"] / dt
        if isinstance(node, nir.LI) and node.v_leak.any():
            raise ModelError(
                f"node {name!r} starts at a v_leak other than 0, which an LI node cannot state; "
                f"convert the Norse module itself, as file.py:function"
            )
        context = context._replace(node=replace(node, **changes))
        dynamics = discretize_node(name, context.node, dt)
        dynamics = dynamics._replace(input_gain=_snap_to_one(dynamics.input_gain))
        rule = FiringRule("subtract" if self.reset_method == "reset_subtract" else "value")
        initial_voltage = getattr(node, "v_leak", self.v_reset)
        return _create_node(
            context, dynamics, rule, v_reset=self.v_reset, v_initial=initial_voltage
        )


FRAMEWORKS: dict[str, type[Framework]] = {
    "nir": Nir,
    "snntorch": SnnTorch,
    "sinabs": Sinabs,
    "rockpool": Rockpool,
    "spikingjelly": SpikingJelly,
    "norse": Norse,
}


def _create_node(
    context: NodeContext, dynamics: Dynamics, rule: FiringRule, **voltages: Floats | float
) -> nir.NIRNode:
    """Return a NirnavLIF; or, if the node does not spike, the standard one with `dynamics`."""
    name, node, dt, _ = context
    if isinstance(node, nodes.SPIKING):
        voltages = {"v_threshold": node.v_threshold, "v_reset": node.v_reset} | voltages
        return nodes.create_lif_node(name, rule, **dynamics._asdict(), **voltages)
    current_leak, voltage_leak = (
        1 - dynamics.current_decay_factor,
        1 - dynamics.voltage_decay_factor,
    )
    if isinstance(node, nir.I) or not (voltage_leak.all() and current_leak.all()):
        return node
    gain, v_leak = dynamics.input_gain / voltage_leak, dynamics.bias / voltage_leak
    if isinstance(node, nir.LI):
        return nir.LI(dt / voltage_leak, gain, v_leak)
    return nir.CubaLI(dt / current_leak, dt / voltage_leak, gain, v_leak, 1 / current_leak)


def _check_node_type(context: NodeContext, framework: str, node_types: Any) -> None:
    if not isinstance(context.node, node_types):
        raise ModelError(
            f"node {context.name!r} is a {type(context.node).__name__}, which {framework}'s "
            f"exporter never writes; check --dialect"
        )


def _read_time_constant(context: NodeContext, key: str = "", is_signed: bool = False) -> Floats:
    """key: by default, the membrane's."""
    key = key or ("tau_mem" if hasattr(context.node, "tau_mem") else "tau")
    tau: Floats = getattr(context.node, key)
    if (tau == 0).any() or (not is_signed and (tau < 0).any()):
        raise ModelError(
            f"node {context.name!r}: {key} is {tau.min():g} but must be above 0; check whether "
            f"training diverged"
        )
    return tau


def _snap_to_one(gain: Floats) -> Floats:
    """A gain of 1 that an exporter has rounded would decide the spikes on a threshold."""
    return np.where(np.abs(gain - 1) < FLOAT32_TOLERANCE, 1.0, gain)


def _limit_spike_count(count: int | None) -> int:
    return min(count or MAX_SPIKE_COUNT, MAX_SPIKE_COUNT)


def _solve_rockpool_dt(tau: float, r: float) -> float | None:
    """Solve r = tau * exp(-dt / tau) / dt."""
    from scipy.special import lambertw

    return float(tau * lambertw(1 / r).real) if r > 0 else None


def _find_spikingjelly_dt(node: nir.NIRNode) -> float | None:
    """With `decay_input`, r is 1 and a LIF node does not show the step."""
    if not (node.r > 0).all() or (isinstance(node, nir.LIF) and (node.r == 1).all()):
        return None
    tau = getattr(node, "tau_mem", getattr(node, "tau", 1.0))
    return float(np.ravel(tau / node.r)[0])


def _refuse_dt(context: NodeContext, framework: str, implied_dt: float | None) -> None:
    remedy = f"give --dt {implied_dt:.4g}, or check --dialect" if implied_dt else "check --dialect"
    raise ModelError(
        f"node {context.name!r}: its r is not what {framework} exports at a step of "
        f"{context.dt:g} s; {remedy}"
    )
