"""Each piece of advice appears for a step that needs it, and is gone once it has been followed."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from helpers import mesh_of
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl


@pytest.fixture(
    params=[None, pytest.param("v5e:2x4", marks=pytest.mark.tpu), pytest.param("h100:8", marks=pytest.mark.gpu)]
)
def mesh(request):
    return jl.make_mesh({"data": 4, "model": 2}, topology=request.param)


def shaped(mesh, shape, *spec):
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, P(*spec)))


def advice(kind, fn, *args):
    return [item.message for item in jl.report(fn, *args).advice if item.kind == kind]


def loss(params, x):
    return jnp.tanh(x @ params["w"]).mean()


def accumulated(loss):
    def gradients(params, batches):
        def add(total, x):
            return jax.tree.map(jnp.add, total, jax.grad(loss)(params, x)), None

        return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), batches)[0]

    return gradients


def test_replicated_leaves_come_with_their_reasons():
    mesh = mesh_of(data=4, model=2)
    params = {
        "host": jax.ShapeDtypeStruct((1024, 512), jnp.float32),
        "odd": shaped(mesh, (1001, 513)),
        "plain": shaped(mesh, (1024, 512)),
        "small": shaped(mesh, (64,)),
        "split": shaped(mesh, (1024, 1024), "model"),
    }
    found = advice("replicated", lambda params, state: (params, state), params, {"mu": {"split": params["split"]}})
    reasons = {text.partition(":")[0]: text for text in found}
    assert list(reasons) == ["params/host", "params/odd", "params/plain", "state/mu/split"]
    assert "given no sharding" in reasons["params/host"]
    assert "no dimension of (1001, 513) divides" in reasons["params/odd"]
    assert "2.10 MB" in reasons["params/plain"] and 'fsdp="data"' in reasons["params/plain"]
    assert 'over="data"' in reasons["state/mu/split"]


def test_one_device_replicates_nothing():
    assert advice("replicated", jnp.sum, jax.ShapeDtypeStruct((1024, 1024), jnp.float32)) == []


@pytest.mark.parametrize("axes", ["data", ("data", "model")])
def test_a_whole_gather_names_its_line(mesh, axes):
    def step(x):
        return jax.lax.with_sharding_constraint(jnp.tanh(x), NamedSharding(mesh, P())) * 2

    x = shaped(mesh, (1024, 512), axes)
    (text,) = advice("gather", step, x)
    assert f"test_advice.py:{step.__code__.co_firstlineno + 1}" in text


def test_a_gathered_argument_is_named_and_a_partial_gather_is_not_whole(mesh):
    def step(unused, params, spec):
        return jax.lax.with_sharding_constraint(params["w"], NamedSharding(mesh, spec)) + 1

    args = shaped(mesh, (8,)), {"w": shaped(mesh, (1024, 1024), "data", "model")}
    assert [text.partition(":")[0] for text in advice("gather", step, *args, P())] == ["params/w"]
    assert advice("gather", step, *args, P(None, "model")) == []


@pytest.mark.parametrize("spec", [(), (None, "model")])
def test_a_reduction_in_every_microbatch(mesh, spec):
    params, batches = {"w": shaped(mesh, (256, 512), *spec)}, shaped(mesh, (3, 32, 256), None, "data")
    costs = jl.report(accumulated(loss), params, batches)
    repeated = [c for c in costs.collectives if c.count == 3]
    found = [item.message for item in costs.advice if item.kind == "loop-reduction"]
    assert repeated or mesh.devices.flat[0].platform != "cpu"  # other compilers can move this one out of the loop
    assert ['over "data" inside a loop, 3 times each' in text for text in found] == [True] * len(repeated)


def several_layers(params, x):
    for w in params:
        x = jnp.tanh(x @ w)
    return x.mean()


def clipped(params, batches):
    """Each micro-batch's whole gradient is needed, so no compiler can move the reduction out of the loop."""

    def add(total, x):
        return jax.tree.map(lambda t, g: t + g.clip(-1, 1), total, jax.grad(several_layers)(params, x)), None

    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), batches)[0]


def test_reductions_are_found_when_the_compiler_has_merged_them(mesh):
    params = [shaped(mesh, shape) for shape in ((256, 384), (384, 640), (640, 128))]
    (text,) = advice("loop-reduction", clipped, params, shaped(mesh, (3, 32, 256), None, "data"))
    assert "3 times each" in text and "value_and_grad" in text


def test_a_step_that_uses_value_and_grad_is_not_told_to(mesh):
    params = {"w": shaped(mesh, (512, 512))}
    tx = jl.shard_optimizer(optax.adam(1e-3), {"w": params["w"].sharding}, over="data")
    gradients = jl.value_and_grad(loss, tx, microbatches=4, shard_accumulators=True)
    (text,) = advice("loop-reduction", gradients, params, shaped(mesh, (64, 512), "data"))
    assert "value_and_grad" not in text and "shard_accumulators" in text


def test_an_update_with_the_shape_of_an_activation_is_no_gathered_batch(mesh):
    params = {"w": shaped(mesh, (512, 512))}
    tx = jl.shard_optimizer(optax.adafactor(1e-3), {"w": params["w"].sharding}, over="data")

    def step(params, state, batch):
        updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    assert not advice("batch-gather", step, params, tx.init(params), shaped(mesh, (512, 512), "data"))


@pytest.mark.parametrize("batch_is_gathered", [True, False])
def test_a_gathered_batch_is_told_from_gathered_weights(mesh, batch_is_gathered):
    def forward(params, rows):
        def constrained(x, *spec):
            return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec)))

        hidden = jnp.tanh(constrained(rows @ constrained(params["up"]), "data"))
        if batch_is_gathered:
            return constrained(constrained(hidden) @ params["down"], None, "data").max()
        return constrained(hidden @ constrained(params["down"]), "data").max()

    params = {"up": shaped(mesh, (512, 1024), "data"), "down": shaped(mesh, (1024, 512), None, "data")}
    found = advice("batch-gather", forward, params, shaped(mesh, (1536, 512), "data"))
    assert len(found) == batch_is_gathered
    assert all('(rows, or activations made from it) is gathered over "data"' in text for text in found)


@pytest.mark.parametrize("rows", [1001, 1024])
def test_a_constraint_that_does_not_divide(mesh, rows):
    def step(x):
        return jax.lax.with_sharding_constraint(jnp.tanh(x), NamedSharding(mesh, P("data")))

    x = shaped(mesh, (rows, 128))
    dropped = jax.jit(step).lower(x).compile().output_shardings.is_fully_replicated
    found = advice("indivisible", step, x)
    assert len(found) == dropped == (rows == 1001)
    for text in found:
        assert f"test_advice.py:{step.__code__.co_firstlineno + 1}" in text and "replicates" in text and "1004" in text


def test_scanned_layers_are_reduced_once_each_unless_they_are_also_accumulated():
    mesh = mesh_of(data=8)

    def deep(params, x):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, params)[0].mean()

    params = shaped(mesh, (5, 256, 256))
    assert advice("loop-reduction", jax.grad(deep), params, shaped(mesh, (32, 256), "data")) == []
    (text,) = advice("loop-reduction", accumulated(deep), params, shaped(mesh, (3, 32, 256), None, "data"))
    assert "3 times each" in text


def test_a_step_built_with_the_library_lacks_only_its_donations(mesh):
    params = {"w": shaped(mesh, (1024, 512))}
    tx = jl.shard_optimizer(optax.adam(1e-3), {"w": params["w"].sharding}, over="data")
    shapes, shardings = jax.eval_shape(tx.init, params), jl.state_shardings(tx, params)
    state = jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shardings)

    def step(params, state, batch):
        _, grads = jl.value_and_grad(loss, tx, microbatches=2)(params, batch)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    args = params, state, shaped(mesh, (64, 1024), "data")
    (text,) = advice("undonated", jax.jit(step, donate_argnums=0), *args)
    assert "1.05 MB" in text and "donate_argnames=['state']" in text
    left = jl.report(jax.jit(step, donate_argnums=(0, 1)), *args).advice
    assert [(item.kind, item.message.partition(":")[0]) for item in left] == [("replicated", "params/w")]


def test_an_nnx_step_is_told_to_return_what_it_changes():
    model = nnx.Linear(256, 256, rngs=nnx.Rngs(0))
    args = model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), jnp.ones((8, 256))

    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.square(model(x)).mean())(model))

    def returning(model, optimizer, x):
        step(model, optimizer, x)
        return model, optimizer

    before, after = jl.report(step, *args), jl.report(jax.jit(returning, donate_argnums=(0, 1)), *args)
    assert ["must return the objects" in x.message for x in before.advice if x.kind == "undonated"] == [True]
    assert after.flops == before.flops and not after.advice
