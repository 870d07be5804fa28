"""The passes on the forward graph. What they keep and repeat is read from JAX's own derivative of their result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, mesh_of
from jax.experimental.ode import odeint
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from jaxlayout.gradients.passes.counted_loops import has_counted_loop, with_scanned_weights
from jaxlayout.gradients.passes.remat import rematerialised
from jaxlayout.gradients.passes.remat_budget import steps
from jaxlayout.graph.analysis.arithmetic import graph_flops
from jaxlayout.graph.analysis.layers import Layers, is_layer_loop
from jaxlayout.graph.analysis.live import live_values
from jaxlayout.graph.jaxpr import trace
from jaxlayout.graph.subgraphs import pruned
from jaxlayout.graph.walk import walk
from jaxlayout.layout.constraints import constraint_of

RNG = np.random.default_rng(0)
POLICIES = jax.checkpoint_policies
X = RNG.normal(size=(2, 24, 32)).astype("float32")


def stack(layers=3):
    shapes = {"qkv": (32, 96), "up": (32, 128), "down": (128, 32)}
    return {name: RNG.normal(0, 0.1, (layers, *shape)).astype("float32") for name, shape in shapes.items()}


W = stack()


def attend(q, k, v, mask=True):
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(mask, jnp.einsum("bqhd,bkhd->bhqk", q, k), -1e9)), v)


def block(x, w, attend=attend):
    x += attend(*(t.reshape(*x.shape[:2], 4, -1) for t in jnp.split(x @ w["qkv"], 3, -1))).reshape(x.shape)
    return x + jax.nn.relu(x @ w["up"]) @ w["down"]


def scanned(w, x, layer=block):
    return jnp.square(jax.lax.scan(lambda x, w: (layer(x, w), None), x, w)[0]).mean()


def unrolled(w, x, layer=block):
    return jnp.square(functools.reduce(layer, w, x)).mean()


def apart(w):
    return [jax.tree.map(lambda x, i=i: x[i], w) for i in range(len(w["up"]))]


def with_remat(loss, remat=True, **options):
    return lambda w, x: rematerialised(loss, w, x, remat=remat, **options)


def kept(loss, w, x=X):
    """The bytes of each residual that is not an argument."""
    graph, _ = trace(lambda w, x: jax.tree.leaves(jax.vjp(lambda w: loss(w, x), w)[1]), w, x)
    return [value.nbytes for value in set(graph.outputs) - set(graph.inputs)]


def gradient_graph(loss, w, x=X):
    graph, _ = trace(jax.value_and_grad(loss), w, x)
    return pruned(graph, graph.outputs)


def arithmetic(loss, w, x=X):
    return graph_flops(gradient_graph(loss, w, x), heavy_only=True)


def assert_same_gradient(ours, plain, w, x=X):
    assert_close(*(jax.jit(jax.value_and_grad(loss))(w, x) for loss in (ours, plain)), atol=1e-5)


def steps_of(loss, w, x=X, **options):
    graph, _ = trace(loss, w, x)
    return steps(graph, graph.inputs[:-1], **options)


def test_equal_layers_are_twins():
    def loss(w, head, x):
        return (block(functools.reduce(block, w, x * 2) * 3, w[0]) @ head).sum()

    graph, _ = trace(loss, apart(stack(4)), W["up"][0], X)
    layers = list(Layers.of_loss(graph, graph.inputs[:-1]))
    assert [len(layer.products) for layer in layers] == [5, 5, 5, 5, 5, 1]
    assert [layers.index(layer.twin) for layer in layers] == [0, 1, 1, 1, 4, 5]
    assert [layer.is_output for layer in layers] == [False] * 5 + [True]


def test_equal_layers_are_traced_once():
    graph, _ = trace(with_remat(unrolled), apart(stack(6)), X)
    traces = [op.params["jaxpr"] for op in graph.ops if op.bodies]
    assert len(traces) == 6 and len(set(map(id, traces))) <= 2


@pytest.mark.parametrize("kind", [jax.custom_jvp, jax.custom_vjp])
def test_layers_that_differ_only_in_a_derivative(kind):
    def loss(w, x):
        for i, own in enumerate(w):
            same = kind(jnp.sin)
            if kind is jax.custom_jvp:
                same.defjvps(lambda dx, y, x, i=i: dx * i)
            else:
                same.defvjp(lambda x: (jnp.sin(x), None), lambda _, dy, i=i: (dy * i,))
            x = x + same(x @ own["up"]) @ own["down"]
        return x.mean()

    assert_same_gradient(with_remat(loss), loss, apart(stack(4)))


@pytest.mark.parametrize("form", [scanned, unrolled])
@pytest.mark.parametrize("name", ["nothing_saveable", "dots_with_no_batch_dims_saveable", "dots_saveable"])
def test_a_policy_and_its_size_are_as_good_as_that_policy_by_hand(form, name):
    w, policy = W if form is scanned else apart(W), getattr(POLICIES, name)
    by_hand = functools.partial(form, layer=jax.checkpoint(block, policy=policy))
    size = sum(kept(by_hand, w)) - X.nbytes  # what the square after the last layer keeps does not count
    for remat in (policy, size):
        assert sum(kept(with_remat(form, remat), w)) <= size + X.nbytes
        assert arithmetic(with_remat(form, remat), w) <= arithmetic(by_hand, w)


@pytest.mark.parametrize("form", [scanned, unrolled])
def test_steps_say_what_is_kept_and_repeated(form):
    w = W if form is scanned else apart(W)
    found, plain = steps_of(form, w), arithmetic(form, w)
    assert len(found) >= 5 and found[-1].flops == 0
    for step in found:
        loss = with_remat(form, step.size)
        assert abs(sum(kept(loss, w)) - step.size) <= X.nbytes + 8  # the square of the last layer's result keeps that
        assert arithmetic(loss, w) == plain + step.flops
    assert_same_gradient(with_remat(form, found[2].size), form, w)
    assert [step.size for step in steps_of(form, w, share=0.25, most=2)] == [found[0].size / 4, found[-1].size / 4]
    assert not any(op.name in ("checkpoint", "remat2") for op, _ in walk(gradient_graph(with_remat(form, 10**9), w)))


@pytest.mark.parametrize("form", [scanned, unrolled])
def test_layers_go_in_groups_when_their_inputs_do_not_fit(form):
    def layer(x, w):
        return x + jnp.tanh(x @ w["up"]) @ w["down"]

    w, loss = stack(9) if form is scanned else apart(stack(9)), functools.partial(form, layer=layer)
    activations = [n for n in kept(with_remat(loss, 6 * X.nbytes), w) if n != stack(9)["up"].nbytes]
    assert sum(activations) < 5 * X.nbytes < sum(kept(with_remat(loss), w))
    assert_same_gradient(with_remat(loss, 6 * X.nbytes), loss, w)
    with pytest.warns(jl.LayoutWarning, match="remat allows 100 B, but the values between layers take at least"):
        kept(with_remat(loss, 100), w)


def test_a_kernel_is_kept_first_and_runs_once():
    @jax.custom_vjp
    def flash(q, k, v):
        return forward(q, k, v)[0]

    def forward(q, k, v):
        def kernel(q, y, sums):
            y[...], sums[...] = jnp.sin(q[...]), q[...].sum(-1)

        y, sums = pallas_call(kernel, (q, q[..., 0]), interpret=True)(q)
        return y, (q, y, sums)

    def pallas_call(kernel, like, **options):
        from jax.experimental import pallas

        return pallas.pallas_call(kernel, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in like], **options)

    flash.defvjp(forward, lambda saved, dy: (dy * saved[0] * saved[1] * saved[2][..., None], None, None))
    loss = functools.partial(scanned, layer=functools.partial(block, attend=flash))

    def runs(remat):
        live = live_values(graph := gradient_graph(with_remat(loss, remat), W))  # jax 0.10 leaves a dead copy
        return sum(op.name == "pallas_call" and not live.isdisjoint(op.outputs) for op, _ in walk(graph))

    least, size = (step.size for step in steps_of(loss, W)[:2])
    assert size - least == 3 * X.nbytes * 9 / 8 and (runs(least), runs(size)) == (2, 1)
    assert_same_gradient(with_remat(loss, size), loss, W)


def test_a_collective_is_kept_first():
    mesh = mesh_of(model=2)

    def layer(x, w):
        def mlp(x, up, down):
            return jax.lax.psum(jnp.tanh(x @ up) @ down, "model")

        specs = P(), P(None, "model"), P("model")
        return jnp.sin(jax.shard_map(mlp, mesh=mesh, in_specs=specs, out_specs=P())(x, w["up"], w["down"]))

    loss = functools.partial(scanned, layer=layer)

    def sums(remat):
        return sum(op.name.startswith("psum") for op, _ in walk(gradient_graph(with_remat(loss, remat), W)))

    assert sums(6 * X.nbytes) == sums(False) == sums(True) - 1
    assert_same_gradient(with_remat(loss, 6 * X.nbytes), loss, W)


def test_a_product_that_a_model_axis_sums_is_kept_first():
    def layer(x, w):
        return jnp.sin(jnp.tanh(jnp.tanh(x @ w["up"]) @ w["down"]) @ w["qkv"])[..., :32]

    mesh, (graph, _) = mesh_of(model=4), trace(functools.partial(scanned, layer=layer), W, X)
    _, qkv, _, _ = graph.inputs
    found = steps(graph, graph.inputs[:3], layouts={qkv: constraint_of(mesh, P(None, "model"), 3)})
    assert found[1].size - found[0].size == 3 * 3 * X.nbytes  # qkv's result, although down's saves more arithmetic
    assert found[0].flops - found[1].flops == 3 * 2 * X.size * 96 / 4


def test_only_scans():
    def loss(w, x):
        return scanned(w, block(x, apart(w)[0]))

    def by_hand(w, x):
        return scanned(w, block(x, apart(w)[0]), jax.checkpoint(block))

    assert (
        arithmetic(with_remat(loss, False, scans=True), W) == arithmetic(by_hand, W) < arithmetic(with_remat(loss), W)
    )


def test_layers_inside_a_shard_map():
    def loss(w, x):
        inner = jax.shard_map(
            lambda w, x: scanned(w, x)[None], mesh=mesh_of(data=2), in_specs=(P(), P("data")), out_specs=P("data")
        )
        return inner(w, x).mean()

    assert sum(kept(with_remat(loss), W)) < 1.1 * sum(kept(with_remat(scanned), W))
    assert steps_of(loss, W, share=0.5) == steps_of(scanned, W, share=0.5)


@pytest.mark.parametrize("form", [scanned, unrolled])
@pytest.mark.parametrize(("wrap", "remat"), [(lambda f: f, False), (lambda f: f, True), (jax.checkpoint, False)])
def test_no_large_value_is_kept(form, wrap, remat):
    x, w = RNG.normal(size=(1, 512, 32)).astype("float32"), W if form is scanned else apart(W)

    def loss(w, x):
        mask = (x[0, :, :1] > 0) == (x[0, :, 0] > 0)
        return form(w, x, wrap(functools.partial(block, attend=functools.partial(attend, mask=mask))))

    ours = with_remat(loss, remat, largest=512 * 512 - 1)
    assert max(kept(ours, w, x)) <= 512 * 512  # the last hidden layer, or the mask that JAX hoists out of a scan
    if remat:
        assert_same_gradient(ours, loss, w, x)


def test_large_logits_are_not_recomputed():
    def loss(w, x):
        return jax.nn.logsumexp(jnp.tanh(x @ w[:, :32]) @ w, -1).mean()

    w = np.ones((32, 1000), "float32")
    assert arithmetic(with_remat(loss, False, largest=X.nbytes), w) == arithmetic(loss, w)


def thin(x, w):
    return jnp.tanh(x @ w["qkv"][:, :32])


def picked(w, i):
    return jax.tree.map(lambda x: x[i], w)


LOOPS = {
    "fori_loop": lambda w, x: jax.lax.fori_loop(0, 3, lambda i, x: thin(x, picked(w, i)), x),
    "part": lambda w, x: jax.lax.fori_loop(1, 3, lambda i, x: thin(x, picked(w, i)) * i, x),
    "backwards": lambda w, x: jax.lax.fori_loop(0, 3, lambda i, x: thin(x, picked(w, -1 - i)), x),
    "checkpoint": lambda w, x: jax.lax.fori_loop(0, 3, jax.checkpoint(lambda i, x: thin(x, picked(w, i))), x),
    "arange": lambda w, x: jax.lax.scan(lambda x, i: (thin(x, picked(w, i)), None), x, jnp.arange(3))[0],
    "reverse": lambda w, x: jax.lax.scan(
        lambda c, _: ((thin(c[0], picked(w, c[1])), c[1] + 1), None), (x, 0), length=3, reverse=True
    )[0][0],
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_that_indexes_its_weights_becomes_a_scan_over_them(name):
    def loss(w, x):
        return LOOPS[name](w, x).mean()

    graph = with_scanned_weights(trace(loss, W, X)[0])
    assert any(map(is_layer_loop, graph.ops)) and not any(op.name == "dynamic_slice" for op, _ in walk(graph))
    assert has_counted_loop(gradient_graph(loss, W))
    assert_same_gradient(with_remat(loss, False), loss, W)


@pytest.mark.parametrize("index", [lambda i: i + 1, lambda i: i * i - i, lambda i: i * 0])
def test_a_loop_whose_indices_clamp_or_repeat_stays(index):
    graph, _ = trace(lambda w, x: jax.lax.fori_loop(0, 3, lambda i, x: thin(x, picked(w, index(i))), x), W, X)
    assert with_scanned_weights(graph) is graph


@pytest.mark.parametrize(("remat", "is_scanned"), [(True, False), (7 * X.nbytes, True)])
def test_values_that_are_not_floats(remat, is_scanned):
    table, order = np.arange(32) % 3 > 0, np.arange(32)[::-1]

    def layer(carry, w):
        x, key, count, seen = carry
        key, own = jax.random.split(key)
        h = jnp.tanh(x[..., order] @ w["up"]) * jax.random.bernoulli(own, 0.5, (128,))
        x = jnp.where(table & seen, x, x + h @ w["down"]) + count
        return (x, key, count + (x > 9).sum(), x > 0), x.argmax(-1)

    def loss(w, x):
        carry = x, jax.random.key(1), jnp.int32(0), x > 1
        carry = jax.lax.scan(layer, carry, w)[0] if is_scanned else functools.reduce(lambda *a: layer(*a)[0], w, carry)
        y = carry[0] @ jnp.ones((32, 4))
        total = jax.new_ref(jnp.zeros(()))
        total[...] += y.mean()
        return total[...]

    assert_same_gradient(with_remat(loss, remat), loss, W if is_scanned else apart(W))


def test_a_custom_derivative_that_indexes_a_constant():
    def loss(w, x):
        return odeint(lambda y, t, w: jnp.tanh(y @ w), x, jnp.array([0.0, 1.0]), w, rtol=1e-5, atol=1e-5)[-1].mean()

    assert_same_gradient(with_remat(loss), loss, W["up"][0, :, :32])


def test_a_custom_derivative_that_closes_over_a_traced_array():
    def loss(w, x):
        mask, same = x > 0, jax.custom_vjp(lambda y: y)
        same.defvjp(lambda y: (y, None), lambda _, dy: (dy * mask,))
        return same(functools.reduce(block, w, x)).mean()

    with pytest.warns(jl.LayoutWarning, match=r"custom derivative at .*test_remat.py:\d+.* closes over a traced array"):
        assert_same_gradient(with_remat(loss), loss, apart(W)[:1])
