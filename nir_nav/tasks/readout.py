"""Reducing a network's output over time."""

from dataclasses import dataclass
from typing import Literal, get_args

from nir_nav.arrays import Floats
from nir_nav.choices import Readout, check_choice

SPIKING_DEFAULT: Readout = "sum"
GRADED_DEFAULT: Readout = "mean"


@dataclass(frozen=True)
class ReadoutChoice:
    name: Readout
    origin: Literal["given", "stored", "default"]

    def __str__(self) -> str:
        origins = {
            "given": "as given",
            "stored": "as the model states",
            "default": f"by default; --readout takes {', '.join(get_args(Readout))}",
        }
        value = (
            "last step of the output"
            if self.name == "last"
            else f"{self.name} of the output over time"
        )
        return f"Read-out: the {value} ({origins[self.origin]})"


def check_readout(readout: Readout | None) -> None:
    if readout is not None:
        check_choice("readout", readout, get_args(Readout))


def choose_readout(
    given: Readout | None, stored: Readout | None, *, is_spiking: bool
) -> ReadoutChoice:
    check_readout(given)
    if given:
        return ReadoutChoice(given, "given")
    if stored:
        return ReadoutChoice(stored, "stored")
    return ReadoutChoice(SPIKING_DEFAULT if is_spiking else GRADED_DEFAULT, "default")


def apply_readout(readout: Readout | None, output: Floats) -> Floats:
    """Map (steps, outputs) to (outputs,). None keeps every step."""
    reduced: Floats
    match readout:
        case None:
            reduced = output
        case "max":
            reduced = output.max(axis=0)
        case "sum":
            reduced = output.sum(axis=0)
        case "mean":
            reduced = output.mean(axis=0)
        case "last":
            reduced = output[-1]
    return reduced
