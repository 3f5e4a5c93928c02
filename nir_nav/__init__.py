"""Spiking navigation models from Norse, through NIR, to Lava, verified spike by spike.

Each name is imported when it is first used: torch takes seconds, and most commands never need it.
"""

import importlib
import warnings
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nir_nav.api.conversion import convert as convert
    from nir_nav.api.conversion import on_chip_grid as on_chip_grid
    from nir_nav.api.conversion import to_lava as to_lava
    from nir_nav.api.conversion import to_norse as to_norse
    from nir_nav.api.demo import demo as demo
    from nir_nav.api.evaluation import evaluate as evaluate
    from nir_nav.api.inspection import inspect as inspect
    from nir_nav.api.inspection import inspect_log as inspect_log
    from nir_nav.api.running import run as run
    from nir_nav.api.streaming import Stream as Stream
    from nir_nav.api.training import train as train
    from nir_nav.api.training import tune as tune
    from nir_nav.api.verification import verify as verify
    from nir_nav.artifact.deployable import Deployable as Deployable
    from nir_nav.choices import Stages as Stages
    from nir_nav.deployment.data_set_evaluation import DataSetEvaluation as DataSetEvaluation
    from nir_nav.deployment.records import RunRecord as RunRecord
    from nir_nav.errors import BackendError as BackendError
    from nir_nav.errors import DataError as DataError
    from nir_nav.errors import ModelError as ModelError
    from nir_nav.errors import NirnavError as NirnavError
    from nir_nav.navigation.estimation.front_end import FrontEnd as FrontEnd
    from nir_nav.navigation.estimation.navigator import Navigator as Navigator
    from nir_nav.navigation.io.loading import read_recording as read_recording
    from nir_nav.navigation.io.reading import Log as Log
    from nir_nav.navigation.io.reading import Reading as Reading
    from nir_nav.navigation.io.recording import Recording as Recording
    from nir_nav.navigation.io.simulator import simulate_rover as simulate_rover
    from nir_nav.navigation.io.simulator import simulate_walker as simulate_walker
    from nir_nav.navigation.io.synthetic_gps import SyntheticGps as SyntheticGps
    from nir_nav.navigation.io.table import write_recording as write_recording
    from nir_nav.navigation.io.track import Track as Track
    from nir_nav.navigation.io.track_files import write_track as write_track

_NAMES_BY_MODULE = {
    "api.conversion": ("convert", "on_chip_grid", "to_lava", "to_norse"),
    "api.demo": ("demo",),
    "api.evaluation": ("evaluate",),
    "api.inspection": ("inspect", "inspect_log"),
    "api.running": ("run",),
    "api.training": ("train", "tune"),
    "api.verification": ("verify",),
    "choices": ("Stages",),
    "artifact.deployable": ("Deployable",),
    "deployment.data_set_evaluation": ("DataSetEvaluation",),
    "deployment.records": ("RunRecord",),
    "errors": ("NirnavError", "BackendError", "DataError", "ModelError"),
    "navigation.estimation.front_end": ("FrontEnd",),
    "navigation.estimation.navigator": ("Navigator",),
    "navigation.io.track": ("Track",),
    "navigation.io.track_files": ("write_track",),
    "navigation.io.recording": ("Recording",),
    "navigation.io.simulator": ("simulate_rover", "simulate_walker"),
    "navigation.io.synthetic_gps": ("SyntheticGps",),
    "navigation.io.table": ("write_recording",),
    "navigation.io.loading": ("read_recording",),
    "navigation.io.reading": ("Log", "Reading"),
    "api.streaming": ("Stream",),
}

# Importing Norse makes torch emit this warning, which no user can act on.
warnings.filterwarnings("ignore", r".*torch\.jit\.script.* not supported", FutureWarning)


def __getattr__(name: str) -> Any:
    for module_name, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"nir_nav.{module_name}"), name)
    raise AttributeError(f"module 'nir_nav' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(name for names in _NAMES_BY_MODULE.values() for name in names)
