from lava.proc.lif.models import PyLifModelBitAcc
from mock_chip import create_chip_model

NcModelLIF = create_chip_model(__name__, PyLifModelBitAcc)
