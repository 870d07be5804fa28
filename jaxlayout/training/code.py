"""A plan as the plain calls that make the same step."""

from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaxlayout.interop import modules
from jaxlayout.layout import specs
from jaxlayout.planner.summary import rule_lines
from jaxlayout.training.keywords import axes_argument, gradient_keywords, optimizer_keywords, sequence_spec
from jaxlayout.training.space import Candidate, Space


def code(candidate: Candidate, space: Space) -> str:
    """It defines ``init`` and ``step``, given the arguments of ``plan_training`` under their own names."""
    (setting, placed, _), job, model = candidate, space.job, space.job.model

    def sharded(tree: int, source: str, name: str, rules: str) -> list[str]:
        options = _keywords({"fsdp": axes_argument(placed.fsdp[tree])} if placed.fsdp[tree] else {})
        if not any(map(specs.used_axes, placed.rules[tree].values())):
            return [f"{name} = jl.param_shardings({source}, mesh, P(){options})"]
        table = [f"{rules} = {{", *rule_lines(placed.rules[tree]), "}"]
        return [*table, f"{name} = jl.param_shardings({source}, mesh, {rules}{options})"]

    lines = ["import jax, optax, jaxlayout as jl", "from jax.sharding import NamedSharding, PartitionSpec as P"]
    imports = dict.fromkeys([model.imports, "from flax import nnx" * modules.has_state(job.trees[1:])])
    lines += [*filter(None, imports), "", _mesh(candidate, space)]
    lines += sharded(0, model.arrays_code, "shardings", "rules")
    for i in filter(job.holds_weights, range(1, len(job.trees))):
        lines += sharded(i, f"args[{i - 1}]", f"arg_shardings_{i - 1}", f"arg_rules_{i - 1}")
        lines[-1] += "  # device_put it once"
    lines += [
        *_batch_sharding(candidate),
        f"tx = jl.shard_optimizer(optimizer, {model.shardings_code}{_keywords(optimizer_keywords(setting))})",
        f"grad_fn = jl.value_and_grad(loss, tx{_keywords(gradient_keywords(setting, space))})",
        "",
        "def init(params):  # a copy, since step donates it",
        f"    {model.placing_code}",
        f"    return params, tx.init({model.trained_code})",
        "",
        *_train_step(space),
        "",
        model.jit_code,
    ]
    if modules.has_state(job.trees[1:]):
        lines += ["", _UPDATING_OBJECTS]
    return "\n".join(lines) + "\n"


_UPDATING_OBJECTS = """\
pure_step = step

def step(params, state, batch, *args):
    params, state, *results, changed = pure_step(params, state, batch, *args)
    nnx.update(objects_in(args), changed)
    return params, state, *results"""

_FINDING_OBJECTS = """\
def objects_in(args):
    is_object = lambda x: isinstance(x, nnx.Pytree | nnx.Variable)
    return list(filter(is_object, jax.tree.leaves(args, is_leaf=is_object)))
"""

_VALUE_FN = """\
value_fn = jax.custom_jvp(lambda trained: trial(trained)[0])

@value_fn.defjvp
def _(primals, tangents):  # the line search differentiates by grad_fn
    value, grads = trial(*primals)
    return value, optax.tree.sum(jax.tree.map(lambda g, t: g * t, grads, *tangents))
"""


def _batch_sharding(candidate: Candidate) -> list[str]:
    """With a sequence axis, only some of the batch's arrays may have the dimension that it splits."""
    shape, line = candidate.setting.mesh, "batch_sharding = NamedSharding(mesh, {})  # device_put each batch"
    rows, spec = _spec(specs.spec_of([shape.data_axes])), sequence_spec(shape)
    if spec is None:
        return [line.format(rows)]
    both = _spec(spec)
    if all(_spec(x.spec) == both for x in jax.tree.leaves(candidate.placement.batch_shardings)):
        return [line.format(both)]
    return [line.format(rows), f"# The plan's peak is for {both} on the arrays that hold the sequence."]


def _train_step(space: Space) -> list[str]:
    job, model = space.job, space.job.model
    has_objects, searches = modules.has_state(job.trees[1:]), "value_fn" in job.keywords.from_step
    loss = "value[0]" if job.form.has_aux or job.form.has_state else "value"

    def gradient(params: str, args: str) -> list[str]:
        line = f"value, grads = grad_fn({params}, batch, *{args})"
        context = "with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):"
        return [context, f"    {line}"] if space.names_axes else [line]

    own = job.keywords.from_caller
    body = [f"*args, {', '.join(own)} = args  # the optimizer's own arguments come last"] if own else []
    if searches:
        body += filter(None, [model.keeping_code, "unchanged = nnx.clone(args)" * has_objects])
        trial = [
            *gradient(model.trial_code, "nnx.clone(unchanged)" if has_objects else "args"),
            f"return {loss}, grads",
        ]
        body += ["def trial(trained):", *_indented(trial), "", *_VALUE_FN.split("\n")]
    offered = {"value": loss, "grad": "grads", "value_fn": "lambda trained: value_fn(trained)"}
    extra = [f"{name}={offered[name]}" for name in job.keywords.from_step] + [f"{name}={name}" for name in own]
    results = ["params", "state", "value", *["gradient_metrics(grads)"] * (job.gradient_metrics is not None)]
    results += ["nnx.state(objects_in(args), nnx.Not(nnx.Param))"] * has_objects
    body += [
        *gradient("params", "args"),
        f"updates, state = tx.update({', '.join(['grads', 'state', model.trained_code, *extra])})",
        model.updating_code.format(trained=model.trained_code),
        f"return {', '.join(results)}",
    ]
    return [*[_FINDING_OBJECTS] * has_objects, "def train_step(params, state, batch, *args):", *_indented(body)]


def _indented(lines: list[str]) -> list[str]:
    return [line and f"    {line}" for line in lines]


def _mesh(candidate: Candidate, space: Space) -> str:
    meshes, sizes = space.meshes, dict(candidate.setting.mesh.sizes)
    if meshes.given is not None:
        return f"# mesh is your own: {_literal(sizes)}"
    if meshes.topology is not None:
        slices = f", slices={meshes.slices}" if meshes.slices > 1 else ""
        return f"mesh = jl.make_mesh({_literal(sizes)})  # planned for topology={_literal(meshes.topology)}{slices}"
    if meshes.listed_devices is None:
        return f"mesh = jl.make_mesh({_literal(sizes)})"
    count = len(meshes.devices)
    devices = f"jax.devices()[:{count}]" if meshes.listed_devices == jax.devices()[:count] else "devices"
    return f"mesh = jl.make_mesh({_literal(sizes)}, devices={devices})"


def _keywords(values: dict[str, Any]) -> str:
    return "".join(f", {name}={_literal(value)}" for name, value in values.items())


def _spec(spec: PartitionSpec) -> str:
    return f"P({', '.join(map(_literal, spec))})"


def _literal(value: Any) -> str:
    """As ``repr``, with the double quotes that the rest has."""
    if isinstance(value, PartitionSpec):
        return _spec(value)
    if callable(value):
        return "remat"  # the policy that plan_training got under that name
    text = repr(value)
    return text if '"' in text or "\\" in text else text.replace("'", '"')
