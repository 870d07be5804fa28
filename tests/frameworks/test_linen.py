"""flax linen, against the same TrainState with plain optax on one device."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from helpers import assert_close, gradient_traffic, mean_of_microbatches, mesh_of
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl

MESH = mesh_of(data=4, model=2)
X = np.float32(np.random.default_rng(0).normal(size=(16, 16)))
LOGICAL = (("layers", None), ("embed", None), ("mlp", "model"))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        up = nn.Dense(32, kernel_init=nn.with_logical_partitioning(nn.initializers.lecun_normal(), ("embed", "mlp")))
        down = nn.Dense(16, kernel_init=nn.with_partitioning(nn.initializers.lecun_normal(), ("model", None)))
        return x + down(nn.gelu(up(nn.LayerNorm()(x)))), None


MODEL = nn.scan(
    nn.remat(Block),
    variable_axes={"params": 0},
    split_rngs={"params": True},
    length=3,
    metadata_params={nn.PARTITION_NAME: "layers"},
)()
PARAMS = jax.jit(MODEL.init)(jax.random.key(0), X, None)["params"]
SHARDINGS = jl.param_shardings(PARAMS, MESH, logical_rules=LOGICAL)


def loss(params, x):
    return jnp.sin(MODEL.apply({"params": params}, x, None)[0]).mean()


def test_annotations_and_logical_names():
    assert SHARDINGS["Dense_0"]["kernel"].value.spec == P(None, None, "model")
    assert SHARDINGS["Dense_1"]["kernel"].value.spec == P(None, "model")
    with nn.logical_axis_rules(LOGICAL):
        assert jax.tree.leaves(jl.param_shardings(PARAMS, MESH)) == jax.tree.leaves(SHARDINGS)
    with pytest.raises(jl.LayoutError, match=r"Dense_0/kernel: its annotation .* no axis .* logical_rules"):
        jl.param_shardings(PARAMS, MESH)


def test_train_state():
    inner = optax.adafactor(1e-2, min_dim_size_to_factor=8)
    tx = jl.shard_optimizer(inner, SHARDINGS, over="data", min_bytes=0)
    state = TrainState.create(apply_fn=MODEL.apply, params=jax.device_put(PARAMS, SHARDINGS), tx=tx)
    plain = TrainState.create(apply_fn=MODEL.apply, params=PARAMS, tx=inner)
    grad_fn, x = jl.value_and_grad(loss, tx, microbatches=2), jax.device_put(X, NamedSharding(MESH, P("data")))
    step = jax.jit(lambda state, x: state.apply_gradients(grads=grad_fn(state.params, x)[1]))
    plain_step = jax.jit(lambda state: state.apply_gradients(grads=jax.grad(loss)(state.params, X)))
    for _ in range(2):
        state, plain = jax.block_until_ready(step(state, x)), plain_step(plain)
    assert_close(state.params, plain.params, atol=2e-5)
    paths = [[path for path, _ in jax.tree.leaves_with_path(s.opt_state)] for s in (state, plain)]
    assert paths[0] == paths[1]


def test_scanned_layers_are_reduced_once():
    tx = jl.shard_optimizer(optax.sgd(1.0), SHARDINGS, over="data", min_bytes=0)
    args = jax.device_put(PARAMS, SHARDINGS), jax.device_put(X, NamedSharding(MESH, P("data")))
    compiled = jax.jit(jl.value_and_grad(loss, tx, microbatches=4)).lower(*args).compile()
    assert_close(compiled(*args), mean_of_microbatches(loss, PARAMS, X, 4, 4))
    assert {c.count for c in gradient_traffic(compiled)} == {1}


@pytest.mark.parametrize(
    ("inner", "shards"),
    [
        (optax.adafactor(1e-2, min_dim_size_to_factor=8), [(3, 4), (3, 16), (1,)]),
        (optax.sm3(1e-2), [(3,), (4,), (16,), (3, 4, 16)]),
        (optax.novograd(1e-2), [(3, 4, 16), ()]),
        (optax.scale_by_lbfgs(4), [(3, 4, 16), (3, 4, 16), (4, 3, 4, 16), (4, 3, 4, 16)]),
    ],
)
def test_state_of_another_rank_is_sharded_and_annotated_truly(inner, shards):
    tx = jl.shard_optimizer(inner, SHARDINGS, over="data", min_bytes=0)
    params = jax.device_put(PARAMS, SHARDINGS)
    _, state = tx.update(params, tx.init(params), params)
    kernel = [x for path, x in jax.tree.leaves_with_path(state) if "_0']['kernel" in jax.tree_util.keystr(path)]
    assert [x.sharding.shard_shape(x.shape) for x in kernel] == shards
    assert jax.tree.structure(jl.state_shardings(tx, params)) == jax.tree.structure(state)
    for box in jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, nn.Partitioned)):
        if isinstance(box, nn.Partitioned) and isinstance(box.value, jax.Array):
            assert box.get_sharding(MESH).is_equivalent_to(box.value.sharding, box.value.ndim)
