"""What a result assumes beyond its model's graph and its input."""

from collections.abc import Sequence

from nir_nav.model import Model
from nir_nav.tasks.protocol import PreparedInput
from nir_nav.tasks.supervised import PreparedDataSet


def list_assumptions(models: Sequence[Model], inputs: Sequence[PreparedInput] = ()) -> list[str]:
    """Return the distinct assumptions of the models' dialects, and a data set's read-out."""
    dialects = [model.artifact.metadata.dialect for model in models if model.artifact]
    lines = [line for dialect in dialects if dialect for line in dialect.describe_assumptions()]
    lines += [str(x.readout) for x in inputs if isinstance(x, PreparedDataSet) and x.readout]
    return list(dict.fromkeys(lines))
