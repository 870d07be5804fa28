"""The price list, against a simulated ring and sums done by hand."""

import pytest
from jax.sharding import AbstractMesh

import jaxlayout as jl
from jaxlayout.hardware import chips, prices


def links_of(chip, **axes):
    return prices.Links(chips.named(chip), AbstractMesh(tuple(axes.values()), tuple(axes)))


@pytest.mark.parametrize("n", [1, 2, 3, 8])
def test_bytes_are_those_of_a_ring(n):
    held, received = [{device} for device in range(n)], 0
    while len(held[0]) < n:
        held, received = [held[device] | held[device - 1] for device in range(n)], received + 1000
    assert prices.bytes_received("all-gather", n * 1000, n) == received
    assert prices.bytes_received("reduce-scatter", 1000, n) == received
    assert prices.bytes_received("all-reduce", n * 1000, n) == 2 * received


@pytest.mark.parametrize(("network", "rate"), [(12.5e9, 8 * 12.5e9), (100e9, 450e9)])
def test_a_ring_over_two_nodes_goes_at_the_slower_of_a_nodes_cards_and_its_nvlink(network, rate):
    chip = jl.Chip.like("h100", network_bandwidth=network).at_peak()
    link = links_of(chip, data=2, model=8).along(("data", "model"))
    assert prices.seconds("all-gather", 16e9, 16, link) == pytest.approx(15e9 / rate, rel=0.01)
    assert prices.seconds("all-to-all", 16e9, 16, link) == pytest.approx(8e9 / network + 7e9 / 450e9, rel=0.01)


def timed_alone(name):
    """Published timings of single kernels know nothing of the factors that are fitted to whole runs."""
    return jl.Chip.like(name, achieved=chips.named(name).achieved._replace(sustained=1, streaming=1))


@pytest.mark.parametrize(
    ("name", "batch", "m", "n", "k", "half", "float32"),
    [  # TFLOP/s, from XLA's table of measured matmuls
        ("h100", 4, 4096, 4096, 4096, 793, 347),
        ("h100", 4, 4096, 4096, 256, 504, 242),
        ("h100", 1, 2048, 2048, 2048, 632, 329),
        ("h100", 1, 256, 512, 4096, 92, 46),
        ("h100", 1, 1024, 2048, 256, 140, 82),
        ("h100", 1, 512, 256, 256, 11.5, 9.7),
        ("b200", 1, 4096, 4096, 4096, 1417, 758),
        ("b200", 1, 4096, 4096, 256, 515, 359),
        ("b200", 1, 256, 4096, 4096, 651, 424),
        ("b200", 1, 256, 512, 4096, 105, 74),
    ],
)
def test_matmuls_take_what_was_measured(name, batch, m, n, k, half, float32):
    chip = timed_alone(name)
    for unit, rate, tolerance in (("half", half, 0.2), ("float32", float32, 0.25)):
        seconds = prices.launch_seconds(chip, 1) + prices.matmul_seconds(chip, unit, m, n, k, batch)
        assert seconds == pytest.approx(2 * batch * m * n * k / rate / 1e12, rel=tolerance)


@pytest.mark.parametrize(("nbytes", "share"), [(2**16, 0.00351), (2**23, 0.319), (2**26, 0.699), (2**30, 0.932)])
def test_copies_take_what_was_measured(nbytes, share):
    """XLA's table of the H100's bandwidth by size."""
    chip = timed_alone("h100")
    seconds = prices.launch_seconds(chip, 1) + prices.memory_seconds(chip, nbytes)
    assert seconds == pytest.approx(nbytes / (share * 3.35e12), rel=0.12)


@pytest.mark.parametrize(("nbytes", "bus"), [(2**15, 1.44e9), (2**20, 39.9e9), (2**24, 220e9), (2**34, 368e9)])
def test_all_reduces_take_what_was_measured(nbytes, bus):
    """On 8 H200s, from Stas Bekman's "Machine Learning Engineering". The largest is a ring's, without SHARP."""
    seconds = prices.seconds("all-reduce", nbytes, 8, links_of("h200", data=8).along(("data",)))
    assert seconds == pytest.approx(2 * 7 / 8 * nbytes / bus, rel=0.2)


def test_at_its_peaks_a_chip_loses_nothing():
    chip = chips.named("h100").at_peak()
    assert prices.matmul_seconds(chip, "half", 8, 16, 32, 2) == pytest.approx(2 * 2 * 8 * 16 * 32 / 990e12)
    assert prices.memory_seconds(chip, 3.35e12) == prices.attention_seconds(chip, 990e12) == 1


@pytest.mark.parametrize(
    ("chip", "names"),
    [("h100", ["NVLink", "NVLink"]), ("h100-nvl", ["PCIe", "NVLink"]), ("t4", ["PCIe", "PCIe"])],
)
def test_each_axis_has_its_own_link(chip, names):
    links = links_of(chip, nodes=2, data=4, model=2)
    assert [links.along((axis,)).name for axis in ("nodes", "data", "model")] == ["network", *names]


@pytest.mark.tpu
@pytest.mark.parametrize(
    ("topology", "axes", "expected"),
    [
        ("v5e:16x16", {"a": 16, "b": 16}, [("ICI ring", 100e9), ("ICI ring", 100e9), ("ICI ring", 200e9)]),
        ("v5e:8x16", {"a": 8, "b": 16}, [("ICI line", 50e9), ("ICI ring", 100e9), ("ICI line", 150e9)]),
        ("v5p:4x4x4", {"a": 4, "b": 16}, [("ICI ring", 200e9), ("ICI ring", 400e9), ("ICI ring", 600e9)]),
        ("v5p:2x2x4", {"a": 4, "b": 4}, [("ICI line", None), ("ICI line", None), ("ICI line", 300e9)]),
        ("tpu7x:2x2x1", {"a": 4, "b": 2}, [("ICI line", 100e9), ("on chip", None), ("ICI line", 200e9)]),
    ],
)
def test_wraparound(topology, axes, expected):
    mesh = jl.make_mesh(axes, topology=topology)
    links = prices.Links(chips.figures_for(mesh.devices.flat[0]), mesh)
    for over, (name, bandwidth) in zip(("a", "b", "ab"), expected, strict=True):
        link = links.along(tuple(over))
        assert (link.name, link.bandwidth) == (name, bandwidth or link.bandwidth)
