"""What to say when nothing fits."""

from jaxlayout.errors import LayoutError, listing
from jaxlayout.hardware.topology import name_for
from jaxlayout.training.page import largest_values, memory_parts
from jaxlayout.training.search import Forecast, Search
from jaxlayout.training.settings import Setting
from jaxlayout.units import size

_MOST_DEVICES = 2**14
_REMEDIES = {
    "activations": "shorten the rows, or make the arrays above smaller",
    "batch": "take fewer rows in a step",
    "optimizer state": "use an optimizer with less state",
    "the update": "use an optimizer with smaller temporaries",
}


def nothing_fits(search: Search) -> LayoutError:
    space, smallest = search.space, search.smallest()
    parts = ", ".join(f"{name} {size(n)}" for name, n in memory_parts(smallest).items())
    lines = [
        f"No training plan fits in {size(search.budget)} per device. The smallest ({smallest.candidate.setting}) needs "
        f"{size(smallest.peak_bytes)} {'as compiled' if smallest.is_compiled else 'by estimate'}: {parts}."
    ]
    if not smallest.is_compiled and search.attempts:
        least = min(search.attempts.values(), key=lambda attempt: attempt.verdict.peak_bytes)
        lines.append(
            f"Of those compiled, the smallest ({least.candidate.setting}) needs {size(least.verdict.peak_bytes)}."
        )
    if "activations" in memory_parts(smallest) and (values := largest_values(search, smallest)):
        lines.append("Its largest activations on a device, by estimate:")
        lines += [f"  {size(x.nbytes)} in {x.arrays}, made at {x.source}" for x in values]
    lines += [f"The step fails with {keywords}: {error}" for keywords, error in space.dropped.items()]
    rows, data = space.job.rows, smallest.candidate.setting.mesh.data
    if rows % data and "batch" in memory_parts(smallest):
        lines.append(f"Each device holds the whole batch, since {rows} rows do not divide over {data} devices.")
    if not space.meshes.is_pinned:
        lines.append(_other_devices(search))
    lines.append(_advice(search, smallest))
    return LayoutError("\n".join(lines))


def _advice(search: Search, smallest: Forecast) -> str:
    """It follows from the largest part of the peak."""
    parts, pins = memory_parts(smallest), search.space.pins
    remedy = _REMEDIES.get(max(parts, key=parts.__getitem__), "use a smaller model")
    pinned = [name for name in Setting._fields if getattr(pins, name) is not None]
    return f"Or {remedy}; or raise memory" + f"; or leave {listing(pinned, 9)} to be chosen" * bool(pinned) + "."


def _other_devices(search: Search) -> str:
    """Try a power of two where the number of devices is not one, since it may split more. Then keep doubling."""
    space, present = search.space, len(search.space.meshes.devices)
    recomputing = [False] if "remat" in space.dropped else [False, True]
    below = 1 << present.bit_length() - 1
    larger = sorted({first << shift for first in (below, present) for shift in range(1, 15)})
    for count in [below] * (below < present) + [count for count in larger if count <= _MOST_DEVICES]:
        name = name_for(space.chip.name, count)
        shapes = space.shapes(count) if name else []
        for shape in (shape for shape in shapes if shape.model <= max(8, shapes[0].model) and not shape.sequence_axes):
            forecasts = [search.forecast(x) for remat in recomputing for x in space.candidates(shape, remat)]
            if fitting := [forecast for forecast in forecasts if forecast.fits(search.budget)]:
                best = min(fitting, key=lambda forecast: (not forecast.fits(search.budget, 0.25), forecast.score))
                how = f"{best.candidate.setting}; {size(best.peak_bytes)}"
                if count < present:
                    return f"By estimate, {count} devices would do, since that number divides more arrays ({how})."
                return f"By estimate, the smallest that would do is {name} ({how})."
        if shapes and shapes[0].model >= 64:
            break
    return "By estimate, no other number of these devices would do."
