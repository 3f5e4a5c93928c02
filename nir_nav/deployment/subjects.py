"""Compiling the models that `verify` compares."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from nir_nav.choices import Precision
from nir_nav.deployment.compilation import compile_model, quantize_model
from nir_nav.errors import ModelError
from nir_nav.ir.quantized import QuantizedProgram, is_quantized
from nir_nav.model import Model
from nir_nav.tasks.protocol import PreparedInput, join_batches
from nir_nav.verification.calibration import calibrate_scales
from nir_nav.verification.chain import Subject
from nir_nav.verification.parameters import check_same_populations


def compile_subjects(
    models: Sequence[Model], inputs: Sequence[Sequence[PreparedInput]], precision: Precision
) -> list[Subject]:
    """models: the original, and then the deployed model if that is another. inputs: of each."""
    batch = join_batches(inputs[0])
    # Before the populations are compared, since the metadata decides which ones a program has.
    scales = next((model.scales for model in models if model.scales), None)
    version = min(model.deployable.metadata.version for model in models)
    models = _share_metadata(models, scales=scales, version=version)
    for model, model_inputs in zip(models, inputs, strict=True):
        check_same_populations(model.name, models[0].float_program, model.float_program)
        if list(map(len, join_batches(model_inputs))) != list(map(len, batch)):
            raise ModelError(
                f"{model.name} has other rotations or another rate than {models[0].name}; convert "
                f"it again"
            )
    if precision == "fixed" and not models[0].scales:
        scales = calibrate_scales(
            models[0].target, models[0].float_program, batch, models[0].scaling_options
        )
        models = _share_metadata(models, scales=scales)
    return [
        Subject(model, compile_model(model, precision, batch), model_inputs)
        for model, model_inputs in zip(models, inputs, strict=True)
    ]


def find_quantized_program(subject: Subject) -> QuantizedProgram | None:
    """Return None for a graph that is verified in float and has no fixed-point form."""
    if is_quantized(subject.program):
        return subject.program
    with suppress(ModelError):
        return quantize_model(subject.model, subject.batch)
    return None


def _share_metadata(models: Sequence[Model], **changes: Any) -> list[Model]:
    """A model without scales takes the other's, or the two would be rounded differently."""
    return [model if model.scales else model.with_metadata(**changes) for model in models]
