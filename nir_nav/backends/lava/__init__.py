"""The `lava-sim` and `loihi2` back ends.

`backend`, `installation` and `supervisor` run in the caller's process and never import Lava. The
worker imports only Lava, numpy, scipy and greenlet, and stays valid on Python 3.10.
"""

from nir_nav.backends.lava.patches import install_import_hook

install_import_hook()
