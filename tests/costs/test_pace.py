"""The report's bound, rates and MFU, against sums done by hand, and what it says that it assumed."""

import jax
import jax.numpy as jnp
import pytest
from helpers import mesh_of
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from jaxlayout.hardware import chips, hosts, probe

W, TOKENS = jax.ShapeDtypeStruct((256, 256), "float32"), jax.ShapeDtypeStruct((16, 32), "int32")


def words(report):
    return " ".join(str(report).split())


def test_mfu_leaves_out_what_is_recomputed():
    def step(w, batch, wrap=lambda f: f):
        return jax.value_and_grad(lambda w: jnp.sin(wrap(lambda x: jnp.sin(x @ w))(w[batch["text"]])).sum())(w)

    plain = jl.report(step, W, {"text": TOKENS}, chip="h100")
    again = jl.report(lambda w, batch: step(w, batch, jax.checkpoint), W, {"text": TOKENS}, chip="h100")
    product = 2 * 16 * 32 * 256 * 256
    assert again.flops > plain.flops + 0.9 * product
    for costs in (plain, again):
        assert costs.mfu * costs.seconds * 990e12 == pytest.approx(3 * product)
        assert (costs.rows_per_second, costs.tokens_per_second) == pytest.approx(
            (16 / costs.seconds, 512 / costs.seconds)
        )
    assert "tokens and" in words(plain) and "MFU" in words(plain) and "Network" not in words(plain)


def test_the_bound_is_the_time_at_peak_rates():
    x = jax.ShapeDtypeStruct((4096, 4096), "float32")
    costs = jl.report(jnp.add, x, x, chip="h100")
    assert costs.bound_seconds == pytest.approx(1.5e-6 + 3 * 4 * 4096**2 / 3.35e12)
    assert costs.seconds > costs.bound_seconds and costs.rows_per_second is None
    tpu = jl.report(jnp.add, x, x, chip="v5e")
    assert tpu.seconds == tpu.bound_seconds and "expect a real run to be slower" in words(tpu)


def test_the_network_rate_is_printed_and_can_be_changed():
    x = jax.ShapeDtypeStruct((8, 2**24), "float32", sharding=NamedSharding(mesh_of(data=8), P("data")))
    usual, slow = (
        jl.report(lambda x: x.sum(0), x, chip=jl.Chip.like("h100", node_size=2, **changes))
        for changes in ({}, {"network_bandwidth": 5e9})
    )
    assert "50 GB/s (400 Gb/s)" in words(usual) and "5 GB/s (40 Gb/s)" in words(slow)
    assert slow.seconds > 8 * usual.seconds


class UnknownGpu:
    platform, device_kind, process_index = "gpu", "NVIDIA Z9 (beta)", 0


def test_a_gpu_that_is_not_in_the_table_is_timed_once(monkeypatch):
    """CPU devices stand in for it under the clock."""
    cpus, timed = tuple(jax.devices()[:2]), probe.time_rates
    monkeypatch.setattr(probe, "SIDE", 128)
    monkeypatch.setattr(probe, "time_rates", lambda devices: timed(cpus))
    monkeypatch.setattr(chips, "gpu_limit", lambda device: 10**9 if device.platform == "gpu" else None)
    monkeypatch.setattr(hosts, "is_compile_only", lambda device: False)
    with jax.set_mesh(mesh_of(data=8)):
        chip, budget = hosts.chip_and_budget([UnknownGpu(), UnknownGpu()], None, None)
    assert (budget, chip.node_size) == (10**9, 2) and 1e6 < chip.flops < 1e13
    assert hosts.chip_and_budget([UnknownGpu(), UnknownGpu()], None, None)[0] == chip  # a second timing would differ
    assert "a matmul and a copy were timed" in words(jl.report(jnp.matmul, W, W, chip=chip))
