"""What the gradient moves and holds in each setting, read from programs compiled for CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, mesh_of
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl

WIDTH, LAYERS, COUNT = 128, 3, 4
RNG = np.random.default_rng(0)
STACK = {"up": (LAYERS, WIDTH, 2 * WIDTH), "down": (LAYERS, 2 * WIDTH, WIDTH)}
PARAMS = {name: np.float32(RNG.normal(0, 0.05, shape)) for name, shape in {"embed": (131, WIDTH), **STACK}.items()}
SIZE = sum(x.nbytes for x in PARAMS.values())


def decoder(scanned=True, checkpointed=True):
    def layer(h, weights):
        up, down = weights
        return h + (jax.nn.gelu(h.reshape(-1, WIDTH) @ up) @ down).reshape(h.shape), None

    def loss(p, tokens):
        h, run = p["embed"][tokens], jax.checkpoint(layer) if checkpointed else layer
        if scanned:
            h, _ = jax.lax.scan(run, h, (p["up"], p["down"]))
        for i in range(0 if scanned else LAYERS):
            h, _ = run(h, (p["up"][i], p["down"][i]))
        return optax.softmax_cross_entropy_with_integer_labels(h @ p["embed"].T, tokens).mean()

    return loss


def report_of(loss, sizes, spec=P("data"), rules=P(), fsdp=None, length=256, params=PARAMS, **options):  # noqa: B008
    mesh = mesh_of(**sizes)
    shardings = jl.param_shardings(params, mesh, rules, fsdp=fsdp)
    tx = jl.shard_optimizer(optax.sgd(1.0), shardings, over=tuple(jax.tree.leaves(tuple(spec))))
    grad_fn = jl.value_and_grad(loss, tx, microbatches=COUNT, batch_spec=spec, **options)
    rows = COUNT * np.prod([sizes[axis] for axis in jax.tree.leaves(spec[0])])
    tokens = jax.ShapeDtypeStruct((rows, length), "int32", sharding=NamedSharding(mesh, spec))
    return jl.report(jax.jit(grad_fn), jax.device_put(params, shardings), tokens)


def received(report, axes=None):
    return sum(c.bytes_received for c in report.collectives if axes is None or c.axes == axes)


@pytest.mark.parametrize("scanned", [True, False])
@pytest.mark.parametrize(
    ("options", "passes"),
    [
        ({"shard_accumulators": True}, COUNT),
        ({"shard_accumulators": True, "layered": True}, 1),
        ({"fsdp": "data"}, 3 * COUNT),
        ({"fsdp": "data", "layered": 2}, 3 * COUNT / 2),
        ({"fsdp": "data", "layered": True}, 3),
    ],
    ids=str,
)
def test_passes_over_the_parameters(scanned, options, passes):
    assert received(report_of(decoder(scanned), {"data": 8}, **options)) <= 1.05 * passes * SIZE * 7 / 8


def test_only_a_shard_crosses_the_replicas_and_only_once():
    report = report_of(decoder(), {"data": 2, "fsdp": 4}, P(("data", "fsdp")), fsdp="fsdp")
    assert received(report, ("data",)) == pytest.approx(SIZE / 4 / 2, rel=0.02)
    assert received(report, ("fsdp",)) <= 3 * COUNT * SIZE * 3 / 4


@pytest.mark.parametrize(
    ("sizes", "spec", "rules"),
    [({"data": 8, "fsdp": 1}, P(("data", "fsdp")), P(None, "fsdp")), ({"data": 4, "seq": 2}, P("data", "seq"), P())],
    ids=["an axis of size 1", "split sequences"],
)
def test_one_reduction(sizes, spec, rules):
    assert received(report_of(decoder(), sizes, spec, rules)) == pytest.approx(SIZE * 7 / 8, rel=0.02)


@pytest.mark.parametrize("options", [{}, {"shard_accumulators": True}, {"fsdp": "data"}], ids=str)
@pytest.mark.parametrize(("given", "sent"), [(None, "f32"), ("bfloat16", "bf16")])
def test_gradients_travel_in_the_reduce_dtype_whatever_the_arithmetic(options, given, sent):
    def loss(p, tokens):
        return decoder()(jax.tree.map(lambda x: x.astype("bfloat16"), p), tokens).astype("float32")

    shardings = jl.param_shardings(PARAMS, mesh_of(data=8), P(), fsdp=options.get("fsdp"))
    tx, sharded = jl.shard_optimizer(optax.sgd(1.0), shardings, over="data"), "shard_accumulators" in options
    grad_fn = jl.value_and_grad(loss, tx, microbatches=2, shard_accumulators=sharded, reduce_dtype=given)
    text = str(jax.make_jaxpr(grad_fn)(PARAMS, np.zeros((16, 4), "int32")))
    scattered = [line.split(":")[1].split("[")[0] for line in text.splitlines() if "= reduce_scatter" in line]
    assert scattered == [sent] * 3


def test_experts_are_reduced_once():
    params = {"experts": np.float32(RNG.normal(size=(4, 256, 256)))}

    def loss(p, tokens):
        chosen = jnp.sort(tokens.ravel() % 4)
        x = jnp.sin(chosen[:, None] * jnp.arange(256.0))
        return jnp.tanh(jax.lax.ragged_dot(x, p["experts"], jnp.bincount(chosen, length=4))).mean()

    report = report_of(loss, {"data": 8}, params=params, length=4)
    assert received(report) == pytest.approx(params["experts"].nbytes * 7 / 8, rel=0.05)


def test_experts_stay_where_the_loss_sends_their_tokens():
    params, mesh = {"experts": np.zeros((8, 256, 256), "float32")}, mesh_of(data=8)

    def loss(p, tokens):
        x = jnp.sin(tokens[..., None] * jnp.arange(256.0))
        sent = jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(None, "data")))
        return jnp.tanh(jnp.einsum("bed,edf->bef", sent, p["experts"])).mean()

    assert received(report_of(loss, {"data": 8}, rules=P("data"), params=params, length=8)) < 256 * 256 * 4


def test_frozen_weights_are_gathered_once_for_all_microbatches():
    mesh, adapter = mesh_of(data=8), {"scale": np.ones(WIDTH, "float32")}
    frozen = jax.device_put(PARAMS, jl.param_shardings(PARAMS, mesh, P(), fsdp="data"))

    def loss(p, tokens, frozen):
        return decoder()(frozen | {"embed": frozen["embed"] * p["scale"]}, tokens)

    tx = jl.shard_optimizer(optax.sgd(1.0), jl.param_shardings(adapter, mesh, P()))
    grad_fn = jax.jit(jl.value_and_grad(loss, tx, microbatches=COUNT, layered=True))
    tokens = jax.device_put(RNG.integers(0, 131, (32, 64)), NamedSharding(mesh, P("data")))
    gathers = [c for c in jl.report(grad_fn, adapter, tokens, frozen).collectives if c.kind == "all-gather"]
    assert sum(c.bytes_received for c in gathers if "256" in c.shape) <= 2 * SIZE * 7 / 8
    assert_close(grad_fn(adapter, tokens, frozen), jax.jit(jax.value_and_grad(loss))(adapter, tokens, PARAMS))


@pytest.mark.parametrize("scanned", [True, False])
def test_remat_is_as_good_as_a_checkpoint_round_each_layer(scanned):
    found = report_of(decoder(scanned, checkpointed=False), {"data": 1}, length=2048, remat=True)
    by_hand = report_of(decoder(scanned), {"data": 1}, length=2048)
    assert found.peak_bytes <= 1.1 * by_hand.peak_bytes
    assert found.flops <= 1.05 * by_hand.flops


def trace_layered(loss, *state):
    shardings = jl.param_shardings(PARAMS, mesh_of(data=8), P(), fsdp="data")
    tx = jl.shard_optimizer(optax.sgd(1.0), shardings)
    grad_fn = jl.value_and_grad(loss, tx, microbatches=2, layered=True, has_state=bool(state))
    jax.eval_shape(grad_fn, PARAMS, np.zeros((16, 4), "int32"), *state)


def test_layered_without_remat_warns():
    with pytest.warns(jl.LayoutWarning, match="Pass remat=True"):
        trace_layered(decoder(checkpointed=False))


def test_a_state_that_forbids_the_layered_order_is_named():
    def loss(p, tokens, last):
        value = decoder()(p | {"embed": p["embed"] * last}, tokens)
        return value, value

    with pytest.warns(jl.LayoutWarning, match=r"layered cannot reorder the work at .*test_traffic.py:\d+"):
        trace_layered(loss, np.float32(1))


def test_a_constraint_that_drops_a_data_axis_warns():
    sizes = {"data": 2, "fsdp": 4}

    def loss(p, tokens):
        h = jax.lax.with_sharding_constraint(p["embed"][tokens], NamedSharding(mesh_of(**sizes), P("data")))
        return jnp.tanh(h @ p["up"][0]).mean()

    with pytest.warns(jl.LayoutWarning, match=r"because of sharding_constraint at .*test_traffic.py:\d+"):
        report_of(loss, sizes, P(("data", "fsdp")))


def test_layered_is_silent_where_the_order_stays():
    plain, layered = (report_of(decoder(checkpointed=False), {"data": 8}, layered=flag) for flag in (False, True))
    assert layered.peak_bytes == plain.peak_bytes


def test_remat_names_the_effect_that_stops_it():
    def loss(p, tokens):
        def layer(h, w):
            jax.debug.print("{}", h.sum())
            return jnp.tanh(h @ w @ w.T), None

        return jax.lax.scan(layer, p["embed"][tokens], p["up"])[0].mean()

    with pytest.warns(jl.LayoutWarning, match=r"remat leaves a layer.*test_traffic.py:\d+"):
        report_of(loss, {"data": 8}, remat=True)


def test_the_obstacle_is_the_step_that_needs_the_sum():
    def loss(p, tokens):
        return (p["embed"][tokens] @ p["up"][0].astype("float8_e4m3fn").astype("float32")).mean()

    with pytest.warns(jl.LayoutWarning, match="because of convert_element_type at"):
        report_of(loss, {"data": 8})


def test_layers_in_a_fori_loop_are_reduced_one_by_one():
    def loss(p, tokens):
        def layer(i, h):
            return h + jax.nn.gelu(h @ p["up"][i]) @ p["down"][i]

        return jnp.square(jax.lax.fori_loop(0, LAYERS, layer, p["embed"][tokens])).mean()

    found = report_of(loss, {"data": 8}, fsdp="data", layered=True, remat=True)
    assert received(found) <= 3 * SIZE * 7 / 8 * 1.01
    found = report_of(loss, {"data": 8}, fsdp="data")
    assert received(found) <= 3 * COUNT * SIZE * 7 / 8 * 1.01


@pytest.mark.parametrize(
    ("sizes", "vocabulary", "dtype"),
    [({"data": 8}, 4096, "float32"), ({"data": 8}, 4099, "bfloat16"), ({"replica": 2, "data": 4}, 4096, "bfloat16")],
    ids=["by entry", "by width", "replicas"],
)
def test_an_embedding_and_its_gradient_stay_split(sizes, vocabulary, dtype):
    def loss(p, tokens):
        return jnp.square(jnp.tanh(p[tokens].astype(dtype).astype("float32"))).mean()

    mesh, table = mesh_of(**sizes), np.float32(RNG.normal(size=(vocabulary, 64)))
    sharding, spec = jl.param_shardings(table, mesh, P(), fsdp="data"), P(tuple(sizes))
    grad_fn = jax.jit(
        jl.value_and_grad(loss, jl.shard_optimizer(optax.sgd(1.0), sharding), microbatches=2, batch_spec=spec)
    )
    args = jax.device_put((table, RNG.integers(-5, 60, (16, 8)) * 67), (sharding, NamedSharding(mesh, spec)))
    assert received(jl.report(grad_fn, *args), ("data",)) < table.nbytes / 8
    assert_close(grad_fn(*args), jax.jit(jax.value_and_grad(loss))(table, np.asarray(args[1])))


def test_a_size_for_remat_is_one_devices_for_all_the_microbatches_that_it_holds():
    def flops(size, sizes, **options):
        rules = {"embed": P(), "up": P(None, None, "model"), "down": P(None, "model")} if "model" in sizes else P()
        return report_of(decoder(checkpointed=False), sizes, rules=rules, length=64, remat=size, **options).flops

    stream = LAYERS * 64 * WIDTH * 4  # the hidden values take twice as much, or as much on a model axis of two
    sizes = {"data": 2, "model": 2}
    assert flops(2 * stream, sizes) < 0.95 * flops(2 * stream, sizes, fsdp="data", layered=2)
