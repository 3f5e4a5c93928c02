"""The figures of reports. No user text goes into one; captions are in the page."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from nir_nav.arrays import Floats
from nir_nav.backends.raster import Raster

DPI = 130
TEXT_COLOR = "#1c2430"
GRAY = "#aab2bd"
BLUE = "#1f6feb"
ORANGE = "#e8890c"
GREEN = "#1a7f37"
RED = "#d1242f"
# Wide under narrow, so that coincident lines are both visible.
LINE_STYLES: tuple[dict[str, Any], ...] = (
    {"color": BLUE, "linewidth": 2.6},
    {"color": ORANGE, "linewidth": 1.1},
    {"color": GREEN, "linewidth": 1.0, "linestyle": ":"},
)
WINDOW_STEP_COUNT = 400
DIFFERENCE_WINDOW_STEP_COUNT = 120
WINDOW_NEURON_COUNT = 192


def draw_outputs(outputs: Mapping[str, Floats], center_step: int) -> Figure:
    """Draw the first four of each side's outputs (steps, n), around `center_step`."""
    figure = Figure(figsize=(10.5, 2.6), layout="constrained")
    axes = figure.subplots()
    for (label, output), style in zip(outputs.items(), LINE_STYLES, strict=False):
        steps = _center_window(center_step, WINDOW_STEP_COUNT, len(output))
        axes.plot(range(steps.start, steps.stop), output[steps, :4], **style)[0].set_label(label)
    axes.legend(frameon=False, fontsize=9, ncols=3)
    label_axes(axes, "step", "output")
    return figure


def draw_rasters(
    reference: Raster, deployed: Raster, step: int, neuron: int, *, are_equal: bool
) -> Figure:
    """Draw the spikes around `step` and `neuron`, in color where only one side has them."""
    step_count = WINDOW_STEP_COUNT if are_equal else DIFFERENCE_WINDOW_STEP_COUNT
    steps = _center_window(step, step_count, len(reference))
    neurons = _center_window(neuron, WINDOW_NEURON_COUNT, reference.size)
    expected, actual = (raster.unpack_spikes(steps)[:, neurons] for raster in (reference, deployed))
    figure = Figure(figsize=(10.5, 2.6 if are_equal else 3.4), layout="constrained")
    axes = figure.subplots()
    axes.imshow(
        np.select([expected > actual, expected < actual], [1, 2], 3 * (actual > 0)).T,
        ListedColormap(["white", BLUE, RED, TEXT_COLOR if are_equal else GRAY]),
        vmin=0,
        vmax=3,
        aspect="auto",
        origin="lower",
        extent=(steps.start - 0.5, steps.stop - 0.5, neurons.start - 0.5, neurons.stop - 0.5),
        interpolation="nearest",
    )
    if not are_equal:
        for color, label in ((GRAY, "both"), (BLUE, "PyTorch only"), (RED, "the other side only")):
            axes.plot([], [], "s", color=color, label=label)
        marker: dict[str, Any] = {"color": TEXT_COLOR, "fillstyle": "none", "markersize": 15}
        axes.plot(step, neuron, "o", label="first difference", **marker)
        figure.legend(frameon=False, fontsize=9, ncols=4, loc="outside upper right")
    axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    label_axes(axes, "step", "neuron")
    return figure


def draw_distributions(errors: Mapping[str, Mapping[str, Floats]]) -> Figure:
    """Draw a panel for each kind of error, with each named sample's cumulative distribution."""
    figure = Figure(figsize=(10.5, 3.2), layout="constrained")
    quantiles = np.linspace(0, 1, 201)
    panels = figure.subplots(1, len(errors), squeeze=False)[0]
    for axes, (kind, samples) in zip(panels, errors.items(), strict=True):
        for label, values in samples.items():
            if np.isfinite(values).any():
                axes.plot(np.nanquantile(values, quantiles), quantiles, label=label)
        label_axes(axes, kind, "share")
        axes.set(xlim=(0, None), ylim=(0, 1))
        if len(samples) > 1:
            axes.legend(frameon=False, fontsize=8)
    return figure


def encode_data_url(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=DPI, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()


def label_axes(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)


def _center_window(center: int, width: int, length: int) -> slice:
    start = max(0, min(center - width // 2, length - width))
    return slice(start, min(start + width, length))
