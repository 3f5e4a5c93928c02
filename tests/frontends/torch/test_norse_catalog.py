"""Every module class of Norse either converts, or is refused by its name."""

import importlib
import inspect
import pkgutil

import norse.torch as snn
import pytest
import torch
from norse.torch import module as norse_modules
from norse.torch.functional.izhikevich import tonic_spiking
from torch import nn

import nir_nav
from nir_nav.errors import ModelError

BASE_CLASSES = {"SNN", "SNNCell", "SNNRecurrent", "SNNRecurrentCell"}
NAMESPACES = [snn] + [
    importlib.import_module(f"{norse_modules.__name__}.{item.name}")
    for item in pkgutil.iter_modules(norse_modules.__path__)
    if not item.ispkg
]
CLASSES = {
    name: value
    for namespace in NAMESPACES
    for name, value in vars(namespace).items()
    if isinstance(value, type) and issubclass(value, nn.Module) and name not in BASE_CLASSES
}
CONVERTED = {
    "ConstantCurrentLIFEncoder", "ConvNet", "ConvNet4", "IAF", "IAFCell", "LI", "LIBoxCell",
    "LICell", "LIF", "LIFBoxCell", "LIFCell", "LIFRecurrent", "LIFRecurrentCell", "LIFRefracCell",
    "LIFRefracRecurrent", "LIFRefracRecurrentCell", "LILinearCell", "LSNN", "LSNNCell",
    "LSNNRecurrent", "LSNNRecurrentCell", "Lift", "ParameterizedSpatialReceptiveField2d",
    "RecurrentSequential", "RegularizationCell", "SampledSpatialReceptiveField2d",
    "SequentialState", "SpatialReceptiveField2d", "TemporalReceptiveField",
}  # fmt: skip
FIELD_PARAMETERS = [torch.tensor([value]) for value in (1.0, 0.0, 1.0)]
ARGUMENTS = {
    "ConvNet": (1, 16),
    "ConvNet4": (1, 16),
    "LConv2d": (1, 2, 3),
    "Lift": (snn.LIFCell(),),
    "MobileNetV2": (2, 0.1),
    "ParameterizedSpatialReceptiveField2d": (1, 3, *FIELD_PARAMETERS, 0),
    "RecurrentSequential": (snn.LIFCell(),),
    "SampledSpatialReceptiveField2d": (1, 3, *FIELD_PARAMETERS, 0),
    "SequentialState": (snn.LIFCell(),),
    "SpatialReceptiveField2d": (1, 3, torch.tensor([[1.0, 0, 1, 0, 0, 0, 0]])),
    "TemporalReceptiveField": ((4,),),
}
ARGUMENTS_BY_PARAMETER = {
    "input_size": 4,
    "hidden_size": 8,
    "output_size": 8,
    "seq_length": 20,
    "out_features": 3,
    "spiking_method": tonic_spiking,
}


class Regularized(nn.Module):
    def __init__(self, regularization):
        super().__init__()
        self.cell = snn.LIFCell()
        self.regularization = regularization

    def forward(self, x, state=None):
        z, state = self.cell(x, state)
        return self.regularization(z, state)[0], state


def create_layer(name):
    torch.manual_seed(0)
    if name == "VGG":
        with torch.device("meta"):  # it has over 100 million weights
            return snn.VGG(nn.Identity(), init_weights=False)
    if name in ARGUMENTS:
        return CLASSES[name](*ARGUMENTS[name])
    parameters = inspect.signature(CLASSES[name]).parameters
    return CLASSES[name](
        **{key: value for key, value in ARGUMENTS_BY_PARAMETER.items() if key in parameters}
    )


def get_input_shape(name):
    return (1, 16, 16) if "Conv" in name or "2d" in name else (4,)


@pytest.mark.parametrize("name", sorted(CONVERTED))
def test_a_supported_module_converts(name):
    module = create_layer(name)
    if name == "RegularizationCell":
        module = Regularized(module)
    elif "Spatial" in name:
        module = snn.SequentialState(module, snn.LIFCell())
    assert nir_nav.convert(module, input_shape=get_input_shape(name)).program.populations


@pytest.mark.parametrize("name", sorted(CLASSES.keys() - CONVERTED))
def test_any_other_module_is_refused_by_name(name):
    with pytest.raises(ModelError, match=f"is a {name}"):
        nir_nav.convert(create_layer(name))
    if name != "VGG":
        module = snn.SequentialState(create_layer(name), snn.LIFCell())
        with pytest.raises(ModelError, match=f"layer '0' is a {name}"):
            nir_nav.convert(module, input_shape=get_input_shape(name))


def test_a_refused_layer_that_is_never_called_is_ignored():
    module = Regularized(snn.RegularizationCell())
    module.encoder = snn.PoissonEncoder(10)
    assert nir_nav.convert(module, input_shape=[4]).program.input_size == 4
