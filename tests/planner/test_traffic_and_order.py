"""What ``plan`` does about a GPU's memory: it prices the traffic, and holds the scheduler to an order."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, mesh_of
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from benchmarks import networks
from jaxlayout.planner.search import Search


def test_work_that_is_bound_by_memory_is_split_though_arithmetic_is_free():
    mesh, chip = mesh_of(data=8), jl.Chip("quick sums", 0, 1e30, 1e11, 1e11)
    x = jax.ShapeDtypeStruct((2048, 16), "float32", sharding=NamedSharding(mesh, P()))
    p = jl.plan(lambda x: (jax.nn.softmax(x @ x.T) @ x).sum(), x, mesh=mesh, chip=chip, progress=False)
    assert p.peak_bytes < 4 * 2048**2 / 2


def descent(network):
    def step(params, batch):
        return jax.tree.map(lambda w, g: w - 0.1 * g, params, jax.grad(network.loss)(params, batch))

    return step


def in_order(monkeypatch):
    monkeypatch.setattr(Search, "_try", functools.partialmethod(Search._try, in_order=True))


def test_ordering_changes_no_value(monkeypatch):
    in_order(monkeypatch)
    network, rng = networks.convolutional(8, (4, 4), 8), np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(x.dtype), network.shapes)
    batch = jnp.asarray(rng.normal(size=(16, 8, 8, 3)), "bfloat16"), np.arange(16, dtype="int32")
    step = jl.plan(descent(network), params, batch, mesh=mesh_of(data=2), carry=1, progress=False).jit()
    assert "optimization_barrier" in step.lower(params, batch).as_text()
    assert_close(step(params, batch), jax.jit(descent(network))(params, batch), atol=2e-3)  # bfloat16


@pytest.mark.gpu
def test_the_gpu_scheduler_still_puts_off_weight_gradients(monkeypatch):
    """Once it does not, ``Layouts.in_order`` can go."""
    network, mesh = networks.convolutional(), jl.make_mesh({"data": 8}, topology="h100:8")

    def peak():
        return jl.plan(descent(network), network.shapes, network.batch(256), mesh=mesh, carry=1).peak_bytes

    free = peak()
    in_order(monkeypatch)
    assert peak() < 0.95 * free
