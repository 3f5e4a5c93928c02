"""A mock of the chip in Intel's extension for Lava, which is not public.

Its chip models are untagged classes that Lava finds in `ncmodels` modules beside its own. They
are not Python models: an emulator replaces one only after the run configuration selects it.

MOCK_CHIP_LOG: a file to which each selection is appended, as "process model".
MOCK_CHIP_UNSUPPORTED: the name of a process that gets no chip model.
"""

import os

import numpy as np
from lava.magma.compiler.compiler_graphs import ProcGroupDiGraphs
from lava.magma.core.decorator import implements, requires
from lava.magma.core.model.nc.model import AbstractNcProcessModel
from lava.magma.core.resources import Loihi2NeuroCore
from lava.magma.core.sync.protocols.loihi_protocol import LoihiProtocol
from scipy import sparse


def create_chip_model(module_name, emulator):
    """Return the chip model of the process that the Python model `emulator` implements."""
    process_class = emulator.implements_process
    if process_class.__name__ == os.environ.get("MOCK_CHIP_UNSUPPORTED"):
        return None
    members = {"__module__": module_name, "emulator": emulator}
    model = type(f"NcModel{process_class.__name__}", (AbstractNcProcessModel,), members)
    return implements(proc=process_class, protocol=LoihiProtocol)(requires(Loihi2NeuroCore)(model))


def add_product_rounding(python_model):
    """Return an emulator of Dense or Sparse that rounds each product, with ties away from zero."""

    class RoundingModel(python_model):
        def run_spk(self):
            shift = -self.proc_params["weight_exp"]
            if shift <= 0:
                super().run_spk()
                return
            self.a_out.send(self.a_buff)
            weights = sparse.coo_matrix(self.weights)
            products = weights.data.astype(np.int64) * self.s_in.recv()[weights.col]
            rounded = np.sign(products) * ((np.abs(products) + (1 << (shift - 1))) >> shift)
            self.a_buff = np.bincount(weights.row, rounded, weights.shape[0]).astype(np.int32)

    return RoundingModel


def _select_emulator(process, models, run_config):
    model = _select_model(process, models, run_config)
    if log_path := os.environ.get("MOCK_CHIP_LOG"):
        with open(log_path, "a") as log:
            print(type(process).__name__, model.__name__, file=log)
    return model.emulator if issubclass(model, AbstractNcProcessModel) else model


_select_model = ProcGroupDiGraphs._select_proc_models
ProcGroupDiGraphs._select_proc_models = staticmethod(_select_emulator)
