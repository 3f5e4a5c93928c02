"""The modules of Norse and snnTorch, other than their neuron cells, that are refused by name."""

import torch

from nir_nav.errors import ModelError

_ENCODE_OUTSIDE = "apply it outside the module, and give its output as the input"
_RANDOM = f"which draws random numbers; {_ENCODE_OUTSIDE}"
_FIRST_SPIKE = f"which keeps only each neuron's first spike; {_ENCODE_OUTSIDE}"
_FAILING_MODEL = (
    "whose forward passes a LIF's (spikes, state) on as a tensor, and so fails in Norse itself; "
    "build its layers in a SequentialState"
)
# By class name: the cause and the remedy.
NORSE_REFUSALS = {
    "PoissonEncoder": _RANDOM,
    "PoissonEncoderStep": _RANDOM,
    "SignedPoissonEncoder": _RANDOM,
    "SignedPoissonEncoderStep": _RANDOM,
    "PopulationEncoder": f"which is not linear; {_ENCODE_OUTSIDE}",
    "SpikeLatencyEncoder": _FIRST_SPIKE,
    "SpikeLatencyLIFEncoder": _FIRST_SPIKE,
    "SpikesToTimesDecoder": "which returns spike times; apply it to the output, outside the module",
    "CobaLIFCell": "which multiplies its conductances by its voltage; use LIFRecurrentCell",
    "LIFCorrelation": "whose correlation sensors NIR cannot express; use LIFRecurrentCell",
    "ExpFilter": "which keeps a running sum in a tensor; use a Linear and an LIBoxCell",
    "LConv2d": "which is a 3-D convolution; use Lift(torch.nn.Conv2d(...)) with the same weights",
    "VGG": _FAILING_MODEL,
    "MobileNetV2": _FAILING_MODEL,
}
# Those that take the whole sequence, and are no subclass of SpikingNeuron.
SNNTORCH_REFUSALS = dict.fromkeys(
    ("LeakyParallel", "LeakyKernel"),
    "whose dynamics nirnav cannot convert; use Leaky in a loop over time",
)
REFUSALS_BY_PACKAGE = {"norse": NORSE_REFUSALS, "snntorch": SNNTORCH_REFUSALS}


def describe_refusal(name: str, module: torch.nn.Module) -> str | None:
    """name: of `module` as a layer; '' for the whole module."""
    for base in type(module).__mro__:
        refusals = REFUSALS_BY_PACKAGE.get(base.__module__.partition(".")[0], {})
        if cause := refusals.get(base.__name__):
            subject = f"layer {name!r}" if name else "the module"
            return f"{subject} is a {base.__name__}, {cause}"
    return None


def check_layers(module: torch.nn.Module) -> None:
    """Raise ModelError if `module` contains a refused layer, whether or not it calls it."""
    for name, submodule in module.named_modules():
        if message := describe_refusal(name, submodule):
            raise ModelError(message)


def install_refusals(module: torch.nn.Module) -> None:
    """Make each refused layer raise ModelError when it is called."""
    for name, submodule in module.named_modules():
        if message := describe_refusal(name, submodule):

            def refuse_call(*_: object, message: str = message) -> None:
                raise ModelError(message)

            submodule.register_forward_pre_hook(refuse_call)
