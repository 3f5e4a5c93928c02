"""Running an arbitrary module in float64, with a hook on each step of each neuron layer."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

import norse.torch as norse
import torch
from torch import Tensor

from nir_nav.choices import Readout
from nir_nav.errors import DataError, ModelError, NirnavError, summarize_exception
from nir_nav.frontends.nir.nodes import Shape
from nir_nav.frontends.torch import results, snntorch_cells
from nir_nav.frontends.torch.cell_steps import (
    CellStep,
    StepDispatcher,
    StepHook,
)
from nir_nav.frontends.torch.cells import MIN_FIXED_STEP_COUNT, check_cells, install_cell_hooks
from nir_nav.frontends.torch.float64 import Float64Mode, copy_as_float64
from nir_nav.frontends.torch.max_pooling import MaxPoolingCell, MaxPoolingMode
from nir_nav.frontends.torch.norse_cells import SEQUENCE_TYPES
from nir_nav.frontends.torch.readout import ReadoutRecorder, Reduction
from nir_nav.frontends.torch.results import StateTracker, count_state_items, select_outputs
from nir_nav.ir import limits
from nir_nav.nn.quantized import QuantizedLinear, set_quantized

PROBE_STEP_COUNT = 17  # a prime, so that no reshape mistakes time for another axis
MAX_FIXED_STEP_COUNT = PROBE_STEP_COUNT << 8  # of a loop that indexes the input

# What a module's forward takes: one step and its state; the whole sequence, time first; one step,
# with the state stored in the module's attributes; or one static input, for all its steps.
type CallingConvention = Literal["step", "sequence", "stateful", "static"]


class InputShapeError(ModelError):
    """The module raised an exception, most likely because its input has the wrong shape."""


@dataclass
class _Probe:
    """A run on zeros. The counts are by cell, and `result` is that of the module's last call."""

    step_counts: Counter[str] = field(default_factory=Counter)
    restart_counts: Counter[str] = field(default_factory=Counter)
    pooling_names: set[str] = field(default_factory=set)
    tracker: StateTracker = field(default_factory=StateTracker)
    result: Any = None

    def count_step(self, step: CellStep) -> tuple[Tensor, Any]:
        self.step_counts[step.population] += 1
        if isinstance(step.cell, MaxPoolingCell):
            self.pooling_names.add(step.population)
        if step.state is None and getattr(step.cell.p, "kind", "") not in ("relu", "blend"):
            self.restart_counts[step.population] += 1
        return step.compute_output()

    @property
    def min_step_count(self) -> int:
        names = self.step_counts.keys() - self.pooling_names
        return min((self.step_counts[name] for name in names), default=0)


class ModuleRunner:
    """Runs copies, so the user's module, its training mode and its state are never modified.

    fixed_step_count: None unless the module runs for its own number of steps.
    readout: how the module reduces its output over time; the runner yields the steps before that.
    notes: tell the user where the graph's input or output is not the module's.
    """

    def __init__(
        self, module: torch.nn.Module, input_shape: Shape, *, is_quantized: bool = False
    ) -> None:
        limits.check_limit("the input", math.prod(input_shape), limits.MAX_NEURONS, "values")
        check_cells(module)
        self.module = copy_as_float64(module).eval()
        self.input_shape = input_shape
        set_quantized(self.module, is_quantized)
        for submodule in self.module.modules():
            if isinstance(submodule, QuantizedLinear):
                submodule.freeze_weights()
        self.fixed_step_count: int | None = None
        self.readout: Readout | None = None
        self._population_counts: Counter[str] = Counter()  # by cell: the populations that share it
        self._may_create_float32 = True
        self._may_pool = True
        self._reduced_sizes: set[int] = set()  # of the outputs that have no time axis
        self._parameters = results.list_parameters(self.module)[1:]
        self._state_parameter_count = results.count_state_parameters(self._parameters)
        probe = self._detect_calling_convention()
        self._select_outputs(probe)

    @property
    def runs_all_steps(self) -> bool:
        """Whether one call of the module computes the whole sequence."""
        return self.calling_convention in ("sequence", "static")

    def check_step_count(self, step_count: int) -> None:
        """Raise DataError unless the module takes a whole input of `step_count` steps."""
        if self.fixed_step_count not in (None, step_count):
            raise DataError(
                f"the input's step count is {step_count:,}, but {self._describe_input()}"
            )

    def run_steps(
        self,
        inputs: Iterable[Tensor],
        hook: StepHook,
        prepare_module: Callable[[torch.nn.Module], None] | None = None,
    ) -> Iterator[Tensor]:
        """Yield each step's output. inputs: chunks (steps, batch, *input_shape), float64.

        `prepare_module` receives the copy of the module that is about to run. For a module with a
        fixed number of steps, `inputs` may be a prefix.
        """
        if self.fixed_step_count is None:
            return self._iterate_outputs(inputs, hook, prepare_module)
        x = torch.cat([*inputs])
        if len(x) > self.fixed_step_count:
            self.check_step_count(len(x))
        if self.calling_convention == "static" and not x.equal(x[:1].expand_as(x)):
            raise DataError(f"the input changes over time, but {self._describe_input()}")
        padding = x[-1:].expand(self.fixed_step_count - len(x), *x.shape[1:])

        def skip_padding(step: CellStep) -> tuple[Tensor, Any]:
            return hook(step) if step.step < len(x) else step.compute_output()

        return islice(self._iterate_outputs([x, padding], skip_padding, prepare_module), len(x))

    def _iterate_outputs(
        self,
        inputs: Iterable[Tensor],
        hook: StepHook,
        prepare_module: Callable[[torch.nn.Module], None] | None,
    ) -> Iterator[Tensor]:
        recorder = ReadoutRecorder(self._reduced_sizes) if self.readout else None
        try:
            for x, result in self._call_module(inputs, hook, prepare_module, recorder):
                outputs = self._selection.get_outputs(result)
                if not self.runs_all_steps:
                    yield _join_outputs(outputs, len(x))
                    continue
                sequences: list[Any] = outputs
                if recorder:
                    sequences = [
                        recorder.find_reduction(output, len(x), self.readout).steps
                        for output in outputs
                    ]
                if len(sequences[0]) != len(x):
                    raise ModelError(
                        f"for {len(x)} steps the module returns {len(sequences[0])}; it must "
                        f"return every step, time first"
                    )
                for step_outputs in zip(*sequences, strict=True):
                    yield _join_outputs(step_outputs, x.shape[1])
        except NirnavError:
            raise
        except Exception as error:
            raise ModelError(
                f"the module's forward failed with {summarize_exception(error)}"
            ) from error

    def _call_module(
        self,
        inputs: Iterable[Tensor],
        hook: StepHook,
        prepare_module: Callable[[torch.nn.Module], None] | None = None,
        observer: StateTracker | ReadoutRecorder | None = None,
    ) -> Iterator[tuple[Tensor, Any]]:
        """Yield the input and the result of each call."""
        module = copy_as_float64(self.module)
        dispatcher = StepDispatcher(hook, self._population_counts)
        install_cell_hooks(module, dispatcher)
        self._float64_mode = Float64Mode()
        pooling_mode = MaxPoolingMode(module, dispatcher) if self._may_pool else None
        modes = [self._float64_mode if self._may_create_float32 else None, pooling_mode, observer]
        if observer:
            dispatcher.listeners.append(observer.record_step)
        if prepare_module:
            prepare_module(module)
        snntorch_neurons = list(filter(snntorch_cells.is_snntorch_neuron, module.modules()))
        state: list[Any] = [None] * sum(map(results.is_required, self._parameters))
        input_step_count = 0
        input_steps = (chunk[index] for chunk in inputs for index in range(len(chunk)))
        for x in [torch.cat([*inputs])] if self.runs_all_steps else input_steps:
            if pooling_mode and self.runs_all_steps:
                pooling_mode.sequence_length = len(x)
            # A copy, since the module may modify its input in place.
            argument = (x[0] if self.calling_convention == "static" else x).clone()
            with torch.no_grad(), ExitStack() as stack:
                for mode in filter(None, modes):
                    stack.enter_context(mode)
                if snntorch_neurons:
                    stack.enter_context(snntorch_cells.register_instances(snntorch_neurons))
                result = module(argument, *state)
            input_step_count += len(x) if self.runs_all_steps else 1
            for name in self._population_counts:
                if (step_count := dispatcher.step_counts[name]) != input_step_count:
                    raise ModelError(
                        f"layer {name!r} made {step_count:,} steps for {input_step_count:,} "
                        f"steps of input; call every layer once per step, as a NIR graph does"
                    )
            if self.calling_convention == "step":
                state_count = count_state_items(result, self._state_parameter_count)
                state = list(result[-state_count:]) if state_count else []
            yield x, result

    def _describe_input(self) -> str:
        count = self.fixed_step_count
        if self.calling_convention != "static":
            return f"the module always runs for {count} steps; give it that many for each sample"
        return (
            f"the module runs for {count} steps on one static input, and its graph takes an input "
            f"in every step; give each sample as np.repeat(sample[None], {count}, axis=0)"
        )

    def _detect_calling_convention(self) -> _Probe:
        """Choose the first convention in which every cell steps once per input step."""
        submodules = list(self.module.modules())
        candidates: list[CallingConvention]
        if any(isinstance(submodule, SEQUENCE_TYPES) for submodule in submodules):
            candidates = ["sequence"]
        else:
            candidates = ["sequence", "stateful"]
            if self._parameters:
                candidates.insert(0, "step")
        has_encoder = any(isinstance(item, norse.ConstantCurrentLIFEncoder) for item in submodules)
        if has_encoder or not (self._state_parameter_count or is_stock_module(self.module)):
            candidates.insert(0, "static")
        errors: dict[CallingConvention, Exception] = {}
        for convention in candidates:
            self.calling_convention = convention
            try:
                probe = self._probe_convention()
            except Exception as error:
                errors[convention] = error
            else:
                # User code may create its first float32 tensor after the probe's last step.
                self._may_create_float32 = self._float64_mode.has_cast or not is_stock_module(
                    self.module
                )
                self._may_pool = bool(probe.pooling_names)
                return probe
        if not has_encoder and "static" in errors:
            errors["static"] = errors.pop("static")  # the least likely to be meant
        first_error = next(iter(errors.values()))
        raise next(
            (error for error in errors.values() if isinstance(error, ModelError)),
            InputShapeError(
                f"the module's forward fails on an input of shape {self.input_shape} per step "
                f"({summarize_exception(first_error)}); pass the correct shape with --input-shape, "
                f"and make time the first axis of a sequence"
            ),
        ) from first_error

    def _probe_convention(self) -> _Probe:
        """Count each cell's populations, or raise if the module has another convention."""
        is_static = self.calling_convention == "static"
        probe, length = self._run_long_probe(1 if is_static else PROBE_STEP_COUNT)
        is_fixed = is_static or length > PROBE_STEP_COUNT
        if self.runs_all_steps and not is_fixed and not is_stock_module(self.module):
            is_fixed = (
                0 < probe.min_step_count == self._run_long_probe(length + 1)[0].min_step_count
            )
        step_count = probe.min_step_count if is_fixed else PROBE_STEP_COUNT
        if step_count < MIN_FIXED_STEP_COUNT:
            raise ValueError(f"for {length} steps of input, a layer made {step_count}")
        if step_count != length:
            probe = _Probe()
            self._run_probe(probe, step_count)
        for name, count in probe.step_counts.items():
            if count % step_count:
                raise ValueError(f"layer {name!r} made {count} steps for {step_count} of input")
            if probe.restart_counts[name] > count // step_count:
                raise ModelError(
                    f"layer {name!r} is not given back its state, so it is reinitialized in every "
                    f"step; pass the state that it returns to its next call"
                )
        self.fixed_step_count = step_count if is_fixed else None
        for name, count in probe.step_counts.items():
            self._population_counts[name] = count // step_count
        return probe

    def _run_long_probe(self, length: int) -> tuple[_Probe, int]:
        """Return a probe and its length, which is raised until no loop passes the input's end."""
        while True:
            probe = _Probe()
            try:
                self._run_probe(probe, length)
            except IndexError:
                has_passed_end = self.runs_all_steps and probe.min_step_count >= length > 1
                if not has_passed_end or length >= MAX_FIXED_STEP_COUNT:
                    raise
                length = 2 * length
            else:
                return probe, length

    def _run_probe(
        self, probe: _Probe, step_count: int, recorder: ReadoutRecorder | None = None
    ) -> None:
        zeros = torch.zeros(step_count, 1, *self.input_shape, dtype=torch.float64)
        for _, result in self._call_module(
            [zeros], probe.count_step, observer=recorder or probe.tracker
        ):
            probe.result = result

    def _select_outputs(self, probe: _Probe) -> None:
        step_count = self.fixed_step_count or PROBE_STEP_COUNT
        takes_state = self.calling_convention != "stateful"
        self._selection = select_outputs(
            probe.result,
            count_state_items(probe.result, self._state_parameter_count * takes_state),
            probe.tracker,
            step_count if self.runs_all_steps else None,
        )
        self.notes = self._selection.notes + [self._describe_input()] * bool(self.fixed_step_count)
        outputs = self._selection.get_outputs(probe.result)
        reduced = [output for output in outputs if output.ndim < 2 or len(output) != step_count]
        if not (self.runs_all_steps and reduced):
            return
        self._reduced_sizes = {output.numel() for output in reduced}
        recorder = ReadoutRecorder(self._reduced_sizes)
        self._run_probe(probe, step_count, recorder)
        reductions: list[Reduction] = [
            recorder.find_reduction(output, step_count, None)
            for output in self._selection.get_outputs(probe.result)
            if output.ndim < 2 or len(output) != step_count
        ]
        kinds: list[str] = [reduction.readout for reduction in reductions]
        kinds += ["every step"] * (len(outputs) - len(reduced))
        if len(set(kinds)) > 1:
            raise ModelError(
                f"the module's outputs are reduced over time in different ways "
                f"({', '.join(kinds)}); reduce all of them alike, or return only those to deploy"
            )
        self.readout = reductions[0].readout
        self.notes.append(
            f"the module's read-out over time is {self.readout!r}; the graph outputs every step, "
            f"and the read-out is stored with it"
        )
        self.notes += [
            f"the module's final `{name}` is not in the graph; it does not change the class"
            for name in sorted({reduction.normalization for reduction in reductions} - {""})
        ]


def is_stock_module(
    module: torch.nn.Module, packages: tuple[str, ...] = ("torch", "norse", "nir_nav")
) -> bool:
    """Return whether only code of `packages` runs that is time-invariant and takes any input."""
    return all(
        type(submodule).__module__.partition(".")[0] in packages
        and not isinstance(
            submodule,
            (torch.jit.ScriptModule, torch.fx.GraphModule, norse.ConstantCurrentLIFEncoder),
        )
        # Norse's Lift also accepts a callable that is not a module.
        and isinstance(getattr(submodule, "lifted_module", submodule), torch.nn.Module)
        and not (
            "forward" in vars(submodule) or submodule._forward_hooks or submodule._forward_pre_hooks
        )
        for submodule in module.modules()
    )


def _join_outputs(outputs: Iterable[Tensor], batch_size: int) -> Tensor:
    first, *others = outputs
    if not others:
        return first
    return torch.cat([output.reshape(batch_size, -1) for output in (first, *others)], dim=1)
