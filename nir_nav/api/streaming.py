"""`Stream`."""

from functools import partial

from nir_nav.api.models import ModelLike, apply_stages, get_navigator, load_model
from nir_nav.choices import Precision, Stages
from nir_nav.deployment.compilation import compile_model
from nir_nav.deployment.execution import check_overflows
from nir_nav.errors import ModelError
from nir_nav.navigation.streaming import TrackStream


class Stream(TrackStream):
    """A navigation model on samples as they arrive. Its rows are those of `run` on `native`."""

    def __init__(
        self, model: ModelLike, *, precision: Precision = "fixed", stages: Stages = Stages()
    ) -> None:
        loaded = apply_stages(load_model(model), stages)
        scales = loaded.scales
        navigator = get_navigator(loaded)
        if navigator is None or navigator.gps in ("switch", "smooth"):
            raise ModelError(
                "a stream needs a navigation model, with GPS ignored or fused by the Kalman filter"
            )
        if stages.orientation == "estimate":
            raise ModelError(
                "a stream takes the orientation with each sample, so it cannot use "
                "Stages(orientation='estimate'); estimate it before `push`, or use `run`"
            )
        if precision == "fixed" and scales is None:
            raise ModelError(
                "a stream cannot calibrate on future input; convert the model with --calibrate"
            )
        program = compile_model(loaded, precision)
        super().__init__(navigator, program, partial(check_overflows, loaded.name))
