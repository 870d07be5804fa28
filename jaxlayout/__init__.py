"""Say how the parameters are laid out. Everything else follows, and you can see the cost first.

The names below are the whole public API; submodules are internal.
"""

from jaxlayout.cancel.api import cancel_conversions
from jaxlayout.checks.api import Finding, check
from jaxlayout.costs.report import report
from jaxlayout.costs.result import Report
from jaxlayout.display.show import show
from jaxlayout.errors import LayoutError, LayoutWarning
from jaxlayout.gradients.api import value_and_grad
from jaxlayout.graph.kernels.declared import kernel
from jaxlayout.hardware.chips import Chip
from jaxlayout.layout.mesh import make_mesh
from jaxlayout.layout.model import TensorLayout, adafactor_layouts
from jaxlayout.layout.params import param_shardings
from jaxlayout.layout.strategy import read_strategy
from jaxlayout.optim.wrapper import shard_optimizer, state_shardings
from jaxlayout.planner.plan import Plan, plan
from jaxlayout.ratios.api import split
from jaxlayout.reshard.arrays import redistribute, reshape
from jaxlayout.reshard.route import Route, route
from jaxlayout.training.plan import TrainingPlan, plan_training

__version__ = "0.1.0"

__all__ = [
    "Chip",
    "Finding",
    "LayoutError",
    "LayoutWarning",
    "Plan",
    "Report",
    "Route",
    "TensorLayout",
    "TrainingPlan",
    "adafactor_layouts",
    "cancel_conversions",
    "check",
    "kernel",
    "make_mesh",
    "param_shardings",
    "plan",
    "plan_training",
    "read_strategy",
    "redistribute",
    "report",
    "reshape",
    "route",
    "shard_optimizer",
    "show",
    "split",
    "state_shardings",
    "value_and_grad",
]
