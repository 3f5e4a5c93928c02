"""Selecting a model's scales, and compiling it in the requested precision."""

from dataclasses import replace
from typing import get_args

from nir_nav.choices import Precision, check_choice
from nir_nav.ir.program import Program
from nir_nav.ir.quantized import QuantizedProgram
from nir_nav.model import Model
from nir_nav.passes.range_analysis import compute_worst_case_ranges
from nir_nav.series import SequenceBatch
from nir_nav.verification.calibration import calibrate_scales
from nir_nav.verification.diagnosis import has_coarse_weights

WORST_CASE_HEADROOM = 1.1  # the bounds hold in float, and rounding may exceed them slightly
MAX_UNCHECKED_WEIGHT_ERROR = 0.05  # that exact products may cause, if no sample can check them


def compile_model(model: Model, precision: Precision, samples: SequenceBatch = ()) -> Program:
    check_choice("precision", precision, get_args(Precision))
    return model.float_program if precision == "float" else quantize_model(model, samples)


def quantize_model(
    model: Model, samples: SequenceBatch = (), input_range: float = 1.0
) -> QuantizedProgram:
    """Use the stored scales; or else calibrate on `samples`; or else, without any, use scales that
    are safe for every input within +-`input_range`.
    """
    program = model.float_program
    scales = model.scales
    if scales is None and samples:
        scales = calibrate_scales(model.target, program, samples, model.scaling_options)
    elif scales is None:
        ranges = compute_worst_case_ranges(program, input_range)
        options = replace(model.scaling_options, headroom=WORST_CASE_HEADROOM)
        scales = model.target.choose_scales(program, ranges, options)
        quantized = model.target.quantize_program(program, scales)
        if not has_coarse_weights(program, quantized, MAX_UNCHECKED_WEIGHT_ERROR):
            return quantized
        scales = model.target.choose_scales(program, ranges, replace(options, exact_products=False))
    return model.target.quantize_program(program, scales)
