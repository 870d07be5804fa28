"""The training benchmark's rival: an expert who edits the model, sets the step up by hand, and keeps the fastest."""

import heapq
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import optax
from jax import ShapeDtypeStruct
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from benchmarks.training_cases import OPTIMIZER, Case
from jaxlayout.costs import stand_ins
from jaxlayout.errors import recorded_warnings
from jaxlayout.gradients.losses import LossForm
from jaxlayout.hardware.tracing import traced_for
from jaxlayout.planner.search import Progress, Verdict
from jaxlayout.training.choose import choose
from jaxlayout.training.job import Job
from jaxlayout.training.meshes import Meshes
from jaxlayout.training.models import Tree
from jaxlayout.training.search import Forecast, Search, Verifier
from jaxlayout.training.settings import Pins

POLICIES = (
    None,
    ("qkv", "attention", "out", "mlp"),
    ("qkv", "attention", "out"),
    ("qkv", "attention"),
    ("attention",),
    (),
)
"""What a layer keeps, from the most to the least. None is no checkpoint at all."""
TILES = 8
PLAIN = {"fsdp": False, "microbatches": 1, "shard_accumulators": False, "remat": False, "layered": False}
PLAIN |= {"mesh": {"data": -1}, "offload": False, "tile": False, "whole_batch": False}
_FITTING, _HOPELESS = 3, 1.25
"""How many settings that fit are compiled; and the multiple of the budget from which an estimate rules one out."""


class Trial(NamedTuple):
    """A setting of the case's grid, and the edits of its model."""

    setting: dict[str, Any]
    keeps: tuple[str, ...] | None = None
    tiles: int = 1

    def __str__(self) -> str:
        words = [name if value is True else f"{name}={value}" for name, value in self.setting.items()]
        words += [] if self.keeps is None else [f"keeps {' '.join(self.keeps) or 'nothing'}"]
        return ", ".join(words + ["tiled vocabulary"] * (self.tiles > 1))

    def loss(self, case: Case) -> Any:
        return case.edited(self.keeps, self.tiles) if case.edited else case.loss

    def pins(self, case: Case) -> dict[str, Any]:
        """The keywords with which ``plan_training`` makes this step."""
        pins = dict(self.setting)
        model, nodes = pins.pop("model", 1), pins.pop("nodes", 1)
        mesh = ({"data": nodes, "fsdp": -1} if nodes > 1 else {"data": -1}) | ({"model": model} if model > 1 else {})
        pins |= {"mesh": mesh, "fsdp": pins.get("fsdp", False) and ("fsdp" if nodes > 1 else "data")}
        return PLAIN | pins | ({"rules": case.rules} if model > 1 and not case.frozen else {})


def searched(case: Case, loss: Any, pins: Pins, memory: str | None, judge: Verifier | None) -> tuple[Search, Forecast]:
    """What ``plan_training`` does, with its search in view."""
    job = Job(loss, OPTIMIZER, case.params, case.batch, case.frozen, Tree(), LossForm(False, False, False))
    with recorded_warnings():
        return choose(job, pins, Meshes(job, pins, None, case.topology, 1), memory, None, judge, Progress(False))


def trials(case: Case, judge: Verifier, chip: jl.Chip, budget: float) -> Iterator[tuple[Trial, Forecast, Verdict]]:
    """Compile the trials in the order of their estimated times. After one that is too large comes its next policy."""
    waiting: list[tuple[float, int, Trial, Forecast]] = []
    order, fitting = itertools.count(), 0

    def add(trial: Trial) -> None:
        _, estimate = searched(case, trial.loss(case), Pins(**trial.pins(case)).checked(), "100 TB", None)
        heapq.heappush(waiting, (estimate.seconds, next(order), trial, estimate))

    for setting in case.grid:
        add(Trial(setting))
    while waiting and fitting < _FITTING:
        *_, trial, estimate = heapq.heappop(waiting)
        if estimate.peak_bytes <= _HOPELESS * budget:
            found = judge(*by_hand(case, trial.loss(case), **trial.setting), chip)
            yield trial, estimate, found
            if found.peak_bytes <= budget:
                fitting += 1
                continue
        if case.edited and trial.keeps is None and trial.tiles == 1:
            add(trial._replace(tiles=TILES))
        if case.edited and trial.keeps != POLICIES[-1]:
            add(trial._replace(keeps=POLICIES[POLICIES.index(trial.keeps) + 1]))


def by_hand(
    case: Case, loss: Any, model: int = 1, nodes: int = 1, fsdp: bool = False, offload: bool = False, **options: Any
) -> Any:
    """The mesh and the lowered step for one of the expert's settings."""
    sizes = {"data": nodes, "fsdp": -1} if nodes > 1 else {"data": -1}
    mesh, rows = jl.make_mesh(sizes | {"model": model}, topology=case.topology), tuple(sizes)

    def placed(tree: Any, rules: Any) -> tuple[Any, Any]:
        shardings = jl.param_shardings(tree, mesh, rules if model > 1 else P(), fsdp=rows[-1] if fsdp else None)
        return jax.tree.map(lambda x, s: ShapeDtypeStruct(x.shape, x.dtype, sharding=s), tree, shardings), shardings

    params, shardings = placed(case.params, P() if case.frozen else case.rules)
    tx = jl.shard_optimizer(OPTIMIZER, shardings, over=rows, offload=offload)
    grad_fn = jl.value_and_grad(loss, tx, **options)

    def step(params: Any, state: Any, batch: Any, *frozen: Any) -> Any:
        value, grads = grad_fn(params, batch, *frozen)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    batch = jax.tree.map(lambda x: x.update(sharding=jax.NamedSharding(mesh, P(rows))), case.batch)
    frozen = [placed(tree, case.rules)[0] for tree in case.frozen]
    with traced_for(list(mesh.devices.flat)):
        return mesh, stand_ins.lower(jax.jit(step, donate_argnums=(0, 1)), params, tx.init(params), batch, *frozen)
