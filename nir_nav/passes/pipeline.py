"""The target-neutral passes, in order."""

from collections.abc import Callable
from typing import Any

from nir_nav.ir.program import Program
from nir_nav.passes.discretize import discretize_neurons
from nir_nav.passes.flatten import FlatGraph
from nir_nav.passes.fold import fold_linear_chains

# `flatten_graph` precedes them, and its result is kept for inspection and for rebuilding a module.
# `recognize_resets` follows them, and depends on the stored scales. A Target then applies
# `lower_neurons` or its own lowering, and then quantizes.
PASSES: tuple[Callable[[Any], Any], ...] = (
    fold_linear_chains,  # FlatGraph to FoldedGraph
    discretize_neurons,  # FoldedGraph to Program
)


def run_passes(graph: FlatGraph) -> Program:
    result: Any = graph
    for apply_pass in PASSES:
        result = apply_pass(result)
    assert isinstance(result, Program)
    return result
