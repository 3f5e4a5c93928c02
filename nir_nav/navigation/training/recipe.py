"""All settings of a training run, as one TOML file."""

from typing import Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from nir_nav.navigation.estimation.fusion import Fusion
from nir_nav.navigation.estimation.navigator import Navigator
from nir_nav.navigation.models.l2mu import L2MU, L2MUSettings
from nir_nav.navigation.models.lif import LIFNetwork, LIFSettings
from nir_nav.navigation.models.spike_imu import SpikeIMU, SpikeIMUSettings
from nir_nav.navigation.models.tcn import TCN, TCNSettings
from nir_nav.nn.network import Network
from nir_nav.nn.number_formats import VERSION_1_FORMATS, NumberFormats
from nir_nav.settings import Settings
from nir_nav.training.recipe import BaseRecipe

FINE_TUNING_ROUND_COUNT = 100
NETWORK_CLASSES: dict[str, Any] = {
    "lif": LIFNetwork,
    "l2mu": L2MU,
    "spike-imu": SpikeIMU,
    "tcn": TCN,
}


class Augmentation(Settings):
    """The `[augmentation]` table. Each segment draws its changes uniformly within these limits.

    Walks are also rotated and mirrored at random. Of these keys, a wheeled front end uses only
    `disturbances`, and the other front end uses all but that one.
    """

    # The playback speed is multiplied by exp(x), with x between -tempo and tempo.
    tempo: float = Field(0.15, ge=0, le=1)
    # The stride length is multiplied by exp(x), with x between -stride and stride.
    stride: float = Field(0.15, ge=0, le=1)
    # Maximum error of the vertical, in rad per axis; it biases the horizontal acceleration.
    tilt: NonNegativeFloat = 0.02
    # Maximum bias of the vertical acceleration, in m/s^2.
    acceleration_bias: NonNegativeFloat = 0.1
    # Maximum bias of the angular rate, in rad/s per axis.
    rate_bias: NonNegativeFloat = 0.01
    # Probability that most of a segment's turning is removed.
    straightening: float = Field(0.4, ge=0, le=1)
    # Probability that a stop is inserted into a segment.
    pauses: float = Field(0.1, ge=0, le=1)
    # Seconds of data before each segment that only warm up the front end's filters.
    lead: float = Field(0.0, ge=0, le=60)
    # Probability that a temporary compass error is added to a vehicle's segment.
    disturbances: float = Field(0.2, ge=0, le=1)


class Schedule(Settings):
    """The `[training]` table."""

    # Seeds the initial weights, and the sampling and augmentation of segments.
    seed: NonNegativeInt = 0
    # Number of rounds. Each draws one batch of segments, and updates the weights once per chunk.
    rounds: PositiveInt
    # Segments per batch.
    batch: int = Field(32, ge=1, le=4096)
    # Chunks per segment. The network's state is carried between chunks; gradients are not.
    chunks: PositiveInt = 5
    # Duration of a chunk, in s.
    chunk_seconds: float = Field(4.0, ge=1.5)
    # Peak learning rate, between the warm-up and the linear decay to zero.
    learning_rate: PositiveFloat = 0.004
    # Peak learning rate of the network's encoder, if it has one. Default: `learning_rate`.
    encoder_learning_rate: PositiveFloat | None = None
    # The optimizer's weight decay coefficient.
    weight_decay: NonNegativeFloat = 0.0
    # Fraction of the input synapses that pruning keeps; 1 disables pruning.
    input_density: float = Field(1.0, gt=0, le=1)
    # Tie the weights to the symmetries of the plane. Ignored with a wheeled front end.
    symmetric: bool = True
    # "windows": the mean error over each of `windows`. "composite": Spike-IMU's loss, which adds
    # the velocity error and the cumulative position error.
    loss: Literal["windows", "composite"] = "windows"
    # Pairs of [window length in s, weight], for the "windows" loss and for fitting `[correction]`.
    windows: tuple[tuple[PositiveFloat, NonNegativeFloat], ...] = (
        (0.2, 0.25),
        (1.0, 1.0),
        (3.0, 1.0),
    )
    # Weight of the velocity term of the "composite" loss.
    velocity_weight: NonNegativeFloat = 1.0
    # Seconds over which the "composite" loss accumulates position error. Default: a whole chunk.
    sequence: PositiveFloat | None = None
    # A neuron's mean spikes per step are penalized above this rate, and below an eighth of it.
    firing_rate: PositiveFloat = 0.08
    # Weight of that penalty in the loss; 0 disables it.
    firing_penalty: NonNegativeFloat = 1.0
    # Rounds between validations. The last round is always validated.
    validate_every: PositiveInt = 50
    # Seconds over which validation measures the displacement error.
    validation_window: PositiveFloat = 1.0
    # Keys of `[fusion]`, the Kalman filter, whose values are fitted after the last round.
    fit_fusion: tuple[str, ...] = ()

    @field_validator("fit_fusion")
    @classmethod
    def _check_fusion_keys(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in set(names) - Fusion.model_fields.keys():
            raise ValueError(
                f"the filter has no setting {name!r}; choose from {', '.join(Fusion.model_fields)}"
            )
        return names


class Distillation(Settings):
    """The `[distillation]` table: extra rounds, with the teachers' mean output as the target.

    They follow `training.rounds`, and their weights are kept only if the validation error is lower.
    """

    # Pretrained model names or checkpoint paths. Each must have the recipe's front end.
    teachers: tuple[str, ...] = Field(min_length=1, max_length=16)
    # Number of extra rounds, as a fraction of `training.rounds`; it is rounded down.
    share: float = Field(0.15, gt=0, le=100)
    # Peak learning rate of the extra rounds.
    learning_rate: PositiveFloat = 0.002


class Recipe(Navigator, BaseRecipe):
    """The keys of `Navigator` are at the top level of the file, along with these tables."""

    # The architecture. Its `kind` selects one of these classes, which define the other keys.
    network: LIFSettings | L2MUSettings | SpikeIMUSettings | TCNSettings = Field(
        discriminator="kind"
    )
    training: Schedule
    augmentation: Augmentation = Augmentation()
    distillation: Distillation | None = None

    @property
    def chunk_step_count(self) -> int:
        return round(self.training.chunk_seconds * self.front_end.rate)

    @property
    def navigator(self) -> Navigator:
        return Navigator(**{name: getattr(self, name) for name in Navigator.model_fields})

    @property
    def number_formats(self) -> NumberFormats | None:
        """None for a network that trains in floating point."""
        network = self.network
        return network.formats if isinstance(network, LIFSettings | L2MUSettings) else None

    def replace_formats(self, formats: NumberFormats | None) -> Recipe:
        """Return a copy with `formats`, or this recipe if either has none."""
        if formats is None or self.number_formats is None:
            return self
        return self.apply_changes({"network.formats": formats.model_dump()})

    def resolve_for_run(self, stored: Recipe) -> Recipe:
        """Return what this recipe means for a run whose checkpoint holds the recipe `stored`.

        A run from format version 1 continues in its formats, which its recipe file does not state.
        """
        if stored.number_formats == VERSION_1_FORMATS and self.number_formats == NumberFormats():
            return self.replace_formats(VERSION_1_FORMATS)
        return self

    def derive_fine_tuning_recipe(self) -> Recipe:
        """Return a short schedule at a fifth of the learning rate, without distillation, in
        formats with exact products.
        """
        formats = self.number_formats
        recipe = (
            self if formats and formats.exact_products else self.replace_formats(NumberFormats())
        )
        return recipe.apply_changes(
            {
                "training.rounds": FINE_TUNING_ROUND_COUNT,
                "training.validate_every": 10,
                "training.learning_rate": self.training.learning_rate / 5,
                "training.encoder_learning_rate": None,
                "distillation": None,
            }
        )

    def build_network(self) -> Network:
        front_end = self.front_end
        network: Network = NETWORK_CLASSES[self.network.kind](
            self.network, front_end.input_size, front_end.output_size, 1 / front_end.rate
        )
        network.navigator = self.navigator
        return network
