"""flax nnx, against nnx's own value_and_grad and Optimizer on one device."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, counted_compiles, gradient_traffic, mesh_of
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl

MESH = mesh_of(data=4, model=2)
X = np.float32(np.random.default_rng(0).normal(size=(16, 6, 4)))


class Net(nnx.Module):
    def __init__(self, annotate=False, names=(None, "model")):
        rngs, init = nnx.Rngs(0), nnx.initializers.lecun_normal()
        self.conv = nnx.Conv(4, 16, 3, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, rngs=rngs)
        self.drop = nnx.Dropout(0.25, rngs=rngs)
        self.layers = nnx.Param(0.2 * jax.random.normal(rngs.params(), (2, 16, 16)))
        self.up = nnx.Linear(16, 32, kernel_init=nnx.with_partitioning(init, names) if annotate else init, rngs=rngs)

    def __call__(self, x):
        x = self.drop(nnx.relu(self.norm(self.conv(x))))
        return self.up(jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, self.layers[...])[0])


def loss(model, x):
    return jnp.cos(model(x)).mean()


def placed(optimizer):
    with jax.set_mesh(MESH):
        model = Net(annotate=True)
    shardings = jl.param_shardings(nnx.state(model), MESH)
    nnx.update(model, jax.device_put(nnx.state(model), shardings))
    return model, jl.shard_optimizer(optimizer, shardings, over="data", min_bytes=0)


def numbers(tree):
    return [jax.random.key_data(x) if "key" in str(x.dtype) else x for x in jax.tree.leaves(tree)]


OPTIMIZERS = {
    "adam": optax.adam(1e-2, eps=1e-4),
    "adafactor": optax.adafactor(1e-2, min_dim_size_to_factor=8),
    "sm3": optax.sm3(1e-2),
    "novograd": optax.novograd(1e-2),
}


@pytest.mark.parametrize(
    "name", ["adafactor", *(pytest.param(n, marks=pytest.mark.slow) for n in ("adam", "novograd"))]
)
def test_training_with_dropout_and_batch_statistics(name):
    model, tx = placed(OPTIMIZERS[name])
    optimizer, grad_fn = nnx.Optimizer(model, tx, wrt=nnx.Param), jl.value_and_grad(loss, tx, microbatches=2)
    optimizer.step[...] = jax.device_put(optimizer.step[...], NamedSharding(MESH, P()))  # nnx makes it on one device

    @nnx.jit
    def step(model, optimizer, x):
        value, grads = grad_fn(model, x)
        optimizer.update(model, grads)
        return value

    @nnx.jit
    def plain_step(model, optimizer, x):
        runs = x.reshape(4, 2, 2, 6, 4)
        results = [nnx.value_and_grad(loss)(model, runs[:, j].reshape(8, 6, 4)) for j in range(2)]
        value, grads = jax.tree.map(lambda a, b: (a + b) / 2, *results)
        optimizer.update(model, grads)
        return value

    x, plain = jax.device_put(X, NamedSharding(MESH, P("data"))), Net()
    plain_optimizer = nnx.Optimizer(plain, OPTIMIZERS[name], wrt=nnx.Param)
    with counted_compiles() as compiles:
        values = [float(step(model, optimizer, x)) for _ in range(3)]
    assert len(compiles) == 1
    assert_close(values, [plain_step(plain, plain_optimizer, X) for _ in range(3)])
    assert_close(numbers(nnx.state(model)), numbers(nnx.state(plain)), atol=2e-5)
    assert model.up.kernel[...].sharding.spec == P(None, "model")


def test_only_batch_statistics_are_reduced_in_the_loop():
    model, tx = placed(optax.sgd(1.0))
    graphdef, state = nnx.split(model)
    grad_fn = jl.value_and_grad(loss, tx, microbatches=4)
    compiled = jax.jit(lambda state, x: grad_fn(nnx.merge(graphdef, state), x)).lower(state, X).compile()
    vector = 2 * 16 * 4 * 3 / 4  # one all-reduce of a float per channel
    assert sum(c.bytes_received / c.count for c in gradient_traffic(compiled) if c.count > 1) < 7 * vector


@pytest.mark.parametrize(
    ("name", "shards"),
    [
        ("adam", [(4, 16), (4, 16)]),
        ("adafactor", [(1,), (16,), (4,)]),
        ("sm3", [(4,), (16,), (4, 16)]),
        ("novograd", [(4, 16), ()]),
    ],
)
def test_annotated_parameters_get_sharded_state_of_any_rank(name, shards):
    model, tx = placed(OPTIMIZERS[name])
    with jax.set_mesh(MESH):
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        optimizer.update(model, nnx.state(model, nnx.Param))
    leaves = jax.tree.leaves_with_path(nnx.state(optimizer))
    assert [
        x.sharding.shard_shape(x.shape) for path, x in leaves if "'up']['kernel" in jax.tree_util.keystr(path)
    ] == shards


def test_logical_names():
    with nnx.logical_axis_rules((("embed", None), ("mlp", "model"))), jax.set_mesh(MESH):
        model = Net(annotate=True, names=("embed", "mlp"))
    params = nnx.state(model, nnx.Param)
    shardings = jl.param_shardings(params, MESH, logical_rules={"embed": "data", "mlp": "model"})
    assert jax.tree.leaves(shardings["up"]["kernel"])[0].spec == P("data", "model")


def test_parameters_without_shardings_stay_frozen():
    model, wrt = Net(), nnx.All(nnx.Param, nnx.PathContains("up"))
    tx = jl.shard_optimizer(optax.sgd(1.0), jl.param_shardings(nnx.state(model, wrt), mesh_of(data=1), P()))
    _, grads = jl.value_and_grad(loss, tx)(model, X)
    assert_close(grads, nnx.grad(loss, argnums=nnx.DiffState(0, wrt))(Net(), X))


def data_parallel(params):
    return jl.shard_optimizer(optax.sgd(1.0), jl.param_shardings(params, mesh_of(data=1), P()))


@pytest.mark.parametrize("is_module", [True, False])
def test_objects_among_the_arguments_are_updated(is_module):
    """The stream is the model's own too, so both must draw from the one."""

    def make():
        rngs = nnx.Rngs(0)
        model = nnx.Linear(4, 4, rngs=rngs)
        model.rngs = rngs
        others = {"norm": nnx.BatchNorm(4, rngs=rngs), "calls": nnx.Variable(jnp.zeros(()))}
        return model if is_module else model.kernel[...], rngs, others, nnx.metrics.Average()

    def loss(model, x, rngs, others, *, mean):
        y = model(x) + jax.random.normal(model.rngs(), x.shape) if is_module else x @ model
        others["calls"][...] += 1
        mean.update(values=y.mean())
        return jnp.sin(others["norm"](y) + jax.random.normal(rngs(), x.shape)).mean()

    (*ours, our_mean), (*theirs, their_mean) = make(), make()
    grad_fn = jl.value_and_grad(loss, data_parallel(nnx.state(ours[0]) if is_module else ours[0]), microbatches=2)
    for _ in range(2):
        value, _ = grad_fn(ours[0], X, *ours[1:], mean=our_mean)
        assert_close(value, np.mean([loss(theirs[0], x, *theirs[1:], mean=their_mean) for x in np.split(X, 2)]))
    assert_close(numbers(nnx.state((ours, our_mean))), numbers(nnx.state((theirs, their_mean))))


def test_a_reference_model_is_frozen():
    """It may be closed over, run under nnx's own transformations, or be the model itself."""
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))

    def loss(model, x, reference):
        return (model(x) * nnx.jit(lambda m, x: m(x))(reference, x)).mean()

    grad_fn = jl.value_and_grad(loss, data_parallel(nnx.state(model)))
    want, norm = nnx.grad(loss)(model, X, nnx.clone(model)), nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    assert_close(grad_fn(model, X, model)[1], want)
    unread = jl.value_and_grad(lambda m, x, norm: m(x).mean(), data_parallel(nnx.state(model)))
    assert_close(jax.jit(lambda model: unread(model, X, norm)[0])(model), model(X).mean())


@pytest.mark.filterwarnings("ignore:Using .Module.sow")
def test_what_cannot_be_carried_is_named():
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    tx = data_parallel(nnx.state(model))

    def sows(model, x, pop):
        model.sow(nnx.Intermediate, "size", x.mean())
        return model(x).mean() + sum(jax.tree.leaves(nnx.pop(model, nnx.Intermediate) if pop else ()))

    def averages(model, x, teacher):
        teacher.bias[...] += model.bias[...]
        return model(x).mean()

    assert_close(jl.value_and_grad(sows, tx, microbatches=2)(model, X, True)[0], model(X).mean() + X.mean())
    with pytest.raises(jl.LayoutError, match=r"adds params/size.*nnx\.pop"):
        jl.value_and_grad(sows, tx)(model, X, False)
    with pytest.raises(jl.LayoutError, match="args/0/bias"):
        jl.value_and_grad(averages, tx)(model, X, nnx.clone(model))
    several = {"norm": nnx.BatchNorm(4, rngs=nnx.Rngs(0))}
    with pytest.warns(jl.LayoutWarning, match="params/norm/mean"):
        jl.value_and_grad(lambda p, x: p["norm"](x).mean(), data_parallel(several))(several, X)
