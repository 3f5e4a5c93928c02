"""Everything that a run needs besides the graph, stored as one JSON string in its metadata."""

import json

from pydantic import Field, JsonValue, PositiveFloat

from nir_nav.choices import Readout
from nir_nav.errors import ModelError
from nir_nav.frontends.nir.dialects import Dialect
from nir_nav.ir.scales import Scales
from nir_nav.settings import Settings

FORMAT_VERSION = 2
METADATA_KEY = "nirnav"


class Metadata(Settings):
    """delayed_edges: those that carry the previous step's value; None has them chosen by rule.

    navigator: the settings of the stages around the network, which its task parses; None for a
    network that takes and returns arrays.
    target: the name of the target that `scales` are for; None for the default target.
    dialect: how the neuron nodes of another framework's graph are read; None is NIR's equations.
    readout: how the module reduced its output over time; the graph's output is that of each step.
    voltage_offsets: by node, what its module's voltages exceed its own by, since NIR's start at 0.
    """

    version: int = FORMAT_VERSION
    dt: PositiveFloat
    delayed_edges: tuple[tuple[str, str], ...] | None = None
    navigator: dict[str, JsonValue] | None = None
    scales: Scales | None = None
    target: str | None = Field(None, exclude_if=lambda name: name is None)
    dialect: Dialect | None = Field(None, exclude_if=lambda dialect: dialect is None)
    readout: Readout | None = Field(None, exclude_if=lambda readout: readout is None)
    voltage_offsets: dict[str, tuple[float, ...]] = Field({}, exclude_if=lambda value: not value)

    @property
    def calibrates_as_version_1(self) -> bool:
        """Such a file keeps its results: its products are rounded, its convolutions unrolled, and a
        subtractive reset stays as the nodes that state it.
        """
        return self.version == 1 and self.scales is None


def parse_metadata(text: str, source: str) -> Metadata:
    """Parse any format version up to FORMAT_VERSION. source: the file's name, for errors."""
    try:
        fields = json.loads(text)
        is_newer = fields["version"] > FORMAT_VERSION
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ModelError(
            f"{source}: its nirnav metadata is damaged; convert the model again"
        ) from error
    if is_newer:
        raise ModelError(
            f"{source} was written by a newer nirnav (format version {fields['version']}, limit "
            f"{FORMAT_VERSION}); upgrade to read it"
        )
    return Metadata.parse_mapping(fields, source)


def check_dt(source: str, stored_dt: float, requested_dt: float | None) -> None:
    if requested_dt is not None and not abs(requested_dt - stored_dt) <= 1e-6 * stored_dt:
        raise ModelError(
            f"{source} has its own step of {stored_dt:g} s, not {requested_dt:g} s; leave out --dt"
        )
