"""A report as a page."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from jaxlayout.costs import pace
from jaxlayout.costs.hlo.collectives import Collective
from jaxlayout.costs.hlo.sources import brief
from jaxlayout.costs.measure import Temporary
from jaxlayout.costs.memory import MemoryUse
from jaxlayout.costs.result import Report
from jaxlayout.display import leaves
from jaxlayout.display.page import Page
from jaxlayout.display.parts import Bar, Cell, Note, Part, Table, Tone, Toned, counted
from jaxlayout.errors import listing
from jaxlayout.hardware.chips import Chip
from jaxlayout.units import duration, operations, size

_LABELS = {
    "replicated": "Replicated",
    "gather": "Whole gather",
    "batch-gather": "Batch gathered",
    "indivisible": "Does not divide",
    "loop-reduction": "Reduction in a loop",
    "undonated": "Not donated",
    "layered": "Repeated in each micro-batch",
    "remat": "Kept for the backward pass",
    "offload": "State on the device",
    "unused": "Unused",
    "conflict": "Conflict",
}
_FINDINGS = 5


class Details(NamedTuple):
    """What is drawn, beyond the report's own figures."""

    name: str
    target: str
    chip: Chip | None
    """Whose time is modelled. None for a CPU, whose round figures are not worth drawing."""
    memory: MemoryUse | None
    """None if the compiler refused the step."""
    leaves: Sequence[leaves.Placed]
    temporaries: Sequence[Temporary]
    assumptions: Sequence[Note]


def page(report: Report, details: Details) -> Page:
    parts: list[Part] = [_verdict(report)]
    if details.chip and report.seconds:
        parts.append(_time_verdict(report, details.chip))
        parts += [*pace.throughput(report, details.chip, report.seconds), *details.assumptions]
    parts += [Note(advice.message, "warning", _LABELS[advice.kind]) for advice in report.advice]
    findings = sorted(report.findings, key=lambda finding: -finding.nbytes)
    parts += [Note(finding.message, "warning", _LABELS[finding.kind]) for finding in findings[:_FINDINGS]]
    if rest := [finding.path for finding in findings[_FINDINGS:]]:
        parts.append(Note(f"{listing(rest)}. See the report's findings.", "warning", "Also unused or in conflict"))
    parts.append(_memory(report, details))
    if details.chip and report.seconds:
        parts.append(_time(report))
    if details.leaves:
        shards = leaves.opt_shards(details.leaves, details.leaves)
        parts.append(leaves.table(leaves.alike(details.leaves), shards, title="Largest leaves", limit=6))
    if details.temporaries:
        rows: list[list[Cell]] = [[str(t.array), brief(t.source), size(t.array.nbytes)] for t in details.temporaries]
        parts.append(Table(["shape on a device", "source", ">size"], rows, "Largest intermediate arrays"))
    if report.collectives:
        parts.append(_collectives(report.collectives))
    elif details.memory:
        parts.append(Note("No collectives: nothing moves between devices.", "quiet"))
    parts += [Note(text, "quiet", "Not counted") for text in report.uncounted]
    return Page(details.name, parts, f"compiled for {details.target}, not run")


def _verdict(report: Report) -> Note:
    peak, limit = report.peak_bytes, report.memory
    work = ""
    if report.flops:
        work += f" It receives {size(report.bytes_received)} and computes {operations(report.flops)}."
    if report.host_bytes:
        work += f" Its host holds another {size(report.host_bytes)} for it."
    if limit is None:
        return Note(f"Each device needs {size(peak)}.{work}", "bad" if report.fits is False else "plain", "Peak")
    room = f"Each device needs {size(peak)} of {f'the {report.chip}' if report.chip else 'the limit'}'s {size(limit)}"
    if report.fits:
        return Note(f"{room} ({peak / limit:.1%}).{work}", "good", "Fits")
    return Note(f"{room}, which is {size(peak - limit)} over ({peak / limit:.2f}×).{work}", "bad", "Does not fit")


def _time_verdict(report: Report, chip: Chip) -> Note:
    bound = next(iter(report.time_spent))
    return Note(f"{duration(report.seconds or 0)} by a model of the {chip.name}, bound by {bound}.", label="Time")


def _time(report: Report) -> Table:
    total = report.seconds or 0
    rows: list[list[Cell]] = [[cause, duration(n), Bar(n, total)] for cause, n in report.time_spent.items()]
    return Table(["", ">", ""], rows, "Modelled time, leaving out what is overlapped")


def _memory(report: Report, details: Details) -> Table:
    peak, memory = report.peak_bytes, details.memory
    on_device = [x for x in report.arguments if x.bytes_per_device or not x.host_bytes]
    rows = [(x.name, "donated" if x.donated else "", x.bytes_per_device) for x in on_device]
    if len(rows) > 8:
        rows.sort(key=lambda row: -row[2])
        rows[7:] = [(counted(len(rows) - 7, "other argument"), "", sum(row[2] for row in rows[7:]))]
    given = sum(row[2] for row in rows)
    if memory is None:
        rows.append(("results and temporaries", "", max(peak - given, 0)))
    else:
        if memory.arguments - given > 0.01 * peak:
            rows.append(("padding and others", "", memory.arguments - given))
        elif given - memory.arguments > 0.01 * peak:
            rows.append(("of those, never read", "not in the peak", given - memory.arguments))
        rows.append(("results", "beyond donated" if memory.aliased else "", max(memory.outputs - memory.aliased, 0)))
        rows.append(("temporaries", "", memory.temporaries))
    full = max(peak, *(row[2] for row in rows))
    cells: list[list[Cell]] = [[name, Toned(note, "quiet"), size(n), Bar(n, full)] for name, note, n in rows]
    tone: Tone = "plain" if report.fits is None else "good" if report.fits else "bad"
    cells.append(["peak", "", size(peak), Bar(peak, full, tone)])
    if report.memory and not report.fits:
        cells.append(["available", "", size(report.memory), Bar(report.memory, full, "quiet")])
    if report.host_bytes:
        cells.append(["on the host", Toned("not in the peak", "quiet"), size(report.host_bytes), ""])
    return Table(["", "", ">", ""], cells, "Memory per device")


def _collectives(collectives: Sequence[Collective]) -> Table:
    groups: dict[tuple[str, str, str], list[Collective]] = {}
    by_axes = Counter[str]()
    for collective in collectives:
        axes = " × ".join(map(str, collective.axes))
        groups.setdefault((collective.kind, axes, collective.source), []).append(collective)
        by_axes[axes] += round(collective.bytes_received)
    totals = {key: sum(c.bytes_received for c in group) for key, group in groups.items()}
    rows: list[list[Cell]] = []
    for key in sorted(groups, key=lambda key: -totals[key]):
        shapes = max(groups[key], key=lambda c: c.bytes_received).shape.split(", ")
        first, *others = sorted(shapes, key=lambda s: -math.prod(map(int, re.findall(r"\d+", s.partition("[")[2]))))
        varied = bool(others) or len({c.shape for c in groups[key]}) > 1
        shape = Toned(f"{first}, …" if varied else first, "quiet")
        count, bar = sum(c.count for c in groups[key]), Bar(totals[key], max(totals.values()))
        rows.append([*key[:2], brief(key[2]), shape, count, size(totals[key]), bar])
    shares = listing([f"{size(n)} over {axes or 'all'}" for axes, n in by_axes.most_common() if n], 3)
    columns = ["kind", "axes", "source", "result", ">count", ">received", ""]
    return Table(columns, rows, f"Collectives: {shares or 'none moves anything'}", limit=10)
