"""``measure=True`` takes what the clock says is fastest, and leaves the user's arrays alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxlayout as jl
from jaxlayout.training import measure

PARAMS, BATCH = {"w": jnp.full((128, 256), 0.01)}, jnp.sin(jnp.arange(16 * 128.0)).reshape(16, 128)


def loss(params, x, *_):
    return jnp.sin(x @ params["w"]).mean()


def plan(*args, **keywords):
    keywords = {"devices": jax.devices()[:2], "measure": True, "progress": False} | keywords
    return jl.plan_training(loss, optax.adam(0.1), PARAMS, BATCH, *args, **keywords)


def test_a_real_run_leaves_the_arrays_and_trains_as_plain_jax_does(monkeypatch):
    monkeypatch.setattr(measure, "FINALISTS", 2)
    key = jax.random.key(0)
    p = plan(key)
    assert p.measured and 0 < p.seconds != p.report.seconds
    assert "as timed here" in str(p) and "measured" in str(p) and "modelled" in str(p)
    np.testing.assert_allclose(p.step(*p.init(PARAMS), BATCH, key)[2], loss(PARAMS, BATCH), rtol=1e-4)
    assert not plan(measure=False, verify=False).measured


def test_the_clock_overrules_the_model_and_a_failure_is_skipped(monkeypatch):
    order = []

    def clock(step, *_):
        if step not in order:
            order.append(step)
        if order.index(step) == 0:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
        return {1: 5.0, 2: 4.5}[order.index(step)]

    monkeypatch.setattr(measure, "FINALISTS", 3)
    monkeypatch.setattr(measure, "_best_step", clock)
    p = plan()
    assert (p.step, p.seconds) == (order[2], 4.5) and "failed" in str(p)

    order.clear()
    monkeypatch.setattr(measure, "FINALISTS", 1)
    with pytest.raises(jl.LayoutError, match="failed to run: RESOURCE_EXHAUSTED"):
        plan(mesh={"data": 2}, fsdp=False, over=False, microbatches=1, remat=False, offload=False)


@pytest.mark.slow
def test_offloaded_state_is_timed_too():
    assert plan(offload=True, mesh={"data": 2}, microbatches=1).measured


@pytest.mark.parametrize(
    ("keywords", "message"), [({"verify": False}, "compiles none"), ({"measure": 3}, "True or False, not 3")]
)
def test_refusals(keywords, message):
    with pytest.raises(jl.LayoutError, match=message):
        plan(**keywords)


@pytest.mark.gpu
def test_devices_that_are_not_here_cannot_be_timed():
    with pytest.raises(jl.LayoutError, match="are not here"):
        plan(devices=None, topology="h100:8")
