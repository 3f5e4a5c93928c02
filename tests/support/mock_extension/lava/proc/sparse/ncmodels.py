from lava.proc.sparse.models import PyDelaySparseModelBitAcc, PySparseModelBitAcc
from mock_chip import add_product_rounding, create_chip_model

NcModelSparse = create_chip_model(__name__, add_product_rounding(PySparseModelBitAcc))
NcModelDelaySparse = create_chip_model(__name__, PyDelaySparseModelBitAcc)
