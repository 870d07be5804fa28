"""What to say when nothing fits."""

from jaxlayout.errors import LayoutError
from jaxlayout.hardware.topology import name_for
from jaxlayout.training.page import memory_parts
from jaxlayout.training.search import Search
from jaxlayout.units import size

_MOST_DEVICES = 2**14


def nothing_fits(search: Search) -> LayoutError:
    space, smallest = search.space, min(search.forecasts(), key=lambda x: (x.peak_bytes, x.doubt))
    parts = ", ".join(f"{name} {size(n)}" for name, n in memory_parts(smallest).items())
    lines = [
        f"No training plan fits in {size(search.budget)} per device. The smallest ({smallest.candidate.setting}) needs "
        f"{size(smallest.peak_bytes)} {'by estimate' if smallest.doubt else 'as compiled'}: {parts}."
    ]
    if smallest.doubt and search.attempts:
        least = min(search.attempts.values(), key=lambda attempt: attempt.verdict.peak_bytes)
        lines.append(
            f"Of those compiled, the smallest ({least.candidate.setting}) needs {size(least.verdict.peak_bytes)}."
        )
    if space.stays_whole and space.job.rows > smallest.candidate.setting.mesh.data:
        lines.append(f"The batch was not cut, because {space.coupling}.")
    lines += [f"The step fails with {keywords}: {error}" for keywords, error in space.dropped.items()]
    if not space.meshes.is_pinned:
        lines.append(_other_devices(search))
    lines.append("Or raise memory, shorten the rows, unpin a setting, or use an optimizer with less state.")
    return LayoutError("\n".join(lines))


def _other_devices(search: Search) -> str:
    """Try a power of two where the number of devices is not one, since it may split more. Then keep doubling."""
    space, present = search.space, len(search.space.meshes.devices)
    below = 1 << present.bit_length() - 1
    larger = sorted({first << shift for first in (below, present) for shift in range(1, 15)})
    for count in [below] * (below < present) + [count for count in larger if count <= _MOST_DEVICES]:
        name = name_for(space.chip.name, count)
        shapes = space.shapes(count) if name else []
        for shape in (shape for shape in shapes if shape.model <= max(8, shapes[0].model)):
            forecasts = map(search.forecast, space.candidates(shape))
            if fitting := [forecast for forecast in forecasts if forecast.fits(search.budget)]:
                best = min(fitting, key=lambda forecast: (not forecast.fits(search.budget, 0.25), forecast.score))
                how = f"{best.candidate.setting}; {size(best.peak_bytes)}"
                if count < present:
                    return f"By estimate, {count} devices would do, since that number divides more arrays ({how})."
                return f"By estimate, the smallest that would do is {name} ({how})."
        if shapes and shapes[0].model >= 64:
            break
    return "By estimate, no other number of these devices would do."
