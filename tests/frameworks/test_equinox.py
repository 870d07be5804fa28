"""equinox models, which are callable and hold functions and None, against eqx.filter_value_and_grad."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from helpers import assert_close, mesh_of
from jax.sharding import PartitionSpec as P

import jaxlayout as jl

MESH = mesh_of(data=4, model=2)
X = np.float32(np.random.default_rng(0).normal(size=(16, 8)))
MODEL = eqx.nn.Sequential([eqx.nn.MLP(8, 8, 32, 1, use_final_bias=False, key=jax.random.key(0)), eqx.nn.Dropout(0.2)])
RULES = {"0/layers/0": P("model"), "weight": P(None, "model")}


def loss(model, x, key):
    return jnp.sin(jax.vmap(lambda row, k: model(row, key=k))(x, jax.random.split(key, len(x)))).mean()


def test_training_the_whole_model():
    shardings, inner = jl.param_shardings(MODEL, MESH, RULES), optax.adam(1e-2, eps=1e-4)
    tx = jl.shard_optimizer(inner, shardings, over="data", min_bytes=0)
    grad_fn = jl.value_and_grad(loss, tx, microbatches=2)

    def halves(model, x, key):
        runs = zip(x.reshape(4, 2, 2, 8).swapaxes(0, 1).reshape(2, 8, 8), jax.random.split(key), strict=True)
        return jax.tree.map(lambda a, b: (a + b) / 2, *(eqx.filter_value_and_grad(loss)(model, *run) for run in runs))

    def train(model, tx, grad_fn):
        @eqx.filter_jit
        def step(model, state, key):
            updates, state = tx.update(grad_fn(model, X, key)[1], state, eqx.filter(model, eqx.is_array))
            return eqx.apply_updates(model, updates), state

        state = tx.init(eqx.filter(model, eqx.is_array))
        for i in range(3):
            model, state = jax.block_until_ready(step(model, state, jax.random.key(i)))
        return eqx.filter(model, eqx.is_array), state

    got, want = train(eqx.filter_shard(MODEL, shardings), tx, grad_fn), train(MODEL, inner, halves)
    assert_close(got, want, atol=1e-5)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert got[1][0].mu.layers[0].layers[1].weight.sharding.spec == P("data", "model")


def test_outside_jit_a_models_numbers_stay_settings():
    tx, key = jl.shard_optimizer(optax.sgd(1.0), jl.param_shardings(MODEL, MESH, RULES)), jax.random.key(0)
    assert_close(
        jl.value_and_grad(loss, tx)(MODEL, X, key), eqx.filter_jit(eqx.filter_value_and_grad(loss))(MODEL, X, key)
    )


def test_a_callable_tree_of_rules_is_read_not_called():
    rules = jax.tree.map(lambda x: P("model") if x.ndim == 2 else P(), eqx.filter(MODEL, eqx.is_array))
    assert callable(rules)
    assert [s.spec for s in jax.tree.leaves(jl.param_shardings(MODEL, MESH, rules))] == [P("model"), P(), P("model")]


def test_a_callable_tree_of_labels_is_read_not_called():
    params = eqx.filter(MODEL, eqx.is_array)
    labels = jax.tree.map(lambda x: "matrix" if x.ndim == 2 else "frozen", params)
    groups = {"matrix": optax.adam(1e-2), "frozen": optax.set_to_zero()}
    shardings = jl.param_shardings(params, MESH, RULES)
    tx = jl.shard_optimizer(
        optax.chain(optax.clip(1.0), optax.partition(groups, labels)), shardings, over="data", min_bytes=0
    )
    plain = optax.chain(optax.clip(1.0), optax.partition(groups, lambda _: labels))
    got, want = tx.update(params, tx.init(params), params), plain.update(params, plain.init(params), params)
    assert_close(got, want)
    assert jax.tree.structure(got) == jax.tree.structure(want)
