"""The Backend and Executable of `torch`. Integers are held exactly in float64."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nir_nav.backends.protocol import (
    OVERFLOW_REGISTERS,
    Overflow,
    Probes,
    RunResult,
    State,
    StepCallback,
    ignore_steps,
    list_overflows,
)
from nir_nav.backends.torch.products import create_product
from nir_nav.backends.torch.stepping import StepObserver, SteppedExecutable
from nir_nav.ir.firing import FiringNeurons
from nir_nav.ir.gates import Gate, GatedNeurons
from nir_nav.ir.neurons import ProgrammableLIF, ZeroResetLIF
from nir_nav.ir.program import INPUT, Population, Program, Projection
from nir_nav.ir.quantized import QuantizedProgram, is_quantized
from nir_nav.nn import integer_arithmetic
from nir_nav.passes.lowering import lower_neurons
from nir_nav.series import SequenceBatch


class TorchBackend:
    def compile_program(self, program: Program) -> TorchExecutable:
        return TorchExecutable(program)


class TorchExecutable(SteppedExecutable):
    available_probes = Probes.SPIKES | Probes.VOLTAGES | Probes.OVERFLOWS

    def __init__(self, program: Program) -> None:
        self._program = lower_neurons(program)
        self._products = {p: create_product(p) for p in self._program.projections}
        self._counter: _OverflowCounter | None = None

    def run_batch(
        self,
        batch: SequenceBatch,
        *,
        probes: Probes = Probes.NONE,
        state: State | None = None,
        on_steps: StepCallback = ignore_steps,
    ) -> RunResult:
        if not (Probes.OVERFLOWS in probes and is_quantized(self._program)):
            return super().run_batch(batch, probes=probes, state=state, on_steps=on_steps)
        counting = copy.copy(self)
        counting._counter = counter = _OverflowCounter(self._program)
        result = counting.run_batch(
            batch, probes=probes & ~Probes.OVERFLOWS, state=state, on_steps=on_steps
        )
        return replace(result, overflows=counter.list_overflows())

    def iterate_steps(
        self, chunks: Iterable[Tensor], lengths: Sequence[int], observer: StepObserver
    ) -> Iterator[Tensor]:
        program = self._program
        history_length = 1 + max(
            (projection.delay for projection in program.projections), default=0
        )
        history: dict[str, dict[int, Tensor]] = {
            name: {} for name in (INPUT, *program.populations_by_name)
        }
        layers: dict[str, _LifLayer | _GatedLayer] = {}
        for population in program.populations:
            match population.neuron:
                case ProgrammableLIF() as lif:
                    layers[population.name] = _ProgrammableLayer(
                        program, population.name, lif, self._counter
                    )
                case ZeroResetLIF() as lif:
                    layers[population.name] = _LifLayer(
                        program, population.name, lif, self._counter
                    )
                case Gate() as gate:
                    layers[population.name] = _GatedLayer(gate, is_quantized=is_quantized(program))
        output_scale = torch.from_numpy(program.output_scale)
        for step, inputs in enumerate(row for chunk in chunks for row in chunk):
            if self._counter:
                self._counter.is_running = torch.tensor(lengths) > step
            history[INPUT][step] = self._encode_inputs(inputs.double())
            for population in program.populations:
                name = population.name
                output = self._sum_inputs(population, history, step)
                if name in layers:
                    output = layers[name].advance_step(output)
                if population.max_spike_count:
                    voltage = np.asarray(layers[name].voltage)
                    margins = partial(program.compute_margins, name, voltage)
                    observer.observe_spikes(
                        name, step, output.numpy(), population.max_spike_count, margins
                    )
                if observer.needs_voltages and population in program.voltage_populations:
                    stored = np.asarray(layers[name].voltage if name in layers else output)
                    observer.observe_voltages(name, step, program.convert_voltages(name, stored))
                history[name][step] = output
            for outputs in history.values():
                outputs.pop(step - history_length, None)
            yield torch.cat([history[name][step] for name in program.outputs], dim=1) / output_scale

    def _encode_inputs(self, inputs: Tensor) -> Tensor:
        program = self._program
        if not is_quantized(program):
            return inputs
        scaled = inputs * torch.from_numpy(program.input_scales[INPUT])
        encoded = integer_arithmetic.round_input(scaled, program.formats)
        if self._counter:
            self._counter.clipped_count += int((encoded != scaled.round()).sum())
        return encoded

    def _sum_inputs(
        self, population: Population, history: dict[str, dict[int, Tensor]], step: int
    ) -> Tensor:
        program = self._program
        total = torch.from_numpy(population.drive.get_level(step)).double()
        total = total.expand(len(history[INPUT][step]), -1)
        for projection in program.projections_by_target[population.name]:
            if step >= projection.delay:
                source = history[projection.source][step - projection.delay]
                product = self._products[projection](source)
                if is_quantized(program) and not projection.rounds_products:
                    product = product + projection.rounding_offset
                    if self._counter:
                        self._counter.check_product_sum(projection, product)
                    product = (product * 2.0**projection.exponent).floor()
                total = total + product
            elif projection.rounds_products:  # its rounded offset is added from step 0
                source = total.new_zeros(len(total), projection.weights.shape[1])
                total = total + self._products[projection](source)
        if self._counter:
            self._counter.check_input_sum(population, total)
        return total


class _OverflowCounter:
    """is_running: (batch,) whether the current step is within each sequence's length."""

    def __init__(self, program: QuantizedProgram) -> None:
        self._program = program
        self._counts = {
            name: dict.fromkeys(OVERFLOW_REGISTERS, 0) for name in program.populations_by_name
        }
        self.clipped_count = 0
        self.is_running = torch.ones(0, dtype=torch.bool)

    def add_overflows(self, name: str, register: str, has_overflowed: Tensor) -> None:
        self._counts[name][register] += int(has_overflowed[self.is_running].sum())

    def check_product_sum(self, projection: Projection, sums: Tensor) -> None:
        if self._program.sends_values(projection.source):
            limit = self._program.formats.product_sum_limit >> max(projection.exponent, 0)
            self.add_overflows(
                projection.target, "connection sum", (sums < -limit) | (sums >= limit)
            )

    def check_input_sum(self, population: Population, sums: Tensor) -> None:
        formats = self._program.formats
        is_lif = isinstance(population.neuron, ZeroResetLIF)
        limit = formats.activation_limit if is_lif else formats.state_limit
        self.add_overflows(population.name, "input sum", (sums < -limit) | (sums >= limit))

    def list_overflows(self) -> list[Overflow]:
        counts = {name: row.values() for name, row in self._counts.items()}
        return list_overflows(self.clipped_count, counts)


class _LifLayer:
    def __init__(
        self, program: Program, name: str, lif: ZeroResetLIF, counter: _OverflowCounter | None
    ) -> None:
        self._name = name
        self._counter = counter
        self._formats = program.formats if is_quantized(program) else None
        self._current_factor = torch.tensor(lif.current_decay_factor / program.decay_unit)
        self._voltage_factor = torch.tensor(lif.voltage_decay_factor / program.decay_unit)
        self._threshold = torch.tensor(lif.strict_threshold).double() * program.input_gain
        self._current = self.voltage = self._spikes = torch.zeros(1, len(lif.threshold)).double()

    def advance_step(self, activation: Tensor) -> Tensor:
        self._integrate_input(activation, self.voltage * (1 - self._spikes))
        self._spikes = (self.voltage > self._threshold).double()
        return self._spikes

    def _integrate_input(self, activation: Tensor, reset_voltage: Tensor) -> None:
        decayed_current = self._current * self._current_factor
        decayed_voltage = reset_voltage * self._voltage_factor
        if self._formats is None:
            self._current = decayed_current + activation
            self.voltage = decayed_voltage + self._current
        else:
            step = integer_arithmetic.step_lif_registers(
                decayed_current, decayed_voltage, activation, self._formats
            )
            self._current = step.current
            self.voltage = step.voltage
            if self._counter:
                self._counter.add_overflows(
                    self._name, "current", step.current != step.unwrapped_current
                )
                self._counter.add_overflows(
                    self._name, "voltage", step.voltage != step.unsaturated_voltage
                )


class _ProgrammableLayer(_LifLayer):
    def __init__(
        self, program: Program, name: str, lif: ProgrammableLIF, counter: _OverflowCounter | None
    ) -> None:
        super().__init__(program, name, lif, counter)
        parameters = lif.stack_parameters(program.input_gain)
        self._firing = FiringNeurons(lif.rule, parameters, is_quantized=is_quantized(program))

    def advance_step(self, activation: Tensor) -> Tensor:
        reset_voltage, pending_reset = self._firing.reset_voltage(self.voltage.numpy())
        self._integrate_input(activation, torch.from_numpy(reset_voltage))
        spikes, voltage = self._firing.fire_spikes(self.voltage.numpy() - pending_reset)
        self.voltage = torch.from_numpy(voltage)
        return torch.from_numpy(spikes)


class _GatedLayer(GatedNeurons):
    def advance_step(self, inputs: Any) -> Any:
        return torch.from_numpy(super().advance_step(inputs.numpy())).double()
