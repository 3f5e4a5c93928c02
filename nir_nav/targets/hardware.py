"""A chip's capacity and energy figures, as in the files of `hardware/`."""

import tomllib
from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from nir_nav.settings import Settings


class Limits(Settings):
    """fan_in_per_core, fan_out_per_core: axons, as in `Core`. max_synaptic_delay: in steps."""

    cores: int
    neurons_per_core: int
    bytes_per_core: int
    fan_in_per_core: int
    fan_out_per_core: int
    max_synaptic_delay: int
    min_weight_exponent: int
    max_weight_exponent: int
    source: str


LIMIT_NAMES = tuple(name for name in Limits.model_fields if name != "source")


class Provenance(Settings):
    """status: whether the manufacturer states the limit for this chip."""

    status: Literal["documented", "inferred"]
    source: str


class Memory(Settings):
    bytes_per_neuron: int
    bytes_per_weight: int
    bytes_per_index: int
    source: str


class Energy(Settings):
    joules_per_synaptic_operation: float
    static_watts: float
    source: str


class Hardware(Settings):
    """name: as shown to users. Each table's `source` says where its figures come from.

    provenance: for each of LIMIT_NAMES.
    """

    name: str
    limits: Limits
    provenance: dict[str, Provenance]
    memory: Memory
    energy: Energy

    @model_validator(mode="after")
    def _check_provenance(self) -> Self:
        if names := sorted(set(LIMIT_NAMES) ^ set(self.provenance)):
            raise ValueError(
                f"provenance and limits differ in {', '.join(names)}; give each limit one entry"
            )
        return self

    def describe_limit(self, name: str) -> str:
        """Return the value and the status of one of LIMIT_NAMES, for a message."""
        return f"{getattr(self.limits, name):,}, {self.provenance[name].status}"

    @classmethod
    def read_file(cls, path: Path) -> Hardware:
        return cls.parse_mapping(tomllib.loads(path.read_text(encoding="utf-8")), path)
