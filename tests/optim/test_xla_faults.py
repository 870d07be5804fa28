"""The faults of XLA that optim/, reshard/ and planner/ steer round, each shown in plain JAX.

A failure here is good news: the fault is gone in this version, and the workaround that the test names can go once no
supported version has it. Faults of the TPU compiler alone are not here.
"""

import jax
import jax.numpy as jnp
import pytest
from helpers import mesh_of
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxlayout.costs.measure import Measured

on_the_oldest = pytest.mark.skipif(jax.__version_info__ >= (0, 8), reason="the workaround is for jax 0.7")


def shaped(mesh, shape, *spec, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


def collectives(fn, *args, out=None):
    return Measured(jax.jit(fn, out_shardings=out).lower(*args).compile()).collectives


def fails(fn):
    try:
        fn()
    except (jax.errors.JaxRuntimeError, ValueError, AssertionError):
        return True
    return False


def test_the_cpu_compiler_still_makes_no_reduce_scatter():
    """optim/collectives.py writes it out, and planner/problem.py has ``scatters``."""
    mesh = mesh_of(data=8)
    x = shaped(mesh, (64, 256), "data")
    assert [c.kind for c in collectives(lambda x: x.T @ x, x, out=x.sharding)] == ["all-reduce"]


def test_the_cpu_compiler_still_widens_narrow_floats_to_send_them():
    """reshard/primitive.py sends their bits as integers."""
    mesh = mesh_of(data=8)
    ring = [(i, (i + 1) % 8) for i in range(8)]
    send = jax.shard_map(
        lambda x: jax.lax.ppermute(x, "data", ring), mesh=mesh, in_specs=P("data"), out_specs=P("data")
    )
    (sent,) = collectives(send, shaped(mesh, (8, 1024), "data", dtype="bfloat16"))
    assert sent.bytes_received == 4 * 1024


def test_a_constraint_between_distant_layouts_still_gathers_the_whole_array():
    """planner/moves.py goes by a chain of constraints, and reshard/primitive.py lowers without any."""
    mesh = mesh_of(a=4, b=2)
    x = shaped(mesh, (64, 64), ("a", "b"))
    moved = collectives(lambda x: x, x, out=NamedSharding(mesh, P("b", "a")))
    assert sum(c.bytes_received for c in moved) > 4 * 64 * 64 / 8  # more than the block that a device ends with


def test_the_same_gather_twice_is_still_made_once_and_held():
    """planner/apply.py puts a barrier before a gather that it means to repeat."""
    mesh = mesh_of(data=8)

    def twice(w, x):
        whole = [jax.lax.with_sharding_constraint(w, NamedSharding(mesh, P())) for _ in range(2)]
        return jnp.tanh(x @ whole[0]) @ whole[1]

    found = collectives(twice, shaped(mesh, (64, 64), "data"), shaped(mesh, (64, 64), "data"))
    assert sum(c.count for c in found) == 1


@on_the_oldest
def test_the_cpu_compiler_still_refuses_host_memory_with_sharded_results():
    """optim/update.py and planner/step.py move such arrays outside the program."""
    mesh = mesh_of(data=8)
    host = NamedSharding(mesh, P("data"), memory_kind="pinned_host")
    store = jax.jit(lambda x: jax.device_put(2 * x, jax.memory.Space.Host), out_shardings=host)
    assert fails(lambda: store.lower(shaped(mesh, (64,), "data")).compile())


@on_the_oldest
def test_the_compiler_still_refuses_to_shard_an_empty_result():
    """reshard/primitive.py makes an empty array outside any program."""
    mesh = mesh_of(data=8)
    x = jax.device_put(jnp.zeros((8, 0)), NamedSharding(mesh, P("data")))
    move = jax.jit(lambda x: x.reshape(0, 8), out_shardings=NamedSharding(mesh, P(None, "data")))
    assert fails(lambda: move(x))
