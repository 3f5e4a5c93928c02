"""The base of every recipe: the settings that determine a training run, as one TOML file."""

import tomllib
from pathlib import Path
from typing import Any, Self

import tomli_w
from pydantic import ConfigDict

from nir_nav.errors import ModelError, summarize_exception
from nir_nav.nn.network import Network
from nir_nav.settings import Settings


class BaseRecipe(Settings):
    @classmethod
    def read_file(cls, path: Path) -> Self:
        try:
            return cls.parse_mapping(tomllib.loads(path.read_text(encoding="utf-8-sig")), path)
        except (OSError, UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
            raise ModelError(
                f"cannot read the recipe {path}: {summarize_exception(error)}"
            ) from error

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump(mode="json", exclude_none=True))

    def apply_changes(self, changes: dict[str, Any]) -> Self:
        """Return a copy with other values at dotted keys such as "network.hidden"."""
        data = self.model_dump(mode="json")
        for key, value in changes.items():
            *parents, last = (int(part) if part.isdecimal() else part for part in key.split("."))
            try:
                table: Any = data
                for part in parents:
                    table = table[part]
                table[last] = value
            except KeyError, IndexError, TypeError:
                raise ModelError(f"the recipe has no key {key!r}") from None
        return self.parse_mapping(data, "the changed recipe")

    def build_network(self) -> Network:
        """Return the network with newly initialized weights."""
        raise NotImplementedError


class UntypedRecipe(BaseRecipe):
    """Any task's recipe, with its keys unchecked. It cannot build a network."""

    model_config = ConfigDict(extra="allow")
