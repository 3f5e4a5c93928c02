"""Checkpoints: safetensors files, which hold only numbers and text, and never run code."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from nir_nav.errors import ModelError, summarize_exception
from nir_nav.files import register_input, write_bytes
from nir_nav.nn.network import Network
from nir_nav.nn.number_formats import VERSION_1_FORMATS
from nir_nav.nn.torch_state import isolate_random_state
from nir_nav.settings import Settings
from nir_nav.training.recipe import BaseRecipe, UntypedRecipe

FORMAT_VERSION = 2
WEIGHTS_PREFIX = "weights"  # of tensor names in the file
OPTIMIZER_PREFIX = "optimiser"

type ValidationRow = dict[str, float]  # round, loss, error, firing_rate


class Provenance(Settings):
    """What a run depends on besides its recipe. Without --from there are no initial weights."""

    data_sha256: str
    initial_weights_sha256: str | None = None


@dataclass(frozen=True, eq=False)
class Checkpoint[RecipeType: BaseRecipe]:
    """optimizer_state: empty unless the run can resume from this checkpoint."""

    recipe: RecipeType
    weights: dict[str, torch.Tensor]
    history: list[ValidationRow] = field(default_factory=list)
    optimizer_state: dict[str, torch.Tensor] = field(default_factory=dict)
    provenance: Provenance | None = None

    def load_network(self) -> Network:
        with isolate_random_state():
            network = self.recipe.build_network()
        try:
            network.load_state_dict(self.weights)
        except RuntimeError as error:
            raise ModelError(
                "the checkpoint's weights do not fit its own recipe; the file is damaged"
            ) from error
        return network.eval()

    def write(self, path: Path) -> None:
        groups = {WEIGHTS_PREFIX: self.weights, OPTIMIZER_PREFIX: self.optimizer_state}
        tensors = {
            f"{prefix}/{name}": tensor.detach().cpu().contiguous()
            for prefix, group in groups.items()
            for name, tensor in group.items()
        }
        header = {
            "version": FORMAT_VERSION,
            "recipe": self.recipe.model_dump(mode="json"),
            "history": self.history,
            "provenance": self.provenance and self.provenance.model_dump(),
        }
        write_bytes(path, save(tensors, {"nirnav": json.dumps(header)}))

    @staticmethod
    def read[R: BaseRecipe](
        path: Path,
        recipe_type: type[R] = UntypedRecipe,  # type: ignore[assignment]
    ) -> Checkpoint[R]:
        groups: dict[str, dict[str, torch.Tensor]] = {WEIGHTS_PREFIX: {}, OPTIMIZER_PREFIX: {}}
        register_input(path)
        try:
            with safe_open(path, framework="pt") as file:
                header = json.loads(file.metadata()["nirnav"])
                if header["version"] > FORMAT_VERSION:
                    raise ModelError(
                        f"{path} was written by a newer nirnav (format version "
                        f"{header['version']}, limit {FORMAT_VERSION}); upgrade to read it"
                    )
                for key in file.keys():  # noqa: SIM118 (the file is not a mapping)
                    prefix, name = key.split("/", 1)
                    groups[prefix][name] = file.get_tensor(key)
            if header["version"] == 1:
                _migrate_version_1(header["recipe"])
            recipe = recipe_type.parse_mapping(header["recipe"], path)
            history = header["history"]
            provenance = header.get("provenance") and Provenance.parse_mapping(
                header["provenance"], path
            )
        except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
            raise ModelError(
                f"{path} is not a checkpoint of `nirnav train`, or is damaged "
                f"({summarize_exception(error)})"
            ) from error
        return Checkpoint(
            recipe, groups[WEIGHTS_PREFIX], history, groups[OPTIMIZER_PREFIX], provenance or None
        )


def _migrate_version_1(recipe: dict[str, Any]) -> None:
    """Add the number formats that version 1 implied for its quantization-aware networks."""
    match recipe:
        case {"network": {"kind": "lif" | "l2mu"} as network}:
            network["formats"] = VERSION_1_FORMATS.model_dump()
