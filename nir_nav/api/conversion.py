"""`convert`, and converting a model to a Norse module or to a Lava Process."""

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from nir_nav.api.inputs import Inputs, load_model_and_inputs
from nir_nav.api.models import ModelLike, TargetLike, load_model
from nir_nav.artifact.deployable import Deployable
from nir_nav.artifact.metadata import FORMAT_VERSION
from nir_nav.choices import Readout, check_tolerance
from nir_nav.deployment.compilation import quantize_model
from nir_nav.deployment.execution import check_quantized_program
from nir_nav.errors import ModelError
from nir_nav.files import PathLike, output_transaction
from nir_nav.frontends.nir.dialects import create_dialect
from nir_nav.targets.protocol import ScalingOptions
from nir_nav.tasks.protocol import join_batches
from nir_nav.tasks.readout import check_readout
from nir_nav.verification.activity import show_activity
from nir_nav.verification.calibration import calibrate_scales
from nir_nav.verification.reference import check_module

if TYPE_CHECKING:
    from nir_nav.backends.lava.embedded import CompiledNetwork
    from nir_nav.frontends.torch.graph_module import NirGraphModule
    from nir_nav.training.fine_tuning import QuantizedGraphModule

FINE_TUNING_HEADROOM = 16.0  # weights grow during training


def convert(
    model: ModelLike,
    out: PathLike | None = None,
    *,
    dt: float | None = None,
    input_shape: Sequence[int] | None = None,
    dialect: str | None = None,
    reset: str | None = None,
    dialect_options: Mapping[str, Any] | None = None,
    calibrate: Inputs | None = None,
    readout: Readout | None = None,
    target: TargetLike = None,
    quantization_tolerance: float | None = None,
    progress: bool = False,
) -> Deployable:
    """Export `model` to a NIR graph, check it against the module, and write it to `out` if given.

    With `calibrate`, fixed-point scales for `target` are chosen on that input and stored. The
    conversion is refused if the source or the quantization link fails on that input.
    readout: how outputs are reduced over time; it is stored, and replaces the module's own.
    """
    check_tolerance("quantization", quantization_tolerance)
    check_readout(readout)
    with output_transaction(out):
        loaded, inputs = load_model_and_inputs(
            model,
            calibrate,
            dt,
            input_shape,
            target,
            force_export=True,
            dialect=create_dialect(dialect, reset, dialect_options),
            progress=progress,
        )
        loaded = loaded.with_metadata(
            version=FORMAT_VERSION, scales=None if inputs else loaded.scales
        )
        program = loaded.float_program  # raises now for a graph that no back end could run
        if batch := join_batches(inputs):
            check_module(loaded, inputs, progress, include_stock=True)
            with show_activity("calibrating", progress):
                scales = calibrate_scales(loaded.target, program, batch)
                loaded = loaded.with_metadata(scales=scales)
                check_quantized_program(
                    loaded, quantize_model(loaded), batch, quantization_tolerance
                )
        if readout is not None:
            loaded = loaded.with_metadata(readout=readout)
        if out is not None:
            loaded.deployable.write(out)
        return loaded.deployable


def to_norse(
    model: ModelLike,
    *,
    dt: float | None = None,
    input_shape: Sequence[int] | None = None,
    dialect: str | None = None,
    reset: str | None = None,
    dialect_options: Mapping[str, Any] | None = None,
) -> "NirGraphModule":  # noqa: UP037 (for inspect.signature)
    """Return the graph as a trainable float module of Norse cells, which `convert` accepts."""
    from nir_nav.frontends.torch.exporter import create_graph_module

    loaded = load_model(
        model, dt, input_shape, dialect=create_dialect(dialect, reset, dialect_options)
    )
    return create_graph_module(loaded.deployable)


def on_chip_grid(
    model: ModelLike,
    calibrate: Inputs | None = None,
    *,
    dt: float | None = None,
    input_shape: Sequence[int] | None = None,
    dialect: str | None = None,
    reset: str | None = None,
    dialect_options: Mapping[str, Any] | None = None,
    target: TargetLike = None,
) -> "QuantizedGraphModule":  # noqa: UP037
    """Return a trainable copy that computes in the target's integers, which `convert` accepts."""
    from nir_nav.training.fine_tuning import QuantizedGraphModule

    loaded, inputs = load_model_and_inputs(
        model,
        calibrate,
        dt,
        input_shape,
        target,
        dialect=create_dialect(dialect, reset, dialect_options),
    )
    check_module(loaded, inputs)
    if batch := join_batches(inputs):
        loaded = loaded.with_metadata(version=FORMAT_VERSION, scales=None)
        options = ScalingOptions(FINE_TUNING_HEADROOM)
        scales = calibrate_scales(loaded.target, loaded.float_program, batch, options)
        loaded = loaded.with_metadata(scales=scales)
    if loaded.scales is None:
        raise ModelError(
            "the model has no fixed-point scales yet; give sample input as `calibrate`"
        )
    return QuantizedGraphModule(loaded.deployable, loaded.target)


def to_lava(
    model: ModelLike,
    calibrate: Inputs | None = None,
    *,
    dt: float | None = None,
    input_shape: Sequence[int] | None = None,
    dialect: str | None = None,
    reset: str | None = None,
    dialect_options: Mapping[str, Any] | None = None,
    input_range: float = 1.0,
) -> "CompiledNetwork":  # noqa: UP037
    """Return the fixed-point network as one Lava Process, with the ports `s_in` and `s_out`.

    Without stored scales or `calibrate`, its scales are safe for inputs within +-`input_range`.
    """
    from nir_nav.backends.lava.installation import provide_lava

    if (lava_path := str(provide_lava())) not in sys.path:
        sys.path.append(lava_path)  # last, because lava-nc has a top-level package `tests`
    from nir_nav.backends.lava.embedded import CompiledNetwork

    loaded, inputs = load_model_and_inputs(
        model,
        calibrate,
        dt,
        input_shape,
        "loihi2",
        dialect=create_dialect(dialect, reset, dialect_options),
    )
    check_module(loaded, inputs)
    batch = join_batches(inputs)
    program = quantize_model(loaded, batch, input_range)
    if batch:
        check_quantized_program(loaded, program, batch)
    return CompiledNetwork(program)
