"""Models from other fields are cut into micro-batches, exact, and receive no more than one all-reduce takes."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, gradient_traffic, mesh_of
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from jaxlayout.graph.analysis.arithmetic import graph_flops
from jaxlayout.graph.jaxpr import Graph, trace

ROWS = 16


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=(ROWS, *shape)).astype("float32")


def integers(bound, *shape):
    return np.random.default_rng(0).integers(1, bound, (ROWS, *shape))


def linen(fn, *batch):
    """A model whose one compact method is ``fn``."""

    class Model(nn.Module):
        @nn.compact
        def __call__(self, *batch):
            return fn(self, *batch)

    shapes = jax.eval_shape(Model().init, jax.random.key(0), *batch)
    return lambda params, batch: Model().apply(params, *batch).mean(), filled(shapes), batch


def equinox(make, per_row, *batch):
    shapes, static = eqx.partition(eqx.filter_eval_shape(make, jax.random.key(0)), lambda x: hasattr(x, "shape"))
    return (
        lambda params, batch: jax.vmap(lambda *row: per_row(eqx.combine(params, static), *row))(*batch).mean(),
        filled(shapes),
        batch,
    )


def filled(shapes):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(x.dtype), shapes)


def cross_entropy(logits, labels):
    return -nn.log_softmax(logits)[jnp.arange(len(labels)), labels]


def vision_transformer(self, images, labels):
    x = nn.Conv(16, (4, 4), 4)(images).reshape(len(images), -1, 16)
    x = jnp.concatenate([jnp.tile(self.param("cls", nn.initializers.zeros, (1, 1, 16)), (len(x), 1, 1)), x], 1)
    x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x))
    return cross_entropy(nn.Dense(5)(x[:, 0]), labels)


def unet(self, images):
    x = nn.GroupNorm(2)(nn.Conv(8, (3, 3))(images))
    low = nn.Conv(8, (3, 3), feature_group_count=8)(nn.max_pool(x, (2, 2), (2, 2)))
    up = nn.ConvTranspose(8, (2, 2), (2, 2))(low) + jax.image.resize(low, x.shape, "bilinear")
    return jnp.square(
        nn.Conv(3, (1, 1))(jnp.concatenate([x, up + nn.avg_pool(x, (3, 3), padding="SAME")], -1)) - images
    )


def speech(self, sound, labels):
    frames = jnp.abs(jax.scipy.signal.stft(sound, nperseg=16)[2]).mT
    x = nn.Conv(8, (3,), padding="CAUSAL", kernel_dilation=2)(frames)
    x = nn.Conv(8, (3,), feature_group_count=4, padding="CIRCULAR")(nn.glu(nn.Dense(16)(x)))
    return optax.ctc_loss(nn.Dense(5)(x), jnp.zeros(x.shape[:2]), labels, jnp.zeros(labels.shape))


def recurrent(self, x, lengths):
    both = nn.Bidirectional(nn.RNN(nn.OptimizedLSTMCell(8)), nn.RNN(nn.GRUCell(8)), return_carry=True)
    ((_, last), first), outputs = both(x, seq_lengths=lengths)
    return jnp.square(last + first).sum(-1) + jnp.square(outputs).mean((1, 2))


def state_space(self, x):
    decay = jnp.exp(
        -jnp.abs(self.param("decay", nn.initializers.ones, (8,))) + 1j * self.param("turn", nn.initializers.ones, (8,))
    )
    inputs = jax.lax.complex(nn.Dense(8)(x), nn.Dense(8)(x))
    pairs = jnp.broadcast_to(decay, inputs.shape), inputs
    _, states = jax.lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), pairs, axis=1)
    return jnp.square(nn.Dense(4)(states.real) - x)


def long_convolution(self, x):
    taps = jnp.fft.rfft(self.param("taps", nn.initializers.ones, (6, 8)), 12, axis=0)
    return jnp.square(jnp.fft.irfft(jnp.fft.rfft(nn.Dense(8)(x), 12, axis=1) * taps, axis=1)[:, :6])


def fourier_operator(self, field):
    weights = jax.lax.complex(*self.param("modes", nn.initializers.ones, (2, 3, 3, 4, 4)))
    modes = jnp.fft.rfft2(nn.Dense(4)(field), axes=(1, 2))
    mixed = jnp.zeros_like(modes).at[:, :3, :3].set(jnp.einsum("bxyi,xyio->bxyo", modes[:, :3, :3], weights))
    return jnp.square(nn.Dense(3)(nn.gelu(jnp.fft.irfft2(mixed, axes=(1, 2)))) - field)


def graph_network(self, nodes, senders, receivers):
    messages = nn.Dense(8)(jnp.take_along_axis(nodes, senders[..., None], 1))
    total = jax.vmap(lambda x, at: jax.ops.segment_sum(x, at, 6) + jax.ops.segment_max(x, at, 6).clip(0))
    return jnp.square(nn.Dense(4)(total(messages, receivers)) - nodes)


def gaussian_process(self, x):
    features = nn.Dense(4)(x)
    covariance = features @ features.mT + jnp.eye(6)
    fit = jnp.linalg.solve(covariance, x).sum((1, 2)) + jnp.linalg.slogdet(covariance)[1]
    return fit - jax.scipy.stats.multivariate_normal.logpdf(x[..., 0], jnp.zeros(6), covariance)


def point_cloud(self, points):
    x = nn.Dense(4)(points)
    _, nearest = jax.lax.top_k(x @ x.mT, 2)
    spread = jnp.linalg.eigvalsh(x.mT @ x).sum(-1)
    return jnp.square(jnp.sort(x[jnp.arange(len(x))[:, None, None], nearest], -1)).mean((1, 2, 3)) + spread


def variational(self, x):
    mean, spread = jnp.split(nn.Dense(8)(x), 2, -1)
    z = mean + jnp.exp(spread / 4) * jax.random.normal(jax.random.key(0), mean.shape)
    return jnp.square(nn.Dense(4)(z) - x) + jnp.square(mean) + jnp.exp(spread) - spread


def flow(self, x):
    mixing = self.param("mixing", nn.initializers.ones, (4, 4)) + 2 * jnp.eye(4)
    z = jax.scipy.linalg.solve_triangular(mixing, nn.Dense(4)(x[:, 0]).T).T
    return jnp.square(jnp.cumsum(z, -1)).sum(-1) - jnp.linalg.slogdet(mixing)[1]


def solved_ode(field, x):
    def step(y, _):
        return y + 0.1 * field(y + 0.05 * field(y)), None

    return jnp.square(jax.lax.scan(jax.checkpoint(lambda y, _: jax.lax.scan(step, y, length=2)), x, length=2)[0] - x)


def physics(net, x):
    return jnp.square(jnp.trace(jax.hessian(lambda x: net(x)[0])(x)) - x[0])


def attention_and_cell(layers, tokens):
    embed, attention, rotate, cell = layers
    x = rotate(jax.vmap(embed)(tokens))
    last, _ = jax.lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(8), attention(x, x, x))
    return jnp.square(last)


def text_layers(key):
    layers = eqx.nn.Embedding(9, 8, key=key), eqx.nn.MultiheadAttention(2, 8, key=key)
    return *layers, eqx.nn.RotaryPositionalEmbedding(8), eqx.nn.GRUCell(8, 8, key=key)


def image_layers(key):
    layers = eqx.nn.Conv2d(4, 8, 3, groups=2, key=key), eqx.nn.GroupNorm(2, 8), eqx.nn.MaxPool2d(2, 2)
    return eqx.nn.Sequential([*layers, eqx.nn.ConvTranspose2d(8, 4, 2, 2, key=key), eqx.nn.AdaptiveAvgPool2d(4)])


def mlp(key):
    return eqx.nn.MLP(4, 4, 16, 1, jnp.tanh, key=key)


MODELS = {
    "vision transformer": lambda: linen(vision_transformer, normal(8, 8, 3), integers(5)),
    "u-net": lambda: linen(unet, normal(8, 8, 3)),
    "speech": lambda: linen(speech, normal(64), integers(5, 2)),
    "recurrent": lambda: linen(recurrent, normal(6, 4), integers(7)),
    "state space": lambda: linen(state_space, normal(6, 4)),
    "long convolution": lambda: linen(long_convolution, normal(6, 4)),
    "fourier operator": lambda: linen(fourier_operator, normal(8, 8, 3)),
    "graph network": lambda: linen(graph_network, normal(6, 4), integers(6, 9), integers(6, 9)[::-1]),
    "gaussian process": lambda: linen(gaussian_process, normal(6, 4)),
    "point cloud": lambda: linen(point_cloud, normal(6, 3)),
    "variational": lambda: linen(variational, normal(6, 4)),
    "flow": lambda: linen(flow, normal(6, 4)),
    "ode": lambda: equinox(mlp, solved_ode, normal(4)),
    "physics": lambda: equinox(mlp, physics, normal(4)),
    "text": lambda: equinox(text_layers, attention_and_cell, integers(9, 6)),
    "images": lambda: equinox(image_layers, lambda net, x: jnp.square(net(x)), normal(4, 8, 8)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_cut_exact_and_at_the_bound(name):
    (loss, params, batch), mesh = MODELS[name](), mesh_of(data=4)
    shardings = jl.param_shardings(params, mesh, P())
    fn = jl.value_and_grad(loss, jl.shard_optimizer(optax.sgd(1.0), shardings), microbatches=2, whole_batch=True)
    args = jax.device_put(params, shardings), jax.device_put(batch, NamedSharding(mesh, P("data")))
    program = jax.jit(fn).lower(*args).compile()
    assert_close(program(*args), jax.jit(jax.value_and_grad(loss))(params, batch), rtol=2e-3, atol=2e-4)

    bound = 2 * 3 / 4 * (4 + sum(x.nbytes for x in jax.tree.leaves(params)))
    assert sum(c.bytes_received for c in gradient_traffic(program)) <= 1.05 * bound

    graph, _ = trace(fn, *args)
    (loop,) = (op for op in graph.ops if op.name == "scan" and graph_flops(op.bodies[0], heavy_only=True))
    assert loop.trips == 2
    assert graph_flops(Graph([], [loop], []), heavy_only=True) >= 0.95 * graph_flops(graph, heavy_only=True)
