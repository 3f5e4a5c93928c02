from lava.proc.graded.models import PyGradedVecModelFixed
from mock_chip import create_chip_model

NcModelGradedVec = create_chip_model(__name__, PyGradedVecModelFixed)
