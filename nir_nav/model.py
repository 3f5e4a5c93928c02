"""A loaded model: its graph, its target and, if it has one, the module that it came from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from nir_nav.artifact.deployable import Deployable
from nir_nav.errors import ModelError
from nir_nav.frontends.nir.nodes import Shape
from nir_nav.ir.program import Program
from nir_nav.ir.scales import Scales
from nir_nav.settings import Settings
from nir_nav.targets.protocol import ScalingOptions, Target

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class SourceModule:
    """input_shape: of one step of one sample. stages: as the module states them."""

    module: torch.nn.Module
    input_shape: Shape
    stages: Settings | None


@dataclass(frozen=True, eq=False)
class Model:
    """artifact: None for a network that does not spike.

    stages: the settings of its task, or None if it takes and returns arrays.
    load_source: None if there is no module. It is a function because importing torch is slow.
    has_user_code: the module may behave differently on real input than on the export's probe.
    """

    name: str
    target: Target
    artifact: Deployable | None
    stages: Settings | None = None
    load_source: Callable[[], SourceModule] | None = None
    has_user_code: bool = False

    @property
    def deployable(self) -> Deployable:
        if self.artifact is None:
            raise ModelError(
                f"{self.name} does not spike, so it has no NIR graph, fixed-point form or Lava "
                f"network; `run` and `eval` take it, on --backend torch"
            )
        return self.artifact

    @property
    def scales(self) -> Scales | None:
        return self.deployable.metadata.scales

    @cached_property
    def float_program(self) -> Program:
        """The program as lowered for the target, before quantization."""
        return self.target.lower_program(self.deployable.program)

    @property
    def scaling_options(self) -> ScalingOptions:
        return ScalingOptions(exact_products=not self.deployable.metadata.calibrates_as_version_1)

    def with_metadata(self, **changes: Any) -> Model:
        changed = replace(self, artifact=self.deployable.with_metadata(**changes))
        if "float_program" in vars(self) and changed.deployable.program is self.deployable.program:
            vars(changed)["float_program"] = self.float_program
        return changed
