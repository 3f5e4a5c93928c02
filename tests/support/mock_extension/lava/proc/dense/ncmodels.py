from lava.proc.dense.models import PyDelayDenseModelBitAcc, PyDenseModelBitAcc
from mock_chip import add_product_rounding, create_chip_model

NcModelDense = create_chip_model(__name__, add_product_rounding(PyDenseModelBitAcc))
NcModelDelayDense = create_chip_model(__name__, PyDelayDenseModelBitAcc)
