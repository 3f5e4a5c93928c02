"""NIRNAV_LAVA_STOCK=1 disables every speed patch in the worker."""

import json

import numpy as np
import pytest
from graphs import DT, create_noise, create_recurrent_graph

import nir_nav

# A sitecustomize module. When the worker exits, it lists every function in Lava's modules and
# classes that nirnav defined, so that a patch added later is detected too.
PATCH_REPORTER = """
import atexit, inspect, json, os, pathlib, sys

def list_patches():
    from lava.magma.core.model.py.model import AbstractPyProcessModel
    from lava.magma.runtime import runtime

    modules = [module for name, module in list(sys.modules.items()) if name.startswith("lava.")]
    classes = {
        value for module in modules for value in vars(module).values()
        if inspect.isclass(value) and value.__module__.startswith("lava.")
    }
    for owner in [*modules, *classes]:
        for name, value in vars(owner).items():
            module_name = inspect.isroutine(value) and getattr(value, "__module__", None)
            if module_name and module_name.startswith("nir_nav."):
                yield f"{owner.__name__}.{name}"
    # These two patches install no function of nirnav's.
    if "__setattr__" not in vars(AbstractPyProcessModel):
        yield "AbstractPyProcessModel.__setattr__"
    if runtime.Queue.__name__ != "Queue":
        yield "lava.magma.runtime.runtime.Queue"

@atexit.register
def write_report(process_id=os.getpid()):
    if os.getpid() == process_id and "nir_nav.backends.lava.worker" in sys.modules:
        report_path = pathlib.Path(__file__).with_name("patches.json")
        report_path.write_text(json.dumps(list(list_patches())))
"""
IMPORT_AND_SUPERVISION_PATCHES = {
    "lava.magma.compiler.var_model.dataclass",
    # var_model imports these two while `dataclass` is wrapped; the wrapper does not affect them.
    "lava.magma.compiler.subcompilers.address.dataclass",
    "lava.magma.core.process.ports.connection_config.dataclass",
    "lava.magma.runtime.runtime.target_fn",
}
SPEED_PATCHES = {
    "ProcGroupDiGraphs._find_proc_models",
    "lava.proc.dense.models.truncate_weights",
    "lava.proc.sparse.models.truncate_weights",
    "MessageInfrastructureFactory.create",
    "CspSelector.select",
    "PyProcessBuilder.build",
    "Runtime.set_var",
    "lava.magma.runtime.runtime.Queue",
    "AbstractPyProcessModel.__setattr__",
    "PyLoihiProcessModel.add_ports_for_polling",
    "PyLoihiProcessModel.advance_to_time_step",
}


@pytest.mark.parametrize(
    ("variable_value", "expected_speed_patches"),
    [(None, SPEED_PATCHES), ("1", set())],
    ids=["default", "stock"],
)
def test_the_worker_has_speed_patches_unless_stock_lava_is_requested(
    variable_value, expected_speed_patches, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(PATCH_REPORTER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv("NIRNAV_LAVA_STOCK", raising=False)
    if variable_value:
        monkeypatch.setenv("NIRNAV_LAVA_STOCK", variable_value)
    inputs = create_noise(30, 4)
    expected = nir_nav.run(create_recurrent_graph(), inputs, dt=DT)
    assert expected.any()
    output = nir_nav.run(create_recurrent_graph(), inputs, dt=DT, backend="lava-sim")
    np.testing.assert_array_equal(output, expected)
    patches = set(json.loads((tmp_path / "patches.json").read_text()))
    assert patches == IMPORT_AND_SUPERVISION_PATCHES | expected_speed_patches
