"""A training plan in words: what was chosen and why, where memory and time go, and the runners-up."""

import dataclasses
import math
import os
from collections.abc import Iterator

from jaxlayout.costs import pace
from jaxlayout.costs.result import Report
from jaxlayout.display.page import Page
from jaxlayout.display.parts import Bar, Cell, Note, Part, Point, Scatter, Table, Tone, Toned, counted
from jaxlayout.errors import listing
from jaxlayout.hardware.chips import Chip
from jaxlayout.training.estimate import LiveValue
from jaxlayout.training.reasons import Reasons
from jaxlayout.training.search import FEATURE_PRICE, Forecast, Search
from jaxlayout.training.settings import Setting
from jaxlayout.units import duration, size

_RUNNERS_UP, _LARGEST, _PLOTTED = 4, 5, 400


def page(search: Search, chosen: Forecast) -> Page:
    setting, space, forecasts = chosen.candidate.setting, search.space, search.forecasts()
    # A sketch that was not refined says nothing for sure, except where it loses anyway.
    forecasts = [x for x in forecasts if x.score >= chosen.score or not space.is_sketch(x.candidate.setting)]
    attempt, device = search.attempts.get(setting), space.meshes.devices[0]
    spent = dict(attempt.verdict.time_spent) if attempt else {}
    spent = spent or chosen.candidate.estimate.time_spent
    source = "as compiled" if attempt else "estimated, not compiled"
    room = f" of {size(search.budget)}" if search.budget < math.inf else ""
    clocked, placed = search.clocked.get(setting), chosen.candidate.placement
    modelled, stage = duration(chosen.seconds), "compiled" if attempt else "traced"
    parts: list[Part] = [
        Note(f"Each device needs {size(chosen.peak_bytes)}{room}, {source}.", "good" if attempt else "warning", "Fits"),
        Note(
            f"{duration(clocked)} a step, as timed here. The model gives {modelled}."
            if clocked
            else f"{modelled} a step, modelled for the {space.chip.name} from the {stage} step; "
            f"bound by {next(iter(spent))}.",
            label="Time",
        ),
        *pace.assumptions(space.chip, spent, "network" in placed.links.along(placed.mesh.axis_names).name),
        Table(
            ["", "", "why"],
            list(Reasons(search, chosen, forecasts).rows()),
            f"Settings, of which each must save {FEATURE_PRICE:.1%} of the time",
        ),
    ]
    parts += _cautions(search, setting)
    title = "Memory per device" + ("; the parts beyond the arguments are estimates" if attempt else ", estimated")
    rows: list[list[Cell]] = [[name, size(n), Bar(n, chosen.peak_bytes)] for name, n in memory_parts(chosen).items()]
    rows.append(["peak", size(chosen.peak_bytes), Bar(1, 1, "good")])
    if on_host := chosen.candidate.estimate.host_bytes:
        rows.append(["optimizer state on the host", size(on_host), ""])
    parts.append(Table(["", ">", ""], rows, title))
    if values := largest_values(search, chosen):
        rows = [[size(x.nbytes), x.arrays, x.source] for x in values]
        parts.append(Table([">", "on one device", "made at"], rows, "The largest activations at the peak, estimated"))
    total = sum(spent.values())
    rows = [[cause, duration(n), Bar(n, total)] for cause, n in spent.items() if n > total / 1000]
    parts.append(Table(["", ">", ""], rows, "Modelled time, leaving out what is overlapped"))
    if len(forecasts) > 1:
        parts += [_runners_up(search, chosen, forecasts), _plot(search, chosen, forecasts)]
    count = len(space.meshes.devices)
    return Page("Training plan", parts, f"for {count} × {device.device_kind}: {setting}")


def with_findings(shown: Page, report: Report, chip: Chip, seconds: float) -> Page:
    """The page, with what the compiled step's report says that a plan's user must know."""
    notes = pace.throughput(report, chip, seconds)
    notes += [Note(x.message, "bad", "Gathered batch") for x in report.advice if x.kind == "batch-gather"]
    notes += [Note(x.message, "warning", "Conflict") for x in report.findings if x.kind == "conflict"]
    notes += [Note(text, "warning", "Not priced") for text in report.uncounted]
    return dataclasses.replace(shown, parts=[*shown.parts[:2], *notes, *shown.parts[2:]])


def _cautions(search: Search, setting: Setting) -> Iterator[Note]:
    space, rows = search.space, search.space.job.rows
    if space.difference:
        result = "The batch is cut as you asked, but the result may differ from the whole batch's"
        yield Note(f"{result}, because {space.difference}.", "warning", "Micro-batches")
    elif space.graphs.meetings:
        cost = "The batch is not cut, so that costs nothing."
        if setting.microbatches > 1:
            more = space.repeated_share(setting)
            cause = "That and the checkpoints" if setting.remat or setting.tile else "That"
            cost = "The result is the whole batch's. " + (
                f"{cause} repeat{'s' * (cause == 'That')} {more:.0%} of the arithmetic."
                if more >= 0.005
                else "Nothing is recomputed."
            )
        first, *others = (os.path.basename(text) for text in space.graphs.meetings)
        rest = f"; they also meet at {counted(len(others) - 2, 'other place')}" * (len(others) > 2)
        yield Note(f"{'; '.join([first, *others[:2]])}{rest}. {cost}", label="Rows meet")
    for keywords, error in space.dropped.items():
        yield Note(
            f"Settings with {keywords} were left out, since the step fails with them: {error}", "warning", "Dropped"
        )
    if space.unpriced and setting not in search.attempts:
        yield Note(f"The time leaves out the arithmetic of {listing(space.unpriced, 3)}.", "warning", "Not priced")
    data = max(shape.data for shape in space.shapes(len(space.meshes.devices)))
    if rows > data and rows % data:
        nearest = f"With {rows - rows % data} or {rows + -rows % data} rows, the step may be faster."
        yield Note(f"{rows} rows do not divide over {data} devices without padding. {nearest}", "warning", "Rows")
    if space.chip.memory and space.chip.memory < search.budget:
        limit = f"The budget is above the {size(space.chip.memory)} that JAX may use of a {space.chip.name} by default."
        yield Note(limit, "warning", "Memory")


def memory_parts(forecast: Forecast) -> dict[str, float]:
    """The parts of the peak that are worth a line. The temporaries share what the arguments leave of it."""
    estimate = forecast.candidate.estimate
    left = max(forecast.peak_bytes - sum(estimate.resident.values()), 0)
    scale = left / max(sum(estimate.temporaries.values()), 1)
    every = estimate.resident | {name: scale * n for name, n in estimate.temporaries.items()}
    return {name: n for name, n in every.items() if n > forecast.peak_bytes / 1000}


def largest_values(search: Search, forecast: Forecast) -> list[LiveValue]:
    """The activations that are worth a line."""
    return [
        x for x in search.space.largest_values(forecast.candidate)[:_LARGEST] if x.nbytes > forecast.peak_bytes / 100
    ]


def _runners_up(search: Search, chosen: Forecast, forecasts: list[Forecast]) -> Table:
    """All that were compiled, and then the best of the rest that are not much like one above."""
    shown = [chosen, *(x for x in forecasts if x.is_compiled and not _is_same(x, chosen))]
    for forecast in sorted((x for x in forecasts if x.fits(search.budget)), key=lambda x: x.score):
        is_new = all(forecast.candidate.setting.distance(x.candidate.setting) >= 1 for x in shown)
        if is_new and len(shown) <= _RUNNERS_UP:
            shown.append(forecast)
    ordered = [chosen, *sorted(shown[1:], key=lambda x: (not x.fits(search.budget), x.seconds))]
    rows: list[list[Cell]] = [
        [
            str(x.candidate.setting),
            duration(x.seconds) if x.seconds < math.inf else "",
            size(x.peak_bytes),
            Toned(_status(x, chosen, search), _tone(x, chosen, search)),
        ]
        for x in ordered
    ]
    columns = ["", ">time", ">memory", ""]
    if search.clocked:
        columns[1:2] = [">measured", ">modelled"]
        for row, x in zip(rows, ordered, strict=True):
            seconds = search.clocked.get(x.candidate.setting)
            row.insert(1, "" if seconds is None else duration(seconds) if seconds < math.inf else "failed")
    corrected = "; each estimate is scaled by the nearest compile" * bool(search.attempts)
    return Table(columns, rows, f"The best of {counted(len(forecasts), 'setting')}{corrected}")


def _is_same(forecast: Forecast, other: Forecast) -> bool:
    """A setting may have been estimated again since it was compiled."""
    return forecast.candidate.setting == other.candidate.setting


def _status(forecast: Forecast, chosen: Forecast, search: Search) -> str:
    source = "compiled" if forecast.is_compiled else "estimated"
    if _is_same(forecast, chosen):
        return f"{source}, chosen"
    return source if forecast.fits(search.budget) else f"{source}, does not fit"


def _tone(forecast: Forecast, chosen: Forecast, search: Search) -> Tone:
    if _is_same(forecast, chosen):
        return "good"
    return "quiet" if not forecast.is_compiled else "plain" if forecast.fits(search.budget) else "bad"


def _plot(search: Search, chosen: Forecast, forecasts: list[Forecast]) -> Scatter:
    room = search.budget if search.budget < 8 * max(x.peak_bytes for x in forecasts) else None
    near = [x for x in forecasts if x.seconds <= 4 * chosen.seconds and x.peak_bytes <= 8 * (room or math.inf)]
    near = sorted(near, key=lambda x: (not _is_same(x, chosen), not x.is_compiled, x.score))[:_PLOTTED]
    points = [
        Point(
            x.peak_bytes,
            x.seconds,
            f"{x.candidate.setting}: {duration(x.seconds)}, {size(x.peak_bytes)}",
            _tone(x, chosen, search),
        )
        for x in reversed(near)
    ]
    legend = [
        Toned("chosen", "good"),
        Toned("compiled", "plain"),
        Toned("too large", "bad"),
        Toned("estimated", "quiet"),
    ]
    used = [entry for entry in legend if any(point.tone == entry.tone for point in points)]
    return Scatter(
        "Time against memory" + (", with the limit dashed" if room else ""), points, (size, duration), used, room
    )
