"""Loihi's limits, and its integer formats as Lava's fixed-point process models define them."""

from nir_nav.arrays import Array
from nir_nav.errors import BackendError
from nir_nav.ir.formats import IntegerFormats
from nir_nav.resources import HARDWARE_DIRECTORY
from nir_nav.targets.hardware import Hardware

LOIHI2_HARDWARE = Hardware.read_file(HARDWARE_DIRECTORY / "loihi2.toml")
LOIHI2_FORMATS = IntegerFormats(
    input_bits=16,
    activation_bits=16,
    state_bits=24,
    accumulator_bits=32,
    input_shift=6,
    max_threshold=(1 << 17) - 1,
    weight_mantissas=range(-256, 256, 2),  # 8 bits in mixed-sign mode; Lava floors an odd weight
    weight_exponents=range(
        LOIHI2_HARDWARE.limits.min_weight_exponent, LOIHI2_HARDWARE.limits.max_weight_exponent + 1
    ),
    max_parallel_projections=3,
    decay_bits=12,
    decay_rounding="toward_zero",
    # Lava adds 1 to du but not to dv, so a current always decays and a voltage always persists.
    current_decay_factors=range(4096),
    voltage_decay_factors=range(1, 4097),
)


def convert_decay_factors(current_factor: Array, voltage_factor: Array) -> tuple[Array, Array]:
    """Return Lava's fixed-point `du` and `dv`."""
    unit = LOIHI2_FORMATS.decay_unit
    return unit - 1 - current_factor, unit - voltage_factor


def check_formats(formats: IntegerFormats) -> None:
    if formats != LOIHI2_FORMATS:
        raise BackendError(
            "Lava computes in Loihi's formats, but the program was quantized for another target; "
            "use --target loihi2, or --backend native"
        )
