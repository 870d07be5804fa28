"""Say how the parameters are laid out. Everything else follows, and you can see the cost first.

The names below are the whole public API; submodules are internal.
"""

from jaxlayout.errors import LayoutError
from jaxlayout.layout.mesh import make_mesh
from jaxlayout.layout.model import TensorLayout, adafactor_layouts
from jaxlayout.layout.params import param_shardings
from jaxlayout.layout.strategy import read_strategy

__all__ = [
    "LayoutError",
    "TensorLayout",
    "adafactor_layouts",
    "make_mesh",
    "param_shardings",
    "read_strategy",
]
