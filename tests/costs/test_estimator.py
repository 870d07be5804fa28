"""The estimator on small graphs, against the compiler's own figures and against arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlayout as jl
from jaxlayout.costs.estimator.compilers import compiler_of
from jaxlayout.costs.estimator.schedule import Schedule
from jaxlayout.costs.estimator.tables import Memory, Share, Time
from jaxlayout.graph.jaxpr import trace
from jaxlayout.hardware import chips, prices

W, X = jax.ShapeDtypeStruct((64, 64), "float32"), jax.ShapeDtypeStruct((1024, 64), "float32")
ARRAY = 1024 * 64 * 4


class Whole:
    of_value = of_work = staticmethod(lambda _: Share(0))


def schedule_of(fn, platform, *args):
    return Schedule(trace(fn, *args)[0], compiler_of(platform))


def peak(schedule):
    memory = Memory(schedule.buffers, lambda _: Share(0))
    return memory.at_peak(memory.sizes(np.ones(1))).sum()


@pytest.mark.parametrize(
    ("platform", "stored"),
    [
        ("cpu", ["dot_general", "tanh", "mul", "dot_general", "add"]),
        ("gpu", ["dot_general", "mul", "dot_general", "add"]),
    ],
)
def test_a_dear_op_with_two_readers_is_stored_only_on_a_cpu(platform, stored):
    def fn(w, x):
        t = jnp.tanh(x @ w)
        return (2 * t) @ w + t

    assert [buffer.op.name for buffer in schedule_of(fn, platform, W, X).buffers] == stored


def test_a_loop_holds_its_stack_throughout_and_its_body_once():
    def fn(w, x):
        return jax.lax.scan(lambda x, _: (jnp.sin(x @ w), x), x, length=10)[1]

    schedule = schedule_of(fn, "gpu", W, X)
    assert peak(schedule) == (10 + 1 + 1) * ARRAY  # the stack, the carry and the product
    trips = np.array([np.prod([op.trips for op in kernel.loops]) for kernel in schedule.kernels])
    assert Time(schedule, Whole()).flops(np.ones(1), trips) == 10 * 1024 * 64 * (2 * 64 + 1)


def test_a_product_takes_the_price_lists_time():
    big, chip = jax.ShapeDtypeStruct((8192, 8192), "bfloat16"), chips.named("h100")
    spent = Time(schedule_of(jnp.matmul, "gpu", big, big), Whole()).spent(
        chip, compiler_of("gpu"), np.ones(1), np.ones(1)
    )
    want = prices.matmul_seconds(chip, "half", 8192, 8192, 8192) + prices.launch_seconds(chip, 1)
    assert sum(spent.values()) == pytest.approx(want)


def tower(params, x):
    return jnp.square(jax.lax.scan(lambda x, w: (x + jax.nn.gelu(x @ w[0]) @ w[1], None), x, params)[0]).mean()


@pytest.mark.parametrize(
    ("optimizer", "rows", "pins"),
    [
        (optax.sgd(0.1), 4096, {}),
        (optax.adam(0.1), 4096, {"microbatches": 4, "remat": True, "fsdp": True}),
        (optax.chain(optax.scale_by_lbfgs(), optax.scale(-0.1)), 8, {}),
    ],
    ids=["activations", "every saver", "state of another shape"],
)
def test_a_steps_peak_is_near_the_compilers(optimizer, rows, pins):
    params = [jax.ShapeDtypeStruct((4, *shape), "float32") for shape in ((64, 512), (512, 64))]
    pins = {"mesh": {"data": 8}, "microbatches": 1, "remat": False, "fsdp": False, "layered": False} | pins
    arguments = tower, optimizer, params, jax.ShapeDtypeStruct((rows, 64), "float32")
    guess, compiled = (jl.plan_training(*arguments, verify=verify, progress=False, **pins) for verify in (False, True))
    error = 0.25 if jax.__version_info__ >= (0, 12) else 0.5  # the estimator imitates the newest compiler
    assert guess.peak_bytes == pytest.approx(compiled.peak_bytes, rel=error)
