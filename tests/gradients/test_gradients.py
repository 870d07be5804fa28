"""value_and_grad against jax.value_and_grad on each micro-batch, and its traffic in the compiled HLO."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, gradient_traffic, mean_of_microbatches, mesh_of
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from jaxlayout.errors import LayoutWarning

RULES = {"w|embed": P(None, "model"), "layers": P(None, None, "model"), ".*": P()}
SHAPES = {"w": (32, 32), "b": (32,), "embed": (11, 32), "layers": (3, 32, 32), "kernel": (3, 4, 8), "scale": ()}
RNG = np.random.default_rng(0)
PARAMS = {name: np.float32(RNG.normal(0, 0.2, shape)) for name, shape in SHAPES.items()}
X = np.float32(RNG.normal(size=(32, 32)))  # as many rows as columns, so that sizes cannot tell which is the batch
MESH = mesh_of(data=4, model=2)


def hidden(p, x):
    return jnp.tanh(x @ p["w"] + p["b"])


def total(p, x):
    return hidden(p, x).sum() * p["scale"]


def masked_mean(p, x):
    keep = x[:, 0] > -0.8
    return (hidden(p, x).mean(1) * keep).sum() / keep.sum()


def batch_statistics(p, x):
    h = x @ p["w"]
    return jnp.sin((h - h.mean(0)) * (jax.lax.rsqrt(h.var(0) + 1e-3) * p["b"])).mean()


def contrastive(p, x):
    similarity = hidden(p, x) @ hidden(p, x[:, ::-1]).T * p["scale"]
    return -jnp.diag(jax.nn.log_softmax(similarity)).mean()


def constrained(p, x):
    w = jax.lax.with_sharding_constraint(p["w"], NamedSharding(MESH, P(None, "model")))
    return jnp.tanh(jax.lax.with_sharding_constraint(x @ w, NamedSharding(MESH, P("data", "model")))).mean()


def root_of_mean(p, x):
    return jnp.sqrt((hidden(p, x) ** 2).mean()) + 0.1 * (p["w"] ** 2).sum()


def tied(p, x):
    tokens = jnp.int32(jnp.abs(x[:, :5]) * 3) % 11
    logits = hidden(p, p["embed"][tokens] + p["embed"][:5]) @ p["embed"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits.reshape(-1, 11), tokens.reshape(-1)).mean()


def scanned(p, x):
    @jax.checkpoint
    def layer(h, w):
        return hidden(p, h @ w), h.mean()

    h, means = jax.lax.scan(layer, x, p["layers"], reverse=True)
    return (h**2).mean() + means.sum()


def recurrent(p, x):
    steps = x.reshape(-1, 4, 8).swapaxes(0, 1)
    h, _ = jax.lax.scan(lambda h, s: (hidden(p, h + jnp.tile(s, 4)), None), jnp.zeros(x.shape), steps)
    return h.mean()


def branched(p, x):
    return jax.lax.cond(x.sum() > 0, lambda: hidden(p, x), lambda: jnp.sin(x @ p["layers"][1])).mean()


def convolved(p, x):
    options = {"dimension_numbers": ("NWC", "WIO", "NWC"), "padding": "SAME"}
    h = jnp.tanh(jax.lax.conv_general_dilated(x.reshape(-1, 8, 4), p["kernel"], (2,), **options))
    return (jax.lax.conv_general_dilated(h, p["kernel"][:, :1], (1,), feature_group_count=8, **options) ** 2).mean()


@jax.custom_vjp
def odd_matmul(x, w):
    return x @ w


odd_matmul.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, 3 * saved[0].T @ jnp.sign(g)))


def custom_derivative(p, x):
    return jax.nn.relu(odd_matmul(hidden(p, x), p["layers"][0])).mean()


def normalised_weights(p, x):
    w = p["w"] / jnp.linalg.norm(p["w"], axis=0)
    return jnp.tanh(jax.vmap(lambda row: row @ w)(x)).mean()


def two_views(p, x):
    return jnp.prod(hidden(p, jnp.concatenate([x, -x]))[:, :2], axis=1).mean()


def gradient_penalty(p, x):
    return (jax.grad(lambda x: hidden(p, x).sum())(x) ** 2).mean()


@jax.custom_vjp
def clip_gradient(w):
    return w


clip_gradient.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -0.002, 0.002),))


def clipped(p, x):
    return jnp.tanh(x @ clip_gradient(p["w"])).mean()


def manual(p, x):
    return jax.shard_map(lambda w, x: jnp.tanh(x @ w), mesh=MESH, in_specs=(P(), P("data")), out_specs=P("data"))(
        p["w"], x
    ).mean()


def batch_minor(p, x):
    return hidden(p, jnp.stack([x, x * x, -x]).reshape(-1, 32)).std()


DEFERRED = [
    *(total, masked_mean, batch_statistics, contrastive, constrained, root_of_mean, tied, scanned, recurrent),
    *(branched, convolved, custom_derivative, normalised_weights, two_views, gradient_penalty, manual),
]


def build(loss, mesh=MESH, params=PARAMS, wrapping=None, fsdp=None, rules=RULES, **options):
    shardings = jl.param_shardings(params, mesh, rules, fsdp=fsdp)
    tx = jl.shard_optimizer(optax.adam(1e-3), shardings, **({"over": "data", "min_bytes": 0} | (wrapping or {})))
    placed = jax.device_put(params, shardings), jax.device_put(X, NamedSharding(mesh, P("data")))
    return jl.value_and_grad(loss, tx, **options), placed, tx


@pytest.mark.parametrize("loss", DEFERRED)
def test_exact_with_no_reduction_of_a_gradient_in_the_loop(loss):
    fn, args, _ = build(loss, microbatches=2)
    compiled = jax.jit(fn).lower(*args).compile()
    assert_close(compiled(*args), mean_of_microbatches(loss, PARAMS, X, 4, 2), atol=1e-5)
    if loss not in (contrastive, two_views):  # these move activations that are as large as the weights
        in_loop = [c for c in gradient_traffic(compiled) if c.count > 1]
        assert sum(c.bytes_received / c.count for c in in_loop) < (1000 if loss is batch_statistics else 50)


@pytest.mark.parametrize("loss", [clipped, batch_minor])
def test_an_obstacle_is_named_and_the_result_still_exact(loss):
    fn, args, _ = build(loss, microbatches=2)
    with pytest.warns(LayoutWarning, match=r"gradient of .*w is reduced in every micro-batch.*test_gradients.py:\d+"):
        got = jax.jit(fn)(*args)
    assert_close(got, mean_of_microbatches(loss, PARAMS, X, 4, 2), atol=1e-5)


@pytest.mark.parametrize(
    ("wrapping", "options"),
    [
        ({}, {"microbatches": 1}),
        ({}, {"microbatches": 4, "shard_accumulators": True}),
        ({"shard_size": 2}, {"microbatches": 2}),
        ({"over": ("model", "data")}, {"microbatches": 2}),
        ({"over": None}, {"microbatches": 2}),
    ],
)
def test_gradients_arrive_in_the_optimizers_layout(wrapping, options):
    def loss(p, x):
        return tied(p, x) + scanned(p, x) + masked_mean(p, x)

    fn, args, tx = build(loss, wrapping=wrapping, **options)
    got = jax.jit(fn)(*args)
    assert_close(got, mean_of_microbatches(loss, PARAMS, X, 4, options["microbatches"]), atol=1e-5)
    for name, moment in jl.state_shardings(tx, PARAMS)[0].mu.items():
        assert got[1][name].sharding.is_equivalent_to(moment, len(SHAPES[name])), name


def written_for_explicit_axes(p, x):
    h = jnp.tanh(x @ p["w"] + p["b"])
    h = jnp.dot(h, p["w"].T, out_sharding=P("data"))
    h, _ = jax.lax.scan(lambda h, w: (jax.sharding.reshard(jnp.sin(h @ w), P("data")), None), h, p["layers"])
    return (h + p["embed"].at[jnp.int32(x[:, 0] > 0)].get(out_sharding=P("data"))).mean()


def the_same_for_one_device(p, x):
    h, _ = jax.lax.scan(lambda h, w: (jnp.sin(h @ w), None), hidden(p, x) @ p["w"].T, p["layers"])
    return (h + p["embed"][jnp.int32(x[:, 0] > 0)]).mean()


@pytest.mark.parametrize("loss", [written_for_explicit_axes, the_same_for_one_device])
@pytest.mark.parametrize("context", [True, False])
def test_explicit_axes(loss, context):
    mesh = mesh_of(explicit=True, data=4, model=2)
    fn, args, _ = build(loss, mesh, microbatches=2)
    with jax.set_mesh(mesh) if context else contextlib.nullcontext():
        compiled = jax.jit(fn).lower(*args).compile()
        got = compiled(*args) if context else fn(*args)
    assert_close(got, mean_of_microbatches(the_same_for_one_device, PARAMS, X, 4, 2), atol=1e-5)
    assert all(c.count == 1 for c in gradient_traffic(compiled))


def test_convolutions_on_explicit_axes():
    fn, args, _ = build(convolved, mesh_of(explicit=True, data=4, model=2), microbatches=2)
    assert_close(fn(*args), mean_of_microbatches(convolved, PARAMS, X, 4, 2), atol=1e-5)


@pytest.mark.slow
def test_a_large_gradient_is_reduced_and_gathered_in_chunks():
    params, ids = {"embed": np.zeros((32771, 1024), "float32")}, np.array([0, 4095, 4096, 32770])
    shardings = jl.param_shardings(params, mesh_of(data=2), P())
    tx = jl.shard_optimizer(optax.sgd(1.0), shardings, over="data")
    fn = jl.value_and_grad(lambda p, ids: (p["embed"][ids] @ jnp.arange(1024.0)).sum(), tx)
    step = jax.jit(lambda p, ids: tx.update(fn(p, ids)[1], tx.init(p), p)[0]["embed"])
    assert "tensor<2x4096x512xf32>" in step.lower(params, ids).as_text()  # an eighth of the rows, in two pieces
    params["embed"][ids] = -np.arange(1024)
    assert np.array_equal(step(params, ids), params["embed"])


def test_partial_opt_sharding_under_set_mesh():
    fn, args, tx = build(tied, wrapping={"shard_size": 2}, microbatches=2)

    def step(params, state, x):
        value, grads = fn(params, x)
        updates, state = tx.update(grads, state, params)
        return (value, grads), optax.apply_updates(params, updates), state

    with jax.set_mesh(MESH):
        got, params, state = jax.jit(step)(args[0], tx.init(args[0]), args[1])
    assert_close(got, mean_of_microbatches(tied, PARAMS, X, 4, 2), atol=1e-5)
    assert [x["w"].sharding.shard_shape((32, 32)) for x in (params, state[0].mu)] == [(32, 16), (16, 16)]


def test_a_python_float_is_a_parameter():
    params = {"w": PARAMS["w"], "b": PARAMS["b"], "scale": 0.5}
    fn, _, tx = build(total, params=params, rules=P())
    assert_close(fn(params, X), jax.value_and_grad(total)(params, X), atol=1e-4)
    assert tx.init(params)[0].mu["scale"] == 0


def test_one_device():
    fn, args, _ = build(tied, mesh_of(data=1, model=1), microbatches=4)
    assert_close(fn(*args), mean_of_microbatches(tied, PARAMS, X, 1, 4))


@pytest.mark.parametrize("learned", [False, True])
def test_weighted_is_total_over_total(learned):
    def loss(p, x):
        weights = (x[:, 0] > 0) * (jnp.exp(x @ p["b"]) if learned else 1)
        return (hidden(p, x).mean(1) * weights).sum(), weights.sum()

    fn, args, _ = build(loss, microbatches=8, weighted=True)
    assert_close(jax.jit(fn)(*args), jax.value_and_grad(lambda p: jnp.divide(*loss(p, X)))(PARAMS), atol=1e-5)


@pytest.mark.parametrize("count", [1, 4])
def test_aux_is_stacked_and_keys_are_split(count):
    def loss(p, batch, key, kind, *, factor):
        assert kind == "train"
        return hidden(p, batch["x"]).mean() * factor, {"rows": batch["x"], "noise": jax.random.normal(key)}

    fn, (params, x), _ = build(loss, microbatches=count, has_aux=True)
    key = jax.random.key(1)
    (value, aux), _ = fn(params, {"x": x}, key, "train", factor=2.0)
    assert_close(value, 2 * hidden(PARAMS, X).mean())
    assert_close(aux["rows"], X.reshape(4, count, -1, 32).swapaxes(0, 1).reshape(count, -1, 32))
    assert_close(aux["noise"], jax.vmap(jax.random.normal)(jax.random.split(key, count) if count > 1 else key[None]))


def test_bfloat16_is_summed_in_float32():
    params = {"w": jnp.ones(8, jnp.bfloat16)}
    tx = jl.shard_optimizer(optax.sgd(1.0), jl.param_shardings(params, mesh_of(data=2), P()))
    _, grads = jl.value_and_grad(lambda p, x: (x @ p["w"]).mean(), tx, microbatches=1024)(
        params, jnp.ones((2048, 8), jnp.bfloat16)
    )
    assert grads["w"].dtype == jnp.bfloat16
    assert_close(np.float32(grads["w"]), np.ones(8))  # a bfloat16 sum would stall at a quarter of this


@pytest.mark.parametrize(
    ("sizes", "over", "given", "devices"),
    [
        ({"replica": 2, "data": 2, "model": 2}, "data", None, 4),
        ({"x": 4, "model": 2}, None, None, 4),
        ({"x": 2, "y": 2, "model": 2}, "y", "y", 2),
        ({"x": 2, "y": 2, "model": 2}, "y", ("x", "y"), 4),
        ({"model": 8}, None, None, 1),
    ],
)
def test_the_data_axes_under_jit(sizes, over, given, devices):
    shardings = jl.param_shardings(PARAMS, mesh_of(**sizes), RULES)
    tx = jl.shard_optimizer(optax.sgd(1.0), shardings, over=over)
    fn = jl.value_and_grad(masked_mean, tx, microbatches=2, batch_axes=given)
    got = jax.jit(fn)(jax.device_put(PARAMS, shardings), X)
    assert_close(got, mean_of_microbatches(masked_mean, PARAMS, X, devices, 2))


def test_fsdp_gathers_one_scanned_layer_at_a_time():
    params = {"layers": np.float32(RNG.normal(0, 0.1, (64, 128, 128)))}

    def loss(p, x):
        layer = jax.checkpoint(lambda h, w: (h + jnp.tanh(h @ w) / 8, None))
        return (jax.lax.scan(layer, jnp.tile(x, 4), p["layers"])[0] ** 2).mean()

    fn, args, _ = build(loss, mesh_of(data=8), params, fsdp="data", rules=P(), microbatches=2)
    compiled = jax.jit(fn).lower(*args).compile()
    assert_close(compiled(*args), mean_of_microbatches(loss, params, X, 8, 2), atol=1e-5)
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    assert held < params["layers"].nbytes / 2


def test_scanned_layers_and_embeddings_need_no_second_copy_of_their_gradient():
    params = {"layers": np.zeros((64, 64, 64), "float32"), "embed": np.zeros((4096, 64), "float32")}

    def loss(p, x):
        h = p["embed"][jnp.int32(x[:, 0])]
        return jax.lax.scan(jax.checkpoint(lambda h, w: (jnp.tanh(h @ w), None)), h, p["layers"])[0].mean()

    fn, args, _ = build(loss, mesh_of(data=8), params, rules=P(), microbatches=2)
    accumulators = sum(x.nbytes for x in params.values())
    assert jax.jit(fn).lower(*args).compile().memory_analysis().temp_size_in_bytes < 1.3 * accumulators


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        (
            X[:20],
            {"microbatches": 2},
            r'batch has 20 rows.* 2 micro-batches.* 4 devices \("data"\)\.\nUse a multiple of 8',
        ),
        (X, {"has_aux": True}, r"must return \(value, aux\)"),
        (X, {"weighted": True}, r"must return \(sum, weight\)"),
        (X, {"microbatches": 0}, "microbatches must be at least 1"),
        (X, {"batch_axes": "rows"}, 'no axis "rows"'),
        (X, {"batch_spec": P("rows")}, 'batch_spec for batch: the mesh has no axis "rows"'),
        (X[:, :31], {"batch_spec": P("data", "model")}, "batch_spec for batch: dimension 1 has size 31"),
        (X, {"batch_spec": {"x": P("data")}}, "batch_spec does not match the batch"),
        (X, {"batch_spec": P("data"), "batch_axes": "data"}, "Pass only one of them"),
        (X, {"reduce_dtype": "int32"}, "reduce_dtype must be a float"),
        (X, {"has_state": True}, "the state comes after the batch"),
        (X, {"microbatches": 4, "layered": 3}, "layered=3 does not divide microbatches=4"),
        (X, {"remat": "dots"}, "remat must be True, False, one of jax.checkpoint_policies, or a size"),
    ],
)
def test_refusals(batch, options, message):
    with pytest.raises(jl.LayoutError, match=message):
        fn, (params, _), _ = build(total, **options)
        fn(params, batch)


def test_refuses_other_parameters_and_unwrapped_optimizers():
    fn, (params, x), _ = build(total)
    with pytest.raises(jl.LayoutError, match="nothing for extra"):
        fn(params | {"extra": x}, x)
    with pytest.raises(jl.LayoutError, match="needs the result of shard_optimizer"):
        jl.value_and_grad(total, optax.adam(1e-3))
