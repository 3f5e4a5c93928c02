from lava.proc.conv.models import PyConvModelFixed
from mock_chip import create_chip_model


def _create_emulator():
    """Lava would take a class at module level for one more Python model of Conv."""

    class ScalingModel(PyConvModelFixed):
        """The chip applies `weight_exp`, which the Python model ignores."""

        def clamp_precision(self, sums):
            return super().clamp_precision(sums * 2.0 ** self.proc_params["weight_exp"])

    return ScalingModel


NcModelConv = create_chip_model(__name__, _create_emulator())
