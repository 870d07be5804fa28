"""``whole_batch`` and ``tile``: the loops that they make, and what those cost once compiled."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, mesh_of
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from jaxlayout.gradients.api import forward
from jaxlayout.graph.jaxpr import trace
from jaxlayout.graph.randomness import part_of_draw

RNG = np.random.default_rng(0)
PARAMS = {"up": RNG.normal(0, 0.1, (2, 32, 512)), "down": RNG.normal(0, 0.05, (2, 512, 32))}
PARAMS, X = jax.tree.map(np.float32, (PARAMS, RNG.normal(size=(32, 16, 32))))
ONE_PASS = sum(x.nbytes for x in PARAMS.values()) * 3 / 4


def tower(params, x, between=lambda x: x):
    return jax.lax.scan(lambda x, w: (x + jnp.tanh(between(x) @ w["up"]) @ w["down"], None), x, params)[0]


def errors(params, x):
    return jnp.square(tower(params, x)).mean(2)


def gradient(loss, params=PARAMS, fsdp=None, **options):
    mesh = mesh_of(data=4)
    shardings = jl.param_shardings(params, mesh, P(), fsdp=fsdp)
    return jl.value_and_grad(loss, jl.shard_optimizer(optax.sgd(0.1), shardings, over="data"), **options), shardings


def checked(loss, x=X, **options):
    """The report of a gradient that equals plain JAX's."""
    fn, shardings = gradient(loss, **options)
    args = jax.device_put(PARAMS, shardings), jax.device_put(x, NamedSharding(shardings["up"].mesh, P("data")))
    compiled = jax.jit(fn).lower(*args).compile()
    assert_close(compiled(*args), jax.jit(jax.value_and_grad(loss))(PARAMS, x), rtol=1e-3, atol=1e-5)
    return jl.report(compiled)


def checked_rows(loss, rows, **options):
    """The same with ``whole_batch``, for a number of rows that the devices need not divide."""
    compiled = jax.jit(gradient(loss, whole_batch=True, **options)[0]).lower(PARAMS, X[:rows]).compile()
    assert_close(compiled(PARAMS, X[:rows]), jax.jit(jax.value_and_grad(loss))(PARAMS, X[:rows]), rtol=1e-3, atol=1e-4)
    return jl.report(compiled)


@functools.cache
def plain_mean():
    return checked(lambda params, x: errors(params, x).mean(), microbatches=4)


def token_mean(params, x):
    mask = x[..., 0] > 0
    return (errors(params, x) * mask).sum() / mask.sum()


def contrastive(params, x):
    rows = tower(params, x).mean(1)
    return optax.softmax_cross_entropy_with_integer_labels(rows @ rows.T / 8, jnp.arange(len(x))[::-1]).mean()


# Each loss, with the most arithmetic that it may take beside a plain mean.
LOSSES = {
    "a mean": (lambda params, x: errors(params, x).mean(), 1.01),
    "a token mean": (token_mean, 1.01),
    "a root of a mean": (lambda p, x: jnp.sqrt(errors(p, x).mean()) + jnp.square(p["up"]).sum() / 100, 1.01),
    "pairs of neighbours": (lambda p, x: jax.nn.log_softmax(errors(p, x).mean(1).reshape(-1, 2))[:, 0].mean(), 1.01),
    "two halves": (lambda p, x: jax.nn.softplus(jnp.subtract(*jnp.split(errors(p, x).mean(1), 2))).mean(), 1.01),
    "contrast": (contrastive, 1.35),
    "batch statistics in a scan": (
        lambda params, x: jnp.square(tower(params, x, lambda x: jax.nn.standardize(x, (0, 1))) - 1).mean(),
        1.35,
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_one_reduction_and_no_needless_recomputation(name):
    loss, arithmetic = LOSSES[name]
    found = checked(loss, microbatches=4, whole_batch=True)
    assert found.flops <= arithmetic * plain_mean().flops
    assert found.bytes_received <= 1.05 * ONE_PASS


def test_layered_fsdp_gathers_once_in_each_direction():
    found = checked(token_mean, microbatches=4, whole_batch=True, fsdp="data", layered=True, remat=True)
    assert found.bytes_received <= 3.01 * ONE_PASS


def test_the_loss_is_traced_on_the_whole_batch_alone():
    shapes = set()

    def loss(params, x):
        shapes.add(x.shape)
        return errors(params, x).mean(1).squeeze().mean()

    jax.eval_shape(gradient(loss, microbatches=8, whole_batch=True, remat=True)[0], PARAMS, X[:29])
    assert shapes == {(29, 16, 32)}


def test_rows_that_do_not_divide_are_still_shared_among_the_devices():
    fn, shardings = gradient(token_mean, whole_batch=True)
    found = jl.report(fn, jax.device_put(PARAMS, shardings), X[:31])
    assert found.flops <= 1.02 * plain_mean().flops


def test_a_loss_that_cannot_be_cut_runs_whole_and_names_the_line(capsys):
    def loss(params, x):
        return jnp.square(tower(params, x, lambda x: (jax.debug.print("layer {}", x.max()), x)[1])).mean()

    with pytest.warns(jl.LayoutWarning, match=r"whole batch at once, because scan at .*test_whole_batch\.py:\d+"):
        got = jax.block_until_ready(gradient(loss, microbatches=4, whole_batch=True)[0](PARAMS, X))
    jax.effects_barrier()
    assert capsys.readouterr().out.count("layer") == 2
    assert_close(got, jax.value_and_grad(loss)(PARAMS, X), atol=1e-5)


def test_an_nnx_model_gets_plain_jaxs_dropout_and_statistics():
    def create():
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(32, 256, rngs=rngs), nnx.BatchNorm(256, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        return nnx.Sequential(*layers, nnx.tanh, nnx.Linear(256, 1, rngs=rngs))

    def loss(model, x):
        return jnp.square(model(x)).mean()

    ours, plain = create(), create()
    fn, _ = gradient(
        loss, nnx.state(ours, nnx.Param), "data", microbatches=4, whole_batch=True, layered=True, remat=True
    )
    assert_close(fn(ours, X), nnx.jit(nnx.value_and_grad(loss))(plain, X), atol=1e-5)
    assert_close(*(nnx.state(model, (nnx.BatchStat, nnx.RngCount)) for model in (ours, plain)), atol=1e-6)


def test_an_equinox_model_with_batch_statistics():
    def create():
        return eqx.nn.Sequential(
            [eqx.nn.Linear(32, 64, key=jax.random.key(0)), eqx.nn.BatchNorm(64, "rows", mode="batch")]
        )

    def loss(model, x, state):
        y, state = jax.vmap(model, (0, None), (0, None), "rows")(x, state)
        return jnp.sin(y).mean(), state

    model, state = eqx.nn.make_with_state(create)()
    fn, _ = gradient(loss, eqx.filter(model, eqx.is_array), microbatches=4, whole_batch=True, has_state=True)
    want = eqx.filter_jit(eqx.filter_value_and_grad(loss, has_aux=True))(model, X[:, 0], state)
    assert_close(fn(model, X[:, 0], state), want, atol=1e-5)


def test_a_forward_pass_alone_takes_no_gradients_arithmetic():
    shardings = jl.param_shardings(PARAMS, mesh_of(data=4), P(), fsdp="data")
    fn = forward(errors, jl.shard_optimizer(optax.sgd(0.1), shardings), microbatches=4, layered=True)
    params = jax.device_put(PARAMS, shardings)
    assert_close(jax.jit(fn)(params, X[:13]), errors(PARAMS, X[:13]))
    assert jl.report(fn, params, X).flops < 0.4 * plain_mean().flops


@pytest.mark.parametrize("dtype", ["uint8", "uint32"])
def test_part_of_a_draw(dtype):
    keys, positions = jax.random.split(jax.random.key(3)), jnp.array([1, 4, 5])
    draw = jax.vmap(lambda key: jax.random.bits(key, (3, 6, 5), dtype))
    (op,) = (op for op in trace(draw, keys)[0].ops if op.name == "random_bits")
    np.testing.assert_array_equal(part_of_draw(op, keys, 2, positions), draw(keys)[:, :, positions])


def test_part_of_a_draw_of_over_four_billion_numbers():
    key, shape, row = jax.random.key(3), (2**31 - 1, 3, 1001), 2**31 - 5
    (op,) = (op for op in trace(lambda key: jax.random.bits(key, shape), key)[0].ops if op.name == "random_bits")
    flat = row * 3003 + np.arange(3003, dtype="uint64")
    counts = np.stack([flat >> np.uint64(32), flat % np.uint64(2**32)]).astype("uint32")
    want = np.bitwise_xor(*jax.extend.random.threefry_2x32(jax.random.key_data(key), counts))
    np.testing.assert_array_equal(part_of_draw(op, key, 0, jnp.array([row])).ravel(), want)


def logits(params, x):
    scores = x @ params["up"][0]
    return optax.softmax_cross_entropy_with_integer_labels(scores, x.argmax(2)).mean()


def attention(params, x):
    def layer(x, w):
        q, k, v = jnp.split((x @ w["up"][:, :96]).reshape(*x.shape[:2], 4, 24), 3, -1)
        return x + jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape), None

    return jnp.square(jax.lax.scan(layer, x, params)[0]).mean()


@pytest.mark.parametrize(("loss", "arithmetic"), [(logits, 1.1), (attention, 1.35)], ids=["logits", "attention"])
def test_tiles_save_memory_and_add_no_collective(loss, arithmetic):
    x = np.float32(np.random.default_rng(1).normal(size=(4, 509, 32)))
    whole, tiled = checked(loss, x), checked(loss, x, tile="130 kB")
    assert tiled.peak_bytes < 0.5 * whole.peak_bytes and tiled.flops < arithmetic * whole.flops
    assert tiled.bytes_received == whole.bytes_received


def test_tiles_of_a_split_sequence_move_nothing_inside_their_loop():
    mesh, x = mesh_of(data=1, seq=4), np.float32(np.random.default_rng(1).normal(size=(1, 512, 32)))
    tx = jl.shard_optimizer(optax.sgd(0.1), jl.param_shardings(PARAMS, mesh, P()))
    args = PARAMS, jax.device_put(x, NamedSharding(mesh, P("data", "seq")))
    steps = [jl.value_and_grad(attention, tx, tile=size, batch_spec=P("data", "seq")) for size in (None, "130 kB")]
    whole, tiled = (jax.jit(step).lower(*args).compile() for step in steps)
    assert_close(tiled(*args), jax.jit(jax.value_and_grad(attention))(PARAMS, x), atol=1e-5)
    whole, tiled = jl.report(whole), jl.report(tiled)
    assert tiled.flops < 1.35 * whole.flops and tiled.peak_bytes < 0.6 * whole.peak_bytes
    assert max(collective.count for collective in tiled.collectives) <= 2  # once for each layer


def test_layered_holds_no_tile_for_all_microbatches():
    x, options = (
        np.zeros((16, 509, 32), "float32"),
        {"microbatches": 4, "fsdp": "data", "remat": True, "tile": "130 kB"},
    )
    usual, layered = (checked(attention, x, layered=each, **options) for each in (False, True))
    assert layered.peak_bytes - usual.peak_bytes < 8 * x.nbytes / 4  # the values between two layers, and cotangents


def test_a_value_that_no_dimension_cuts_is_named():
    def loss(params, x):
        return jnp.sort(x @ params["up"][0], axis=None)[::7].mean()

    with pytest.warns(jl.LayoutWarning, match=r"leaves \w+\[[\d, ]+\] at .*test_whole_batch\.py:\d+"):
        jax.eval_shape(gradient(loss, tile=10_000)[0], PARAMS, X)


@pytest.mark.parametrize("options", [{"tile": "large"}, {"tile": 0}, {"tile": True}, {"remat": "yes"}], ids=str)
def test_bad_sizes(options):
    with pytest.raises(jl.LayoutError, match=f"{next(iter(options))} must be .* such as"):
        gradient(token_mean, **options)


def test_an_unused_value_does_not_keep_logits_whole():
    def loss(params, x):
        scores = x @ params["up"][0]
        jnp.sort(scores.ravel())
        return jax.nn.logsumexp(scores, 2).mean()

    x = np.float32(np.random.default_rng(1).normal(size=(4, 509, 32)))
    assert checked(loss, x, tile="130 kB").peak_bytes < 0.5 * checked(loss, x).peak_bytes


def spread(logits):
    return jnp.square(jax.nn.logsumexp(logits, -1)).mean()


SLICED = {
    "the shift": lambda x, w: spread((x @ w)[:, :-1]),
    "after a softmax": lambda x, w: spread(2 * jax.nn.log_softmax(30 * jnp.tanh(x @ w))[:, 7:-1]),
    "twice, and with padded words": lambda x, w: spread((x @ w)[:, :-1][:, 9:, :500]),
    "flattened": lambda x, w: spread((x.reshape(-1, 32) @ w).reshape(4, -1, 512)[:, :-1]),
    "also read whole": lambda x, w: spread((logits := x @ w)[:, :-1]) + spread(logits[:, 2:]) + spread(logits),
}


@pytest.mark.parametrize("name", SLICED)
def test_logits_are_tiled_through_a_slice(name):
    def loss(params, x):
        return SLICED[name](x, params["up"][0])

    x = np.float32(np.random.default_rng(1).normal(size=(4, 1021, 32)))
    assert checked(loss, x, tile="130 kB").peak_bytes < 0.5 * checked(loss, x).peak_bytes


@pytest.mark.parametrize("options", [{}, {"fsdp": "data", "remat": True}], ids=str)
def test_a_learned_bias_for_each_pair_of_positions_is_tiled(options):
    def loss(params, x):
        positions = jnp.arange(x.shape[1])
        bias = params["down"][0, jnp.clip(positions[:, None] - positions, -8, 8) + 8, 0]

        def layer(x, w):
            return x + jax.nn.softmax(x @ w["up"][:, :32] @ x.mT / 8 + bias) @ x, None

        return jnp.square(jax.lax.scan(layer, x, params)[0]).mean()

    x = np.float32(np.random.default_rng(1).normal(size=(4, 1021, 32)))
    assert checked(loss, x, tile="130 kB", **options).peak_bytes < 1021 * 1021 * 4  # less than the bias alone


@pytest.mark.parametrize("rows", [32, 29])
def test_rows_stay_apart_in_a_loop_that_each_row_ends_for_itself(rows):
    def loss(params, x):
        def shrunk(row):
            return jax.lax.while_loop(lambda c: jnp.abs(c[1]).max() > 2, lambda c: (c[0] + 1, 0.9 * c[1]), (0, row))

        trips, y = jax.vmap(shrunk)(jax.lax.stop_gradient(tower(params, x)))
        return (errors(params, y).mean(1) * trips).mean()

    cut, whole = (checked_rows(loss, rows, microbatches=count) for count in (4, 1))
    assert cut.peak_bytes < 0.7 * whole.peak_bytes


def test_a_declared_kernel_is_cut_when_the_rows_do_not_divide():
    def loss(params, x):
        return jnp.square(jl.kernel(tower, "..., ..., b t _ -> b t _")(params, x)).mean()

    cut, whole = (checked_rows(loss, 29, microbatches=count) for count in (4, 1))
    assert cut.peak_bytes < 0.7 * whole.peak_bytes


def test_padding_is_not_masked_through_a_custom_derivative():
    layer = jax.custom_vjp(jnp.matmul)
    layer.defvjp(lambda x, w: (x @ w, (x, w)), lambda xw, g: jax.vjp(jnp.matmul, *xw)[1](g + 0.01))

    def loss(params, x):
        return jnp.sin(jl.kernel(layer, "b t _, ... -> b t _")(x, params["up"][0])).mean()

    with pytest.warns(jl.LayoutWarning) as caught:
        checked_rows(loss, 29, microbatches=4)
    assert any("use a multiple of 16 rows" in str(x.message) for x in caught)
