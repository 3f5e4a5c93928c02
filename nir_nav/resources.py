"""The data files that are installed with nirnav: pretrained models and hardware descriptions."""

from pathlib import Path

from nir_nav.errors import ModelError
from nir_nav.files import PathLike

_PACKAGE_DIRECTORY = Path(__file__).parent
# A wheel has them inside the package, and a checkout beside it.
_DATA_DIRECTORY = _PACKAGE_DIRECTORY / "data"
if not _DATA_DIRECTORY.is_dir():
    _DATA_DIRECTORY = _PACKAGE_DIRECTORY.parent

MODELS_DIRECTORY = _DATA_DIRECTORY / "models"
HARDWARE_DIRECTORY = _DATA_DIRECTORY / "hardware"

# In the directory of a pretrained model or of a training run.
GRAPH_FILE_NAME = "model.nir"
RECIPE_FILE_NAME = "recipe.toml"
WEIGHTS_FILE_NAME = "weights.safetensors"


def list_pretrained_models() -> dict[str, Path]:
    """Return each model's directory, by name."""
    recipe_paths = sorted(MODELS_DIRECTORY.glob(f"*/{RECIPE_FILE_NAME}"))
    return {path.parent.name: path.parent for path in recipe_paths}


def resolve_checkpoint_path(model: PathLike) -> Path:
    """model: a pretrained model's name, a run's directory, or a checkpoint's path."""
    path = Path(model)
    if isinstance(model, str):
        path = list_pretrained_models().get(model, path)
    if path.is_dir():
        path /= WEIGHTS_FILE_NAME
    if not path.is_file():
        raise ModelError(f"{path} does not exist; check the path")
    return path
