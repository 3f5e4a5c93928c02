"""The PyTorch side of the source and execution links."""

from collections.abc import Sequence
from dataclasses import dataclass

import nir
import numpy as np

from nir_nav.arrays import Floats
from nir_nav.backends.protocol import Executable, StepCallback
from nir_nav.backends.registry import create_backend
from nir_nav.errors import ModelError
from nir_nav.ir.gates import FIRST_THRESHOLD, Gate
from nir_nav.ir.program import Program
from nir_nav.ir.quantized import is_quantized
from nir_nav.model import Model
from nir_nav.progress import create_progress
from nir_nav.series import SequenceBatch, count_steps
from nir_nav.tasks.protocol import PreparedInput, join_batches, name_sequences
from nir_nav.verification.comparison import Side, Tolerance, run_side
from nir_nav.verification.source import compare_source

MODULE_REMEDY = (
    "A NIR graph does the same in every step, so the module must not branch on the step number or "
    "on its data, or rescale by a statistic of its input; move that outside the module"
)
DEFECT_REMEDY = "This is a defect in nirnav and not in the model; do not deploy this conversion"


@dataclass(frozen=True, eq=False)
class Reference:
    description: str
    executable: Executable


def create_reference(model: Model, program: Program) -> Reference:
    """Return what computes `program` in torch, and is nearest to the model's source."""
    from nir_nav.backends.torch.module import ModuleExecutable
    from nir_nav.frontends.torch import exporter
    from nir_nav.frontends.torch.runner import ModuleRunner
    from nir_nav.nn.network import Network

    if model.load_source:
        source = model.load_source()
        if not is_quantized(program) or exporter.get_formats(source.module) == program.formats:
            runner = ModuleRunner(
                source.module, source.input_shape, is_quantized=is_quantized(program)
            )
            # Only nirnav's own networks are known to keep the samples of a batch independent.
            executable = ModuleExecutable(
                runner,
                supports_batches=isinstance(source.module, Network),
                graded_names=program.populations_by_name.keys() - read_thresholds(model).keys(),
            )
            return Reference("the module as authored", executable)
    if is_quantized(program):
        description = "the graph's integer arithmetic in plain torch"
        return Reference(description, create_backend("torch").compile_program(program))
    runner = exporter.create_graph_runner(model.deployable)
    return Reference(
        "the graph rebuilt from Norse cells", ModuleExecutable(runner, supports_batches=True)
    )


def run_reference(
    model: Model, reference: Reference, batch: SequenceBatch, on_steps: StepCallback
) -> Side:
    return run_side("in PyTorch", reference.executable, batch, read_thresholds(model), on_steps)


def read_thresholds(model: Model) -> dict[str, Floats]:
    """Return, by spiking population, `Side.thresholds` as the graph states them."""
    thresholds = {}
    for population in model.float_program.spiking_populations:
        node = model.deployable.flat_graph.nodes[population.name]
        if isinstance(population.neuron, Gate):
            thresholds[population.name] = np.tile([FIRST_THRESHOLD, 1.0], (population.size, 1))
        else:
            values = node.threshold if isinstance(node, nir.Threshold) else node.v_threshold
            thresholds[population.name] = np.tile(np.reshape(values, (-1, 1)), 2)
    return thresholds


def check_module(
    model: Model,
    inputs: Sequence[PreparedInput],
    progress: bool = False,
    *,
    include_stock: bool = False,
) -> None:
    """Raise ModelError if the graph differs from its module on `inputs`.

    The export's probe suffices for a module without user code, so it runs only if `include_stock`.
    """
    has_module = model.artifact and model.load_source
    if not (inputs and has_module and (model.has_user_code or include_stock)):
        return
    batch = join_batches(inputs)
    with create_progress(progress) as display:
        on_steps = display.add_bar("checking the module", count_steps(batch))
        side = run_reference(model, create_reference(model, model.float_program), batch, on_steps)
    comparison = compare_source(name_sequences(inputs), side, model.float_program).comparison
    for difference in comparison.describe_differences(Tolerance()).values():
        remedy = get_source_remedy(model)
        raise ModelError(f"{model.name} differs from its NIR graph: {difference}. {remedy}")


def get_source_remedy(model: Model) -> str:
    return MODULE_REMEDY if model.has_user_code else DEFECT_REMEDY
