"""Norse's neuron modules as NIR nodes, and NIR's neuron nodes as Norse cells."""

from typing import Any

import nir
import norse.torch as norse
import numpy as np
import torch
from norse.torch.functional import (
    iaf,
    leaky_integrator,
    leaky_integrator_box,
    lif,
    lif_box,
    lif_refrac,
    lsnn,
)
from norse.torch.functional.reset import reset_subtract, reset_value
from norse.torch.module import snn
from torch import Tensor

from nir_nav.arrays import Floats
from nir_nav.errors import ModelError
from nir_nav.frontends.nir.euler import discretize_node
from nir_nav.frontends.nir.nodes import (
    NirnavGatedCell,
    NirnavLIF,
    Shape,
    create_lif_node,
    list_parameter_names,
)
from nir_nav.frontends.torch.population import VOLTAGE_SUFFIX, PopulationNodes, flatten_parameter
from nir_nav.ir import limits
from nir_nav.ir.firing import FiringRule
from nir_nav.nn.discrete_lif import DiscreteLIFParameters, step_discrete_lif
from nir_nav.nn.gated import step_gated_cell

SEQUENCE_TYPES = (snn.SNN, snn.SNNRecurrent)
CELL_TYPES = (
    snn.SNNCell,
    snn.SNNRecurrentCell,
    norse.LILinearCell,
    norse.ConstantCurrentLIFEncoder,
    *SEQUENCE_TYPES,
)
UNREACHABLE_THRESHOLD = 1e30  # finite, because infinity would make Norse's resets NaN

# Keyed by step function, not by class, so that a subclass with other dynamics does not match.
NODE_TYPES = {
    lif.lif_feed_forward_step: nir.CubaLIF,
    lif.lif_step: nir.CubaLIF,
    lif_box.lif_box_feed_forward_step: nir.LIF,
    leaky_integrator.li_feed_forward_step: nir.CubaLI,
    leaky_integrator_box.li_box_feed_forward_step: nir.LI,
    iaf.iaf_feed_forward_step: nir.IF,
    iaf.iaf_step: nir.IF,
    lif_refrac.lif_refrac_feed_forward_step: NirnavLIF,
    lif_refrac.lif_refrac_step: NirnavLIF,
    lsnn.lsnn_feed_forward_step: NirnavLIF,
    lsnn.lsnn_step: NirnavLIF,
    step_gated_cell: NirnavGatedCell,
    step_discrete_lif: NirnavLIF,
}


def get_node_type(name: str, cell: Any) -> type:
    node_type: type | None
    if isinstance(cell, norse.LILinearCell):
        node_type = nir.CubaLI
    elif isinstance(cell, norse.ConstantCurrentLIFEncoder):
        is_stock = type(cell).forward is norse.ConstantCurrentLIFEncoder.forward
        node_type = nir.LIF if is_stock else None
    else:
        node_type = NODE_TYPES.get(getattr(cell, "step_function", cell.activation))
    reset = getattr(cell.p, "reset_method", reset_value)
    if node_type is None or reset not in (reset_value, reset_subtract):
        raise ModelError(
            f"layer {name!r} is a {type(cell).__name__} whose dynamics NIR cannot express; use "
            f"Norse's LIF, LIFBox, LIFRefrac, LSNN, LI, LIBox or IAF with a surrogate gradient "
            f"and a built-in reset"
        )
    return node_type


def get_lif_fields(fields: Any) -> Any:
    """Return a cell's parameters or state; of a refractory cell, the LIF's that they contain."""
    return getattr(fields, "lif", fields)


def get_spike_levels(cell: Any) -> int:
    """Return the maximum spike count per neuron and step; 0 if `cell` does not spike."""
    if hasattr(cell.p, "rule"):
        return int(cell.p.rule.max_spike_count)
    return int(getattr(cell.p, "levels", hasattr(get_lif_fields(cell.p), "v_th")))


def convert_norse_cell(
    name: str, cell: Any, output_shape: Shape, initial_state: Any
) -> PopulationNodes:
    """The nodes' voltages are shifted to start at 0.

    output_shape: of the cell's output for one sample. initial_state: None for the cell's own.
    """

    def read_parameter(key: str) -> Floats:
        return flatten_parameter(name, key, getattr(cell.p, key), output_shape)

    if isinstance(cell.p, DiscreteLIFParameters):
        keys = zip(list_parameter_names(NirnavLIF), cell.p._fields, strict=False)
        parameters = {node_key: read_parameter(key) for node_key, key in keys}
        if initial_state is not None:
            parameters["v_initial"] = flatten_parameter(name, "v", initial_state.v, output_shape)
        node = create_lif_node(name, cell.p.rule, **parameters)
        return PopulationNodes({"": node}, np.zeros_like(node.v_threshold))
    node, voltage_offset = _create_standard_node(name, cell, output_shape, initial_state)
    if getattr(cell, "is_memoryless", False):
        return PopulationNodes({"": nir.Threshold(node.v_threshold)}, voltage_offset)
    if getattr(cell.p, "reset_method", None) is reset_subtract:
        integrator = nir.LI(node.tau, node.r, node.v_leak)
        chain = {VOLTAGE_SUFFIX: integrator, "": nir.Threshold(node.v_threshold)}
        reset_gain = -(node.v_threshold + voltage_offset) * (node.tau / cell.dt - 1)
        return PopulationNodes(chain, voltage_offset, reset_gain)
    if get_node_type(name, cell) is not NirnavLIF:
        return PopulationNodes({"": node}, voltage_offset)
    parameters = discretize_node(name, node, cell.dt)._asdict()
    parameters |= {"v_threshold": node.v_threshold, "v_reset": node.v_reset}
    if isinstance(cell.p, lif_refrac.LIFRefracParameters):
        step_count = _count_refractory_steps(name, read_parameter("rho_reset"))
        rule = FiringRule(refractory_step_count=step_count)
        return PopulationNodes({"": create_lif_node(name, rule, **parameters)}, voltage_offset)
    parameters["adaptation_decay_factor"] = 1 - cell.dt * read_parameter("tau_adapt_inv")
    parameters["adaptation_increment"] = read_parameter("beta")
    # An LSNN updates its voltage from the current of the previous step.
    delay = nir.Delay(np.full_like(voltage_offset, cell.dt))
    node = create_lif_node(name, FiringRule(), **parameters)
    return PopulationNodes({".delay": delay, "": node}, voltage_offset)


def _count_refractory_steps(name: str, rho_reset: Floats) -> int:
    step_counts = np.ceil(rho_reset).clip(0)
    if np.ptp(step_counts):
        raise ModelError(
            f"layer {name!r}: rho_reset ranges from {rho_reset.min():g} to {rho_reset.max():g} "
            f"steps, but a population has one refractory period; use one layer for each"
        )
    step_count = int(step_counts[0])
    limits.check_limit(f"layer {name!r}", step_count, limits.MAX_DELAY, "refractory steps")
    return step_count


def _create_standard_node(
    name: str, cell: Any, output_shape: Shape, initial_state: Any
) -> tuple[nir.NIRNode, Floats]:
    """Return the node without adaptation, refractoriness or subtraction, and its voltage offset."""
    fields = get_lif_fields(cell.p)
    node_type = get_node_type(name, cell)
    node_type = nir.CubaLIF if node_type is NirnavLIF else node_type
    if initial_state is not None:
        initial_voltage = get_lif_fields(initial_state).v
    elif isinstance(cell, norse.ConstantCurrentLIFEncoder):
        initial_voltage = 0.0
    else:
        initial_voltage = fields.v_leak if hasattr(fields, "v_leak") else fields.v_reset
    voltage_offset = flatten_parameter(name, "the initial voltage", initial_voltage, output_shape)
    parameters = {"r": np.ones_like(voltage_offset) / (cell.dt if node_type is nir.IF else 1)}
    norse_keys = {"v_leak": "v_leak", "v_threshold": "v_th", "v_reset": "v_reset"}
    norse_keys |= {"tau": "tau_mem_inv", "tau_mem": "tau_mem_inv", "tau_syn": "tau_syn_inv"}
    for nir_key in list_parameter_names(node_type):
        if (norse_key := norse_keys.get(nir_key)) is None:
            continue
        values = flatten_parameter(name, norse_key, getattr(fields, norse_key), output_shape)
        is_rate = norse_key.endswith("_inv")
        if is_rate and (values <= 0).any():
            raise ModelError(
                f"layer {name!r}: {norse_key} must be above 0, but is {values.min():g}"
            )
        parameters[nir_key] = 1 / values if is_rate else values - voltage_offset
    if "tau_syn" in parameters:
        # Norse adds its input to the current unscaled; NIR's Euler step scales it by dt / tau_syn.
        parameters["w_in"] = parameters["tau_syn"] / cell.dt
    return node_type(**parameters), voltage_offset


def convert_node_to_cell(node: nir.NIRNode, dt: float) -> tuple[torch.nn.Module, Tensor, type]:
    """Return the Norse cell for a node other than `nir.I`, its input gain and its state type."""

    def read_tensor(key: str) -> Tensor:
        return torch.tensor(np.ravel(getattr(node, key, 0.0)), dtype=torch.float64)

    def invert_time_constant(key: str) -> Tensor:
        time_constant = read_tensor(key)
        return torch.where((time_constant / dt - 1).abs() < 1e-6, 1 / dt, 1 / time_constant)

    if isinstance(node, nir.Threshold):
        cell = norse.IAFCell(iaf.IAFParameters(v_th=read_tensor("threshold")), dt)
        cell.is_memoryless = True  # its caller passes a zero state in every step
        return cell, torch.ones(1, dtype=torch.float64), iaf.IAFFeedForwardState
    spike_parameters = {"v_th": read_tensor("v_threshold"), "v_reset": read_tensor("v_reset")}
    if isinstance(node, nir.IF):
        return (
            norse.IAFCell(iaf.IAFParameters(**spike_parameters), dt),
            read_tensor("r") * dt,
            iaf.IAFFeedForwardState,
        )
    if isinstance(node, nir.LI | nir.LIF):
        leak_parameters = {
            "tau_mem_inv": invert_time_constant("tau"),
            "v_leak": read_tensor("v_leak"),
        }
        if isinstance(node, nir.LI):
            box = leaky_integrator_box
            return (
                norse.LIBoxCell(box.LIBoxParameters(**leak_parameters), dt=dt),
                read_tensor("r"),
                box.LIBoxState,
            )
        cell = norse.LIFBoxCell(lif_box.LIFBoxParameters(**leak_parameters, **spike_parameters), dt)
        return cell, read_tensor("r"), lif_box.LIFBoxFeedForwardState
    leak_parameters = {
        "tau_syn_inv": invert_time_constant("tau_syn"),
        "tau_mem_inv": invert_time_constant("tau_mem"),
        "v_leak": read_tensor("v_leak"),
    }
    gain = read_tensor("r") * (read_tensor("w_in") * dt * leak_parameters["tau_syn_inv"])
    if isinstance(node, nir.CubaLI):
        return norse.LICell(norse.LIParameters(**leak_parameters), dt=dt), gain, norse.LIState
    return (
        norse.LIFCell(norse.LIFParameters(**leak_parameters, **spike_parameters), dt=dt),
        gain,
        norse.LIFFeedForwardState,
    )


def disable_threshold(parameters: Any) -> Any:
    """Return parameters with which a cell's new state holds its voltage before the reset."""
    if isinstance(parameters, lif_refrac.LIFRefracParameters):
        return parameters._replace(lif=disable_threshold(parameters.lif))
    threshold = torch.full_like(torch.as_tensor(parameters.v_th), UNREACHABLE_THRESHOLD)
    return parameters._replace(v_th=threshold)
