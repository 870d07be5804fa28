"""What planning takes from real GPUs, and from other threads. Stand-ins play the devices."""

import threading
from types import SimpleNamespace

import jax
import pytest

import jaxlayout as jl
from jaxlayout.errors import recorded_warnings, warn
from jaxlayout.hardware import chips, hosts
from jaxlayout.hardware.tracing import traced_for

MINE = jl.Chip("mine", memory=24e9, flops=1e14, memory_bandwidth=1e12, link_bandwidth=3e10)


def gpu(kind, number=0, process=0):
    stats = {"bytes_limit": 70 * 10**9}
    return SimpleNamespace(
        platform="gpu", device_kind=kind, id=number, process_index=process, memory_stats=lambda: stats
    )


@pytest.mark.parametrize(
    ("kind", "chip", "budget"),
    [
        ("NVIDIA H100 80GB HBM3", None, 70e9),
        ("NVIDIA H100 80GB HBM3", "h100", 70e9),
        ("NVIDIA H100 80GB HBM3", "b200", 70e9),
        ("NVIDIA H100 80GB HBM3", "t4", chips.CHIPS["t4"].memory),
        ("An unknown GPU", "t4", 70e9),
        ("An unknown GPU", MINE, 24e9),
    ],
)
def test_the_budget_is_that_of_this_processs_gpu(monkeypatch, kind, chip, budget):
    devices = [gpu(kind, 0, process=1), gpu(kind, 1)]
    monkeypatch.setattr(jax, "local_devices", lambda: devices[1:])
    assert hosts.chip_and_budget(devices, chip, None)[1] == budget


def test_a_block_outlasts_that_of_another_thread():
    entered, left, seen, own = threading.Event(), threading.Event(), [], jax.devices

    def longer():
        with traced_for([gpu("b", 0), gpu("b", 1)]), recorded_warnings() as caught:
            entered.set()
            left.wait(30)
            warn("the other's")
            seen.extend([jax.device_count(), caught])

    thread = threading.Thread(target=longer)
    with traced_for([gpu("a")]), recorded_warnings() as caught:
        thread.start()
        entered.wait(30)
        warn("mine")
        assert jax.device_count() == 1
    left.set()
    thread.join()
    assert (seen, caught) == ([2, ["the other's"]], ["mine"]) and jax.devices is own
