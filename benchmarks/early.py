"""A TPU compile that stops once the program is optimised and its buffers are assigned.

Generating code takes the other 95% of the time, and changes neither FLOPs nor collectives. Nothing can interrupt
it, so the compile runs in a forked child. The parent must not have compiled anything, not even one eager op: the
child would wait for ever for the compiler's threads, which a fork does not copy.
"""

import math
import multiprocessing
import re
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

from jaxlayout.chips import Chip
from jaxlayout.costs.measure import Program
from jaxlayout.planner.search import Verdict

_PATIENCE = 60


def verdict(lowered: Any, chip: Chip) -> Verdict:
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        folder, start = Path(name), time.monotonic()
        child = multiprocessing.get_context("fork").Process(target=_compile, args=(lowered, name))
        child.start()
        try:
            while child.is_alive() and not any(folder.glob("*after_buffer_assignment.txt")):
                if time.monotonic() - start > _PATIENCE and not any(folder.iterdir()):
                    raise RuntimeError("The forked compile has not started. Run without --early.")
                child.join(0.1)
        finally:
            child.kill()
            child.join()
        reports = list(folder.glob("*memory-usage-report.txt"))
        if not reports:
            if child.exitcode:
                raise RuntimeError("The compile failed; its error is above.")
            return Verdict(2 * chip.memory, 0, 0, math.inf)  # refused before buffers were assigned
        peak = int(re.search(r"Total bytes: (\d+)", reports[0].read_text())[1])
        found = Program(next(folder.glob("*.after_optimizations.txt")).read_text())
    seconds = found.flops / chip.flops + found.bytes_received / chip.link_bandwidth
    return Verdict(peak, found.flops, found.bytes_received, seconds if peak <= chip.memory else math.inf)


def _compile(lowered: Any, folder: str) -> None:
    lowered.compiler_ir().context.enable_multithreading(False)  # its threads stayed with the parent
    try:
        lowered.compile({"xla_dump_to": folder})
    except Exception as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
