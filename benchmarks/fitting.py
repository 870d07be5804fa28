"""What each memory setting saves and costs, from H100 compiles of one model's AdamW step."""

import argparse
from typing import Any

import jax

from benchmarks.methods import jaxlayout
from benchmarks.models import llama_model
from benchmarks.step import Setting, case_of, compile_step, header, row
from jaxlayout.hardware import chips
from jaxlayout.layout.memory_kinds import host_kind
from jaxlayout.trees import device_bytes

MODEL = llama_model(vocabulary=32000, width=2048, hidden=5632, layers=22, groups=4, checkpointed=False)
TOPOLOGY, CHIPS = "h100:8", 8
ROWS, SEQUENCE = 8, 2048
"""One chip's share of the batch."""

CHANGES: list[tuple[str, dict[str, Any]]] = [
    ("None", {"microbatches": 1, "over": None, "fsdp": False}),
    ("`microbatches=8`", {"microbatches": 8}),
    ('`over="data"`', {"over": "data"}),
    ('`remat="2GB"`', {"remat": "2GB"}),
    ("`remat=True`", {"remat": True}),
    ("`shard_accumulators=True`", {"shard_accumulators": True}),
    ("`layered=True`", {"layered": True}),
    ('`fsdp="data"`, without `layered`', {"fsdp": True, "layered": False}),
    ("`layered=True` again", {"layered": True}),
    ('`reduce_dtype="bfloat16"`', {"reduce_dtype": "bfloat16"}),
    ('`tile="64MB"`', {"tile": "64MB"}),
    ("`offload=True`", {"offload": True}),
]
"""Each row of the table keeps the settings of those above it."""


def costs(microbatches: int, fsdp: bool, **options: Any) -> list[str]:
    setting = Setting("Llama 1.1B", MODEL, TOPOLOGY, (CHIPS, 1), (ROWS // microbatches, SEQUENCE), (), fsdp)
    case = case_of(setting, microbatches)
    step, chip = jaxlayout(case, **options), chips.figures_for(case.mesh.devices.flat[0], None)
    found, peak = compile_step(step, setting, case.mesh, stop_early=False)
    on_host = device_bytes([x for x in jax.tree.leaves(step.args) if host_kind(x.sharding)])
    memory = [f"{peak / 1e9:.2f}" + (", too much" if peak > chip.memory else ""), f"{on_host / 1e9:.2f}"]
    if found is None:
        return [memory[0] if peak else "too much", memory[1], "", "", ""]
    work = f"{found.bytes_received / 1e9:.2f}", f"{found.flops / 1e12:.1f}", f"{1e3 * found.seconds(chip):,.0f}"
    return [*memory, *work]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--row", type=int, action="append", help="only this row; may be repeated")
    options = parser.parse_args()
    header("Row", "Setting added", "Peak, GB", "Host, GB", "Received, GB", "TFLOP", "Modelled, ms")
    settings: dict[str, Any] = {}
    for number, (name, change) in enumerate(CHANGES, 1):
        settings |= change
        if not options.row or number in options.row:
            jax.clear_caches()
            row(number, name, *costs(**settings))


if __name__ == "__main__":
    main()
