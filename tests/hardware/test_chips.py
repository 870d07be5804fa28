import dataclasses

import jax.numpy as jnp
import pytest

import jaxlayout as jl
from jaxlayout.hardware import chips


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("TPU v4", "v4"),
        ("TPU v5 lite", "v5e"),
        ("TPU v5", "v5p"),
        ("TPU v6 lite", "v6e"),
        ("TPU7x", "tpu7x"),
        ("Tesla T4", "t4"),
        ("NVIDIA L4", "l4"),
        ("NVIDIA A100-PCIE-40GB", "a100-pcie-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100-pcie"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA H200 NVL", "h200-nvl"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA GH200 144G HBM3e", "gh200-144gb"),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA B200", "b200"),
        ("NVIDIA B300 SXM6 AC", "b300"),
        ("NVIDIA A10G", "a10g"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000"),
    ],
)
def test_a_chip_is_found_by_name_and_by_device_kind(kind, name):
    assert chips.of_kind(kind) is chips.named(name.upper()) is chips.named(kind) is chips.CHIPS[name]


@pytest.mark.parametrize(
    "kind", ["cpu", "TPU v4 lite", "NVIDIA RTX A1000", "NVIDIA A10", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"]
)
def test_other_devices_have_no_figures(kind):
    assert chips.of_kind(kind) is None


@pytest.mark.parametrize("name", ["v9", 5, None])
def test_an_unknown_name_lists_the_known_ones(name):
    with pytest.raises(jl.LayoutError, match="v5e, v5p"):
        chips.named(name)


MINE = jl.Chip("mine", memory=1e6, flops=1e12, memory_bandwidth=1e9, link_bandwidth=1e9)


def test_a_report_takes_the_users_own_figures():
    x = jnp.ones((512, 512))
    costs = jl.report(jnp.add, x, x, chip=MINE)
    assert (costs.chip, costs.memory, costs.fits) == ("mine", 10**6, False)
    assert costs.seconds == pytest.approx(3 * x.nbytes / 1e9)


@pytest.mark.parametrize(
    "change",
    [{"flops": 0}, {"memory": -1}, {"memory": "16GB"}, {"link_bandwidth": float("nan")}, {"node_size": 0.5}],
)
def test_a_bad_figure_is_named(change):
    with pytest.raises(jl.LayoutError, match=f"{next(iter(change))} of the chip 'mine'"):
        dataclasses.replace(MINE, **change)


def test_one_call_changes_a_listed_chips_network():
    slow = jl.Chip.like("H100", network_bandwidth=12.5e9)
    assert slow == dataclasses.replace(chips.CHIPS["h100"], network_bandwidth=12.5e9)
    with pytest.raises(jl.LayoutError, match=r"has no network.*network_bandwidth"):
        jl.Chip.like("h100", network=1)


def test_a_gpu_offers_the_share_that_jax_takes():
    assert 60e9 < chips.named("h100").memory < 65e9
