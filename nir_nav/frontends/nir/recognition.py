"""Guessing which framework exported a graph, to suggest a dialect. No file names its exporter."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import nir
import numpy as np

from nir_nav.frontends.nir.frameworks import SNNTORCH_EXPORT_DT
from nir_nav.ir import limits

LEAKY = (nir.LIF, nir.CubaLIF, nir.LI)
MAX_ROCKPOOL_STEP_COUNT = 1000  # of a time constant by which it is recognized


class Guess(NamedTuple):
    dialect: str
    evidence: str


def guess_dialect(graph: nir.NIRGraph, dt: float | None) -> Guess | None:
    """Return None if nothing suggests an exporter."""
    named_nodes = dict(_iterate_nodes(graph, "", 0))
    neurons = [node for node in named_nodes.values() if isinstance(node, (*LEAKY, nir.IF))]
    if not neurons:
        return None
    if any(re.search(r"(LIF|ExpSyn|LIFNeuron)Torch", name) for name in named_nodes):
        return Guess("rockpool", "its nodes are named after Rockpool's classes")
    if "input_1" in named_nodes and any(re.fullmatch(r"_\d+", name) for name in named_nodes):
        return Guess("spikingjelly", "its nodes are named input_1, _0, _1")
    weights = [node.weight for node in named_nodes.values() if hasattr(node, "weight")]
    if not (weights and all(map(_is_float32, weights))):
        return None  # not trained in torch
    gains = _read_values(neurons, "r")
    leaky = [node for node in neurons if isinstance(node, LEAKY)]
    taus = _read_values(leaky, "tau_mem", "tau")
    if len(leaky) == len(neurons) and len(taus) == len(gains):
        if np.allclose(taus, gains * SNNTORCH_EXPORT_DT, 1e-4, 0):
            return Guess("snntorch", "tau / r is 1e-4 s")
        # For a long time constant, that formula is the same as the common r = tau / dt.
        is_short = dt and ((taus > 0) & (taus < MAX_ROCKPOOL_STEP_COUNT * dt)).all()
        if dt and is_short and np.allclose(gains * dt, taus * np.exp(-dt / taus), 1e-4, 0):
            return Guess("rockpool", "r is tau * exp(-dt / tau) / dt")
    if (gains == 1).all():
        if leaky and taus.max() < (dt or 1e-3) / 2:
            return Guess("norse", "r is 1, and the time constants are far below a step")
        if taus.min(initial=1) >= 1 and dt in (None, 1):
            return Guess("sinabs", "r is 1, and time is in steps")
        if not leaky:
            return Guess("norse", "r is 1, though the step is not")
    return None


def _iterate_nodes(graph: nir.NIRGraph, prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    limits.check_limit("the graph", depth, limits.MAX_NESTING, "levels of nesting")
    for name, node in graph.nodes.items():
        if isinstance(node, nir.NIRGraph):
            yield from _iterate_nodes(node, f"{prefix}{name}.", depth + 1)
        else:
            yield prefix + name, node


def _is_float32(values: Any) -> bool:
    return getattr(values, "dtype", None) == np.float32


def _read_values(neurons: list[Any], *keys: str) -> Any:
    """Concatenate each node's first parameter of `keys`."""
    arrays = [
        next(np.ravel(vars(node)[key]) for key in keys if key in vars(node)) for node in neurons
    ]
    return np.concatenate([np.zeros(0), *arrays])
