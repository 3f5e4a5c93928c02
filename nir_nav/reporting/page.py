"""Self-contained HTML reports."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from nir_nav.reporting.cores import format_ranges
from nir_nav.reporting.figures import draw_outputs, draw_rasters, encode_data_url
from nir_nav.reporting.metrics import METRIC_LABELS, format_metric, list_confusions
from nir_nav.verification.chain import ChainResult
from nir_nav.verification.comparison import Comparison
from nir_nav.verification.results import PopulationResult

if TYPE_CHECKING:
    from nir_nav.deployment.data_set_evaluation import DataSetEvaluation

TEMPLATE_DIRECTORY = Path(__file__).parent / "templates"
MAX_RASTER_FIGURES = 8  # so that a page's size does not grow with the network
MAX_CONFUSION_CLASSES = 40
MAX_LISTED_ROWS = 200


class _RasterFigure(NamedTuple):
    population: PopulationResult
    input_name: str
    url: str


def render_verification(
    chain: ChainResult, template_path: Path = TEMPLATE_DIRECTORY / "report.html", **values: Any
) -> str:
    """A task adds its own section with a template that extends `report.html`, and its `values`."""
    result = chain.verification
    comparison = chain.source if chain.source.has_differences else chain.execution
    labels = ("PyTorch", result.backend if comparison is chain.execution else "float program")
    populations = sorted(comparison.populations, key=lambda population: not population.different)
    return render_template(
        template_path,
        result=result,
        labels=labels,
        raster_figures=[_draw_population(comparison, p) for p in populations[:MAX_RASTER_FIGURES]],
        output_figure=_draw_output(comparison, labels),
        **values,
    )


def render_data_set_evaluation(result: DataSetEvaluation) -> str:
    matrix = result.confusion_matrix or []
    return render_template(
        TEMPLATE_DIRECTORY / "data_set.html",
        result=result,
        confusions=list_confusions(matrix) if len(matrix) > MAX_CONFUSION_CLASSES else None,
        max_row_count=MAX_LISTED_ROWS,
    )


def render_template(path: Path, **values: Any) -> str:
    """The template may extend those of TEMPLATE_DIRECTORY. All values are escaped."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([path.parent, TEMPLATE_DIRECTORY]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["count"] = "{:,}".format
    environment.filters["percent"] = "{:.1%}".format
    environment.filters["number"] = _format_number
    environment.filters["ranges"] = format_ranges
    environment.globals.update(metric_labels=METRIC_LABELS, format_metric=format_metric)
    return environment.get_template(path.name).render(**values)


def _format_number(value: float, format_spec: str = ".3f") -> str:
    return "n/a" if math.isnan(value) else format(value, format_spec)


def _draw_population(comparison: Comparison, population: PopulationResult) -> _RasterFigure:
    first = population.first_difference
    index = comparison.names.index(first.input) if first else 0
    reference, deployed = (trace.spikes[population.name] for trace in comparison.get_traces(index))
    step = first.step if first else len(reference) // 2
    bit_index = first.neuron * reference.size // population.neurons if first else 0
    figure = draw_rasters(reference, deployed, step, bit_index, are_equal=first is None)
    return _RasterFigure(population, comparison.names[index], encode_data_url(figure))


def _draw_output(comparison: Comparison, labels: tuple[str, str]) -> str:
    first = comparison.output.first_difference
    traces = comparison.get_traces(comparison.names.index(first.input) if first else 0)
    outputs = {label: trace.output for label, trace in zip(labels, traces, strict=True)}
    step = first.step if first else len(traces[0].output) // 2
    return encode_data_url(draw_outputs(outputs, step))
