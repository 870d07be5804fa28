"""A plan as the plain calls that make the same step."""

from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaxlayout.layout import specs
from jaxlayout.planner.summary import rule_lines
from jaxlayout.training.keywords import axes_argument, gradient_keywords, optimizer_keywords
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
    lines += [*filter(None, [model.imports]), "", _mesh(candidate, space)]
    lines += sharded(0, model.arrays_code, "shardings", "rules")
    rows = _spec(specs.spec_of([setting.mesh.data_axes]))
    for i in filter(job.holds_weights, range(1, len(job.trees))):
        lines += sharded(i, f"args[{i - 1}]", f"arg_shardings_{i - 1}", f"arg_rules_{i - 1}")
        lines[-1] += "  # device_put it once"
    lines.append(f"batch_sharding = NamedSharding(mesh, {rows})  # device_put each batch")
    gradient = ["    value, grads = grad_fn(params, batch, *args)"]
    if space.names_axes:
        gradient = ["    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):", "    " + gradient[0]]
    lines += [
        f"tx = jl.shard_optimizer(optimizer, {model.shardings_code}{_keywords(optimizer_keywords(setting))})",
        f"grad_fn = jl.value_and_grad(loss, tx{_keywords(gradient_keywords(setting, space))})",
        "",
        "def init(params):  # the result may share buffers with params, and step donates it",
        f"    {model.placing_code}",
        f"    return params, tx.init({model.trained_code})",
        "",
        "def train_step(params, state, batch, *args):",
        *gradient,
        f"    updates, state = tx.update(grads, state, {model.trained_code})",
        f"    {model.updating_code.format(trained=model.trained_code)}",
        "    return params, state, value",
        "",
        model.jit_code,
    ]
    return "\n".join(lines) + "\n"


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
    text = repr(value)
    return text if '"' in text or "\\" in text else text.replace("'", '"')
