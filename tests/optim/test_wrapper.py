"""shard_optimizer against the same optimizer unwrapped, on one device."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, counted_compiles, mesh_of
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P
from zoo import ZOO

import jaxlayout as jl
from jaxlayout.costs.measure import Measured
from jaxlayout.errors import LayoutWarning

RNG = np.random.default_rng(0)
SHAPES = {"up": (16, 32), "down": (32, 16), "bias": (16,)}
RULES = {"up": P(None, "model"), "down": P("model"), "bias": P()}
PARAMS = {name: np.float32(RNG.normal(0, 0.3, shape)) for name, shape in SHAPES.items()}
X = np.float32(RNG.normal(size=(64, 16)))
MESH = mesh_of(data=4, model=2)
BIG = {"w": jax.ShapeDtypeStruct((1024, 1024), "float32")}


def loss(p):
    return (jnp.tanh(X @ p["up"]) ** 2).mean() + jnp.cos(X @ p["down"].T).mean() + ((p["bias"] - 1) ** 2).mean()


def train(name, tx, params, steps=4):
    """The parameters and state before and after each step, and the number of compiles."""

    @jax.jit
    def step(params, state):
        value, grads = jax.value_and_grad(loss)(params.fast if name == "lookahead" else params)
        extra = {"value": value, "grad": grads, "value_fn": loss} if name != "sam" else {}
        extra |= {"sophia": {"obj_fn": loss}, "shampoo": {"decay": 0.9}}.get(name, {})
        if name in ("dpsgd", "differentially_private_aggregate"):
            grads = jax.tree.map(lambda g: jnp.stack([g, 2 * g]), grads)
        updates, state = optax.with_extra_args_support(tx).update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    history = [(params, tx.init(params))]
    with counted_compiles() as compiles:
        for _ in range(steps):
            history.append(jax.block_until_ready(step(*history[-1])))
    return history, len(compiles)


def compare(name, mesh, **options):
    start = optax.LookaheadParams.init_synced(PARAMS) if name == "lookahead" else PARAMS
    shardings = jl.param_shardings(start, mesh, RULES)
    tx = jl.shard_optimizer(ZOO[name], shardings, **({"over": "data", "min_bytes": 0} | options))
    history, compiles = train(name, tx, jax.device_put(start, shardings))
    assert compiles == 1
    expected = jax.tree.leaves((shardings, jl.state_shardings(tx, start)))
    for reached in history:
        for x, sharding in zip(jax.tree.leaves(reached), expected, strict=True):
            assert x.sharding.is_equivalent_to(sharding, x.ndim)
    return history[-1]


def unwrapped(name, tx=None):
    start = optax.LookaheadParams.init_synced(PARAMS) if name == "lookahead" else PARAMS
    return train(name, tx or ZOO[name], jax.tree.map(jnp.asarray, start))[0][-1]


REPRESENTATIVE = ("adamw", "adafactor", "lbfgs", "sm3", "lamb", "lookahead", "partition", "shampoo", "dpsgd")


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in REPRESENTATIVE else pytest.mark.slow) for n in ZOO])
def test_same_parameters_one_compile_no_drift(name):
    (params, state), (want, want_state) = compare(name, MESH), unwrapped(name)
    assert_close(params, want, atol=2e-5)
    assert jax.tree.structure(state) == jax.tree.structure(want_state)


@pytest.mark.parametrize(
    ("name", "context"), [("galore", True), ("flatten", False), ("adaptive_clip", True), ("muon", False)]
)
def test_explicit_axes(name, context):
    mesh = mesh_of(explicit=True, data=4, model=2)
    with jax.set_mesh(mesh) if context else contextlib.nullcontext():
        shardings = jl.param_shardings(PARAMS, mesh, RULES)
        tx = jl.shard_optimizer(ZOO[name], shardings, over="data", min_bytes=0)
        params, grads = jax.device_put((PARAMS, jax.tree.map(np.sin, PARAMS)), (shardings, shardings))
        eager, jitted = (
            tx.update(grads, tx.init(params), params),
            jax.jit(tx.update)(grads, jax.jit(tx.init)(params), params),
        )
    want = jax.jit(ZOO[name].update)(jax.tree.map(np.sin, PARAMS), ZOO[name].init(PARAMS), PARAMS)[0]
    for updates, state in (eager, jitted):
        assert_close(updates, want, atol=2e-5)
        assert jax.tree.map(lambda x: x.sharding, updates) == shardings
        for x, sharding in zip(jax.tree.leaves(state), jax.tree.leaves(jl.state_shardings(tx, PARAMS)), strict=True):
            assert x.sharding.is_equivalent_to(sharding, x.ndim)


@pytest.mark.parametrize(
    ("sizes", "options", "context", "shard"),
    [
        ({"data": 4, "model": 2}, {"over": ("data", "model")}, False, {"up": (4, 16), "bias": (2,)}),
        ({"data": 4, "model": 2}, {"shard_size": 2}, False, {"up": (8, 16), "down": (8, 16)}),
        ({"data": 4, "model": 2}, {"shard_size": 2}, True, {"up": (8, 16), "bias": (8,)}),
        ({"data": 4, "model": 2}, {"min_bytes": 65}, True, {"up": (4, 16), "bias": (16,)}),
        ({"data": 4, "model": 2}, {"over": None}, False, {"up": (16, 16)}),
        ({"data": 8, "model": 1}, {}, False, {"up": (2, 32)}),
        ({"data": 1, "model": 1}, {}, False, {"up": (16, 32)}),
    ],
)
def test_ways_to_shard(sizes, options, context, shard):
    if context and "shard_size" in options and jax.__version__ == "0.7.2":
        pytest.skip("under set_mesh, this version compiles again for results on a second mesh")
    mesh = mesh_of(**sizes)
    with jax.set_mesh(mesh) if context else contextlib.nullcontext():
        params, state = compare("adamw", mesh, **options)
    assert_close(params, unwrapped("adamw")[0], atol=2e-5)
    assert {name: state[0].mu[name].sharding.shard_shape(SHAPES[name]) for name in shard} == shard


@pytest.mark.parametrize(("sharded", "shape"), [(True, (4, 16)), (False, (16, 16))])
def test_accumulate_is_multisteps(sharded, shape):
    got = compare("adafactor", MESH, accumulate=3, shard_accumulators=sharded)
    want = unwrapped("adafactor", optax.MultiSteps(ZOO["adafactor"], 3).gradient_transformation())
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_close(got, want, atol=2e-5)
    assert got[1].acc_grads["up"].sharding.shard_shape((16, 32)) == shape


def compiled_update(tx, shardings):
    params = {"w": jax.ShapeDtypeStruct((1024, 1024), "float32", sharding=shardings["w"])}

    def step(grads, state, params):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step, donate_argnums=(1, 2)).lower(params, tx.init(params), params).compile()


@pytest.mark.parametrize("devices", [1, 8])
def test_accumulating_needs_no_more_temporaries_than_the_update(devices):
    shardings = jl.param_shardings(BIG, mesh_of(data=devices), P())
    once, often = (
        compiled_update(jl.shard_optimizer(optax.adam(1e-3), shardings, over="data", accumulate=k), shardings)
        for k in (1, 4)
    )
    assert often.memory_analysis().temp_size_in_bytes <= once.memory_analysis().temp_size_in_bytes + 4096
    entry = often.as_text().partition("\nENTRY")[2]
    assert "all-gather" not in entry and ("all-gather" in often.as_text()) == (devices > 1)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"shard_size": 2}])
def test_a_large_update_is_gathered_in_chunks(options):
    rows = 2**17 + 3  # 128 MiB on each device, and no dimension but the last divides
    table = np.add.outer(np.arange(rows, dtype="float32"), np.arange(512, dtype="float32") / 2)
    shardings = jl.param_shardings({"table": table}, mesh_of(data=4 if options else 2, model=2), P(None, "model"))
    tx = jl.shard_optimizer(optax.sgd(1.0), shardings, over="data", **options)
    args = jax.device_put({"table": table}, shardings), optax.sgd(1.0).init(None)
    compiled = jax.jit(tx.update).lower(*args).compile()
    assert np.array_equal(compiled(*args)[0]["table"], -table)
    moved = Measured(compiled).collectives
    assert sum(c.bytes_received for c in moved) == table.nbytes / 4
    assert max(c.bytes_received / c.count for c in moved) < table.nbytes / 16


@pytest.mark.parametrize("spec", [P(), P(None, "model")])
def test_a_large_update_is_gathered_along_a_middle_dimension(spec, monkeypatch):
    monkeypatch.setattr("jaxlayout.optim.collectives._CHUNKED_BYTES", 1024)
    stack = np.arange(3 * 128 * 129, dtype="float32").reshape(3, 128, 129)
    shardings = jl.param_shardings(stack, MESH, spec)
    tx = jl.shard_optimizer(optax.trace(0.0), shardings, over="data")
    grads = jax.device_put(stack, shardings)
    updates, state = jax.jit(tx.update)(grads, tx.init(grads))
    assert "data" in state.trace.sharding.spec[1]
    assert np.array_equal(updates, stack)


@pytest.mark.gpu
def test_the_gpu_compiler_copies_what_is_gathered_along_a_middle_dimension(monkeypatch):
    """If the peaks are equal, a plain all-gather will do."""
    whole = NamedSharding(jl.make_mesh({"data": 8}, topology="h100:8"), P())
    stack = jax.ShapeDtypeStruct((3, 4096, 2048), "float32", sharding=whole)
    tx = jl.shard_optimizer(optax.adamw(1.0), whole, over="data")

    def peak():
        def step(params, state):
            updates, state = tx.update(params, state, params)
            return optax.apply_updates(params, updates), state

        return jl.report(jax.jit(step, donate_argnums=(0, 1)), stack, tx.init(stack)).peak_bytes

    ours = peak()
    monkeypatch.setattr("jaxlayout.optim.collectives._CHUNKED_BYTES", 2**40)
    assert ours < 0.9 * peak()


def test_an_opt_shard_lies_inside_the_parameters_block():
    shardings = jl.param_shardings(BIG, MESH, P("model"))
    state = jl.state_shardings(jl.shard_optimizer(optax.trace(0.9), shardings, over="data"), BIG)
    layout = jl.TensorLayout.from_sharding(shardings["w"], (1024, 1024))
    assert jl.TensorLayout.from_sharding(state.trace["w"], (1024, 1024)) == layout.opt_shard()


def test_update_without_parameters_keeps_the_layout_whatever_the_gradients_dtype():
    params = {"w": jnp.ones((128, 128))}  # exactly min_bytes in float32
    tx = jl.shard_optimizer(optax.adam(1e-3), jl.param_shardings(params, MESH, P()), over="data")
    state = tx.init(params)
    _, after = tx.update({"w": jnp.ones((128, 128), jnp.bfloat16)}, state)
    assert after[0].mu["w"].sharding == state[0].mu["w"].sharding == NamedSharding(MESH, P("data"))


def test_abstract_meshes_need_no_devices():
    shardings = jl.param_shardings(BIG, AbstractMesh((256, 16), ("data", "model")), P(None, "model"))
    state = jl.shard_optimizer(optax.adam(1e-3), shardings, over="data").init(BIG)
    assert state[0].nu["w"].sharding.shard_shape((1024, 1024)) == (4, 64)


def test_warns_when_nothing_divides():
    params = {"table": jax.ShapeDtypeStruct((50257, 3), "float32")}
    tx = jl.shard_optimizer(optax.adam(1e-3), jl.param_shardings(params, MESH, P()), over="data")
    with pytest.warns(LayoutWarning, match=r"divides no dimension of table \(50257, 3\)") as caught:
        jl.state_shardings(tx, params)
    assert caught[0].filename == __file__


SHARDINGS = jl.param_shardings(PARAMS, MESH, RULES)
EXPLICIT = jl.param_shardings(PARAMS, mesh_of(explicit=True, data=4, model=2), RULES)


@pytest.mark.parametrize(
    ("shardings", "options", "message"),
    [
        (SHARDINGS, {"over": "batch"}, 'no axis "batch"'),
        (SHARDINGS, {"over": ("data", "data")}, '"data" is used twice'),
        (SHARDINGS, {"over": "data", "shard_size": 3}, "shard_size=3 does not divide the 4 devices"),
        (SHARDINGS, {"accumulate": 0}, "accumulate must be at least 1"),
        (SHARDINGS | {"up": P()}, {}, "up: expected a NamedSharding"),
        (SHARDINGS | {"more": SHARDINGS["up"]}, {}, "have more, which the parameters lack"),
        ({"up": SHARDINGS["up"]}, {}, "nothing for bias, down"),
        (SHARDINGS | {"up": NamedSharding(mesh_of(a=2, b=4), P("a"))}, {}, "up is on another.*Make the mesh"),
        (EXPLICIT, {"over": "data", "shard_size": 2}, r"Make jax.make_mesh\(\(2, 2, 2\)"),
    ],
)
def test_refusals(shardings, options, message):
    with pytest.raises(jl.LayoutError, match=message):
        jl.shard_optimizer(optax.adam(1e-3), shardings, **options).init(PARAMS)


def test_update_refuses_trees_that_do_not_match():
    tx = jl.shard_optimizer(optax.adam(1e-3), SHARDINGS)
    with pytest.raises(jl.LayoutError, match="bias, down: in only one"):
        tx.update({"up": PARAMS["up"]}, tx.init(PARAMS), PARAMS)
    with pytest.raises(jl.LayoutError, match="0/count is absent"):
        tx.update(PARAMS, optax.sgd(1.0, 0.9).init(PARAMS), PARAMS)
