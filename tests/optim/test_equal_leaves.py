"""State that is worked out on a sample of the layers lies where a trace of all of them puts it."""

import warnings

import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import mesh_of
from jax.sharding import PartitionSpec as P
from zoo import ZOO

import jaxlayout as jl
from jaxlayout.optim import state
from jaxlayout.optim.parameters import ParamLayouts
from jaxlayout.optim.wrapper import wrapper_of

LAYERS = 5
LAYER = {"w": jax.ShapeDtypeStruct((16, 16), "float32"), "bias": jax.ShapeDtypeStruct((16,), "float32")}
PARAMS = {"embed": jax.ShapeDtypeStruct((32, 16), "float32"), "layers": [LAYER] * LAYERS}
SHARDINGS = jl.param_shardings(PARAMS, mesh_of(a=2, b=4), {"w|embed": P("a", "b"), "bias": P("b")})
ADAM, ADAFACTOR = optax.adam(0.1), ZOO["adafactor"]


def by_layer(choose):
    return lambda tree: jax.tree.map_with_path(lambda path, _: choose(path[1].idx if len(path) > 1 else 0), tree)


def by_position(choose):
    return lambda tree: jax.tree.unflatten(jax.tree.structure(tree), map(choose, range(len(jax.tree.leaves(tree)))))


def keeping(what):
    """State of the parameters' own shapes, which holds ``what(gradients)``."""
    return optax.GradientTransformation(optax.tree.zeros_like, lambda grads, _, params=None: (grads, what(grads)))


def late_layers_transposed(grads):
    return jax.tree.map(lambda g, late: g.T if late else g, grads, by_layer(lambda i: i > 2)(grads))


OPTIMIZERS = {
    "adafactor": ADAFACTOR,
    "a tree as mask": optax.masked(ADAM, by_layer(lambda i: i != 2)(PARAMS)),
    "a partition by path": optax.partition({"x": ADAM, "y": ADAFACTOR}, by_layer(lambda i: "xxyxx"[i])),
    "a mask by position": optax.masked(ADAM, by_position(lambda i: i < 9)),
    "flatten": ZOO["flatten"],
    "lists that name no parameter": ZOO["shampoo"],
    "a tree of rates": keeping(lambda grads: jax.tree.map(jnp.multiply, grads, by_layer(float)(PARAMS))),
    "one layer by name": keeping(lambda grads: jax.tree.map(lambda g: g + grads["layers"][2]["w"].sum(), grads)),
    "the same state, used otherwise": keeping(late_layers_transposed),
}
OTHERS = ("lbfgs", "sm3", "muon", "galore", "dpsgd", "multi_steps", "partition", "inject_hyperparams", "mechanize")


@pytest.mark.parametrize(
    "tx",
    [*OPTIMIZERS.values(), *(pytest.param(ZOO[name], marks=pytest.mark.slow) for name in OTHERS)],
    ids=[*OPTIMIZERS, *OTHERS],
)
def test_a_sample_gives_what_the_whole_tree_gives(tx, monkeypatch):
    def observed():
        with warnings.catch_warnings(record=True, action="always") as said:
            found = jl.state_shardings(tx, PARAMS, SHARDINGS)
        return found, [str(each.message) for each in said if each.category is jl.LayoutWarning]

    whole = observed()
    monkeypatch.setattr(state, "_SAMPLED_FROM", 1)
    assert observed() == whole


def test_the_update_sees_two_of_many_layers():
    seen, params = [], [LAYER] * 100

    def update(grads, *args):
        seen.append(len(jax.tree.leaves(grads)))
        return ADAFACTOR.update(grads, *args)

    shardings = jl.param_shardings(params, mesh_of(a=2, b=4), {"w": P("a", "b"), "bias": P("b")})
    found = jl.state_shardings(optax.GradientTransformation(ADAFACTOR.init, update), params, shardings)[0]
    assert seen == [4]
    assert {found.v_row[50]["w"].spec, found.v_col[50]["w"].spec} == {P("a"), P("b")}
    assert found.v[50]["bias"].spec == P("b")


def test_other_layouts_need_no_second_trace():
    calls = []
    tx = keeping(lambda grads: calls.append(1) or jax.tree.map(jnp.transpose, grads))
    first, second = (jl.param_shardings(LAYER, mesh_of(a=2, b=4), P(axis)) for axis in "ab")
    wrapper = wrapper_of(jl.shard_optimizer(tx, first))
    assert wrapper.shardings_for(LAYER).of_state[1].spec == P(None, "a")
    assert wrapper.with_layouts(ParamLayouts(second)).shardings_for(LAYER).of_state[1].spec == P(None, "b")
    assert len(calls) == 1
