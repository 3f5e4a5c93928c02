"""The Backend and Executable protocols, and the result of a run."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, Protocol

from nir_nav.arrays import Floats
from nir_nav.backends.raster import Raster, Waveform
from nir_nav.errors import BackendError
from nir_nav.ir.costs import Activity
from nir_nav.ir.program import Program
from nir_nav.ir.scales import Ranges
from nir_nav.series import SequenceBatch, Series

type StepCallback = Callable[[int], None]  # receives the number of steps since its last call
type State = Any  # opaque; valid only for the Executable that returned it


def ignore_steps(step_count: int) -> None:
    """The StepCallback of callers that show no progress."""


class Probes(Flag):
    """What a run returns besides its outputs."""

    NONE = 0
    SPIKES = auto()
    OVERFLOWS = auto()
    STATISTICS = auto()  # `activity` and `ranges`; doubles the run time
    STATE = auto()
    VOLTAGES = auto()


RECORDED_PROBES = Probes.SPIKES | Probes.VOLTAGES  # those that fill a Trace


@dataclass(frozen=True)
class Overflow:
    """How many times a value did not fit its register."""

    population: str
    register: str
    count: int

    @property
    def is_fatal(self) -> bool:
        """A saturated voltage only shortens a silence; other registers wrap or clip a signal."""
        return self.register != "voltage"

    def __str__(self) -> str:
        return f"the {self.register} of {self.population!r} overflowed {self.count:,} times"


OVERFLOW_REGISTERS = ("input sum", "current", "voltage", "connection sum")  # of each population


def list_overflows(clipped_count: int, counts: Mapping[str, Iterable[int]]) -> list[Overflow]:
    """clipped_count: of input values. counts: by population, one for each of OVERFLOW_REGISTERS."""
    overflows = [Overflow("input", "value", clipped_count)]
    overflows += [
        Overflow(name, register, int(count))
        for name, row in counts.items()
        for register, count in zip(OVERFLOW_REGISTERS, row, strict=True)
    ]
    return [overflow for overflow in overflows if overflow.count]


@dataclass(frozen=True, eq=False)
class Trace:
    """One sequence's result. output: (steps, outputs) in model units.

    spikes: by spiking population.
    voltages: by population, `Program.convert_voltages` of its state before any reset. A gated
    cell that does not spike has none.
    """

    output: Floats
    spikes: dict[str, Raster] = field(default_factory=dict)
    voltages: dict[str, Waveform] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class RunResult:
    """traces: one for each sequence. The other fields cover the whole batch, from its first step,
    and are empty unless their probe was requested.
    """

    traces: list[Trace]
    overflows: list[Overflow] = field(default_factory=list)
    activity: Activity | None = None
    ranges: Ranges | None = None
    state: State | None = None

    @classmethod
    def from_outputs(cls, outputs: Iterable[Floats]) -> RunResult:
        return cls([Trace(output) for output in outputs])

    @property
    def outputs(self) -> list[Floats]:
        return [trace.output for trace in self.traces]

    @property
    def fatal_overflows(self) -> list[Overflow]:
        return [overflow for overflow in self.overflows if overflow.is_fatal]


class Executable(Protocol):
    """A compiled network. It never runs another back end, so it offers only what it can observe."""

    @property
    def available_probes(self) -> Probes: ...

    def run_batch(
        self,
        batch: SequenceBatch,
        *,
        probes: Probes = Probes.NONE,
        state: State | None = None,
        on_steps: StepCallback = ignore_steps,
    ) -> RunResult:
        """Run each sequence from the zero state, or continue (and consume) an earlier `state`."""

    def read_voltages(self, inputs: Series, steps: Mapping[str, int]) -> dict[str, Floats]:
        """Return each named population's voltages less its thresholds, in model units, at its
        step and before the reset.
        """


class Backend(Protocol):
    def compile_program(self, program: Program) -> Executable:
        """program: a float Program, or a QuantizedProgram."""


def check_probes(executable: Executable, probes: Probes, state: State | None) -> None:
    if state is not None:
        probes |= Probes.STATE
    if missing := probes & ~executable.available_probes:
        raise BackendError(
            f"{type(executable).__name__} has no probe {missing.name}; use the native back end"
        )
