"""The result of `verify`. The JSON report has the fields of these classes."""

from dataclasses import dataclass
from typing import Literal

from nir_nav.backends.protocol import Overflow
from nir_nav.targets.hardware import Hardware
from nir_nav.targets.protocol import Core
from nir_nav.tasks.protocol import Metrics

type LinkName = Literal["source", "quantization", "execution", "silicon"]

TIE_TOLERANCE = 1e-9  # relative to the threshold; within it, float64 rounding decides a spike


@dataclass(frozen=True)
class SpikeDifference:
    """Voltages are in model units, as compared with the threshold, before any reset."""

    input: str
    step: int
    neuron: int
    reference_fired: bool
    reference_voltage: float
    deployed_voltage: float
    threshold: float
    tie: bool


@dataclass(frozen=True)
class PopulationResult:
    """compared: neurons times steps. spikes: the reference's. firing_rate: their ratio."""

    name: str
    neurons: int
    placement: str
    compared: int
    spikes: int
    different: int
    firing_rate: float
    first_difference: SpikeDifference | None


@dataclass(frozen=True)
class OutputDifference:
    input: str
    step: int
    output: int
    reference: float
    deployed: float


@dataclass(frozen=True)
class OutputResult:
    compared: int
    different: int
    largest_difference: float
    first_difference: OutputDifference | None


@dataclass(frozen=True)
class InputResult:
    """scores: by side, the task's metrics, if the input has ground truth.

    samples: 1, unless it is a data set.
    """

    name: str
    steps: int
    simulated: bool
    different: int
    scores: dict[str, Metrics]
    samples: int


@dataclass(frozen=True)
class QuantizationCost:
    """The float network against the fixed-point one, both on `native`.

    spikes_moved: by population, the fraction of the float spikes that are not on the same step.
    output_rmse, output_rms: of the difference, and of the float output.
    track_rmse: for a navigation model, m between the two tracks, averaged over recordings.
    population_errors: when each is fed the float run's spikes; 0.01 is 1%.
    output_loss: of the worst output population, end to end.
    noise_loss: the same for the float network under parameter noise, if that was needed to set
    `output_loss_limit`.
    """

    spikes_moved: dict[str, float]
    output_rmse: float
    output_rms: float
    track_rmse: float | None
    population_errors: dict[str, float]
    population_error_limit: float
    output_loss: float
    output_loss_limit: float
    noise_loss: float | None


@dataclass(frozen=True)
class SiliconResult:
    """The simulator's rounding against the chip's, both on `native`.

    rounded_populations: those on the chip that receive a product with a fraction.
    output_bound: in model units, for any input of this length on which the spikes are equal; None
    if spikes differ or there is no bound.
    """

    rounded_populations: list[str]
    different_spikes: int
    largest_output_difference: float
    output_bound: float | None


@dataclass(frozen=True)
class Check:
    """One condition of a link. failure: None if it holds, else the cause and the remedy."""

    link: LinkName
    name: str
    failure: str | None


@dataclass(frozen=True)
class Link:
    """summary: the link's figure, or why it could not be checked.

    status: `warning` is the silicon link failing where it does not decide the verdict.
    """

    name: LinkName
    status: Literal["passed", "failed", "warning", "not checked"]
    summary: str

    def __str__(self) -> str:
        return f"{self.name} link {self.status}: {self.summary}"


@dataclass(frozen=True)
class Verification:
    """`checks` are in order of cause: the first that failed is the root cause.

    `reference`, `populations` and `output` are those of the execution link.
    is_exact: no spike or output differs in the source or the execution link.
    core_assignment: of the deployed program on `target`; empty in float precision.
    assumptions: those of the graph's dialect, and a data set's read-out.
    """

    passed: bool
    is_exact: bool
    model: str
    deployed: str
    reference: str
    backend: str
    precision: str
    links: list[Link]
    checks: list[Check]
    populations: list[PopulationResult]
    output: OutputResult
    inputs: list[InputResult]
    scores: dict[str, Metrics]
    overflows: list[Overflow]
    quantisation: QuantizationCost | None
    silicon: SiliconResult | None
    target: Hardware
    core_assignment: list[Core]
    assumptions: list[str]

    @property
    def failures(self) -> list[str]:
        return list(dict.fromkeys(check.failure for check in self.checks if check.failure))

    @property
    def different_spikes(self) -> int:
        return sum(population.different for population in self.populations)

    @property
    def extent(self) -> str:
        """The steps and inputs that were compared."""
        first = self.inputs[0]
        inputs = first.name if len(self.inputs) == 1 else f"{len(self.inputs)} inputs"
        if first.samples > 1:
            inputs = f"{first.samples:,} samples of {inputs}"
        simulated = " of simulated data" * any(item.simulated for item in self.inputs)
        return f"{sum(item.steps for item in self.inputs):,} steps{simulated} ({inputs})"

    @property
    def claim(self) -> str:
        arithmetic = "the chip's fixed point" if self.precision == "fixed" else "float64"
        return (
            f"PyTorch ({self.reference}) against {self.deployed} on {self.backend}, in {arithmetic}"
        )

    @property
    def headline(self) -> str:
        if not self.passed:
            return f"Not verified: {self.failures[0]}"
        spike_count = sum(population.spikes for population in self.populations)
        if self.is_exact:
            headline = f"Verified: 0 of {spike_count:,} spikes differ, and the output is equal"
        else:
            headline = (
                f"Within tolerance: {self.different_spikes:,} of {spike_count:,} spikes differ"
            )
        if any(link.status == "warning" for link in self.links):
            headline += "; but the chip's rounding would change spikes"
        unchecked = " and ".join(link.name for link in self.links if link.status == "not checked")
        return f"{headline}; not checked: {unchecked}" if unchecked else headline

    @property
    def verdict(self) -> str:
        """The headline, and a line for each link."""
        return "\n".join([self.headline, *(f"  {link}" for link in self.links)])
