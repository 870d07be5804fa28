"""state_shardings against answers worked out by hand, and against the compiler's own propagation."""

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import mesh_of
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from zoo import ZOO

import jaxlayout as jl
from jaxlayout.errors import LayoutWarning

MESH = mesh_of(a=2, b=2, c=2)
# Two squares with opposite specs, so that shapes alone cannot tell.
TABLE = {"x": ((128, 128), P("a", "b")), "y": ((128, 128), P("b", "a")), "z": ((4, 256, 128), P("c", "a", "b"))}
PARAMS = {k: jax.ShapeDtypeStruct(s, "float32", sharding=NamedSharding(MESH, spec)) for k, (s, spec) in TABLE.items()}
SPECS = {name: spec for name, (_, spec) in TABLE.items()}


def specs(tx, **options):
    return jax.tree.map(lambda sharding: sharding.spec, jl.state_shardings(tx, PARAMS, **options))


@pytest.mark.parametrize("name", ["adafactor", "sm3", "novograd", "partition", "multi_steps"])
def test_agrees_with_the_compiler(name):
    def first_step(params):
        return ZOO[name].update(params, ZOO[name].init(params), params)[1]

    shapes, compiled = jax.eval_shape(first_step, PARAMS), jax.jit(first_step).lower(PARAMS).compile()
    found = jl.state_shardings(ZOO[name], PARAMS)
    for x, got, want in zip(*map(jax.tree.leaves, (shapes, found, compiled.output_shardings)), strict=True):
        assert got.mesh == MESH and got.is_equivalent_to(want, x.ndim)


def test_lbfgs_keeps_its_history_whole():
    state = specs(optax.lbfgs())
    assert state[0].diff_params_memory == {name: P(None, *spec) for name, spec in SPECS.items()}
    assert state[-1].grad == SPECS


def test_a_value_function_that_mixes_parameters_does_not_mix_their_layouts():
    extra = {"value_fn": lambda p: (p["x"] * p["y"]).sum() + (p["x"] @ p["z"][0].T).sum()}
    assert specs(optax.lbfgs(), extra_args=extra)[-1].grad == SPECS


def test_a_users_optimizer_with_a_required_argument_uses_each_axis_once():
    assert specs(ZOO["shampoo"]) == [[P("a"), P("b")], [P("b"), P("a")]]


def transformation(init, update):
    return optax.GradientTransformation(
        lambda params: jax.tree.map(init, params), lambda grads, state, params=None: (grads, update(grads, state))
    )


def test_transposed_state():
    tx = transformation(lambda p: jnp.zeros(p.shape[::-1]), lambda g, _: jax.tree.map(jnp.transpose, g))
    assert specs(tx) == {name: P(*spec[::-1]) for name, spec in SPECS.items()}


def test_state_that_is_stacked_or_flattened_on_the_way():
    def update(grads, state):
        x, y = jnp.stack([grads["x"], grads["y"]]) ** 2
        return {"x": x, "y": y, "z": jnp.cumsum(grads["z"].ravel()).reshape(4, 256, 128)}

    assert specs(transformation(lambda p: jnp.zeros(p.shape), update)) == SPECS


def test_state_that_no_gradient_reaches_goes_by_name():
    assert specs(transformation(lambda p: jnp.ones(p.shape), lambda _, state: state)) == SPECS


def test_state_that_is_fed_by_older_state():
    tx = optax.GradientTransformation(
        lambda params: [jnp.zeros(256)] * 3, lambda g, state, params=None: (g, [g["z"].sum((0, 2)), *state[:2]])
    )
    assert specs(tx) == [P("a")] * 3


def test_a_large_leaf_that_follows_no_parameter_is_named():
    with pytest.warns(LayoutWarning, match=r"Replicating.*0/mu \(163840,\)"):
        assert specs(optax.flatten(optax.adam(1e-3)))[0].mu == P()


def test_a_factor_stays_opt_sharded_where_its_dimension_survives():
    params, mesh = {"w": jax.ShapeDtypeStruct((256, 512), "float32")}, mesh_of(data=4, model=2)
    tx = jl.shard_optimizer(optax.adafactor(1e-3), jl.param_shardings(params, mesh, P(None, "model")), over="data")
    factored = jl.state_shardings(tx, params)[0]
    assert (factored.v_row["w"].spec, factored.v_col["w"].spec, factored.v["w"].spec) == (P("data"), P("model"), P())


def test_refusals():
    with pytest.raises(jl.LayoutError, match="w: no NamedSharding"):
        jl.state_shardings(optax.adam(1e-3), {"w": jnp.ones(4)})
    tx = jl.shard_optimizer(optax.adam(1e-3), jl.param_shardings(PARAMS, MESH))
    with pytest.raises(jl.LayoutError, match="wrapped with other shardings for x, y, z"):
        jl.state_shardings(tx, PARAMS, jl.param_shardings(PARAMS, MESH, P()))


@pytest.mark.parametrize("init", [optax.adafactor(1e-3).init, optax.adam(1e-3).init], ids=["factored", "mirrored"])
def test_an_update_that_raises_is_named(init):
    def update(*_):
        raise NameError("a slip")

    with pytest.warns(LayoutWarning, match=r"failed \(NameError: a slip\), so the state 0/.*extra_args"):
        specs(optax.GradientTransformation(init, update))


def test_per_example_gradients_are_followed():
    def update(grads, _):
        return jax.tree.map(lambda g: g.sum(0).T, grads)

    assert specs(transformation(lambda p: jnp.zeros(p.shape[::-1]), update))["z"] == P("b", "a", "c")


AROUND = {
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "chain": lambda tx: optax.chain(optax.clip(1.0), tx, optax.ema(0.9)),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
    "masked": lambda tx: optax.masked(tx, {"w": True, "v": False}),
    "partition": lambda tx: optax.partition({"a": tx, "b": optax.adam(0.1)}, {"w": "a", "v": "b"}),
    "inject_hyperparams": lambda tx: optax.inject_hyperparams(lambda rate: optax.chain(tx, optax.scale(rate)))(0.1),
}


@pytest.mark.parametrize(
    ("explicit", "options"),
    [
        (False, {}),
        pytest.param(True, {}, marks=pytest.mark.slow),
        pytest.param(False, {"shard_size": 2, "offload": True}, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("name", AROUND)
def test_a_wrapper_inside_another_transformation(name, explicit, options):
    params = {"w": jnp.ones((256, 256)), "v": jnp.ones((256, 256))}
    shardings = jl.param_shardings(params, mesh_of(explicit, data=4, model=2), P(None, "model"))
    tx = AROUND[name](jl.shard_optimizer(optax.adam(0.1), shardings, over="data", **options))
    made, said = tx.init(jax.device_put(params, shardings)), jl.state_shardings(tx, params, shardings)
    pairs = [(x, s) for x, s in zip(jax.tree.leaves(made), jax.tree.leaves(said), strict=True) if x.ndim]
    assert all(x.sharding.is_equivalent_to(sharding, 2) for x, sharding in pairs)
    assert any(sharding.shard_shape((256, 256))[0] < 256 for _, sharding in pairs)


def test_an_error_that_is_not_about_shapes_or_keywords_is_not_retried():
    calls = []

    def update(*_):
        calls.append(1)
        raise RuntimeError("a slip")

    with pytest.warns(LayoutWarning, match="RuntimeError: a slip"):
        specs(optax.GradientTransformation(optax.adam(1e-3).init, update))
    assert len(calls) == 1


def test_an_update_that_takes_only_its_own_keywords():
    def update(grads, state, params=None, *, scale):
        return grads, jax.tree.map(lambda g: scale * g.T, grads)

    tx = optax.GradientTransformationExtraArgs(lambda p: jax.tree.map(lambda x: jnp.zeros(x.shape[::-1]), p), update)
    assert specs(tx)["x"] == P("b", "a")
