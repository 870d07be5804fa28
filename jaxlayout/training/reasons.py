"""Why each setting was chosen: what the best candidate that differs in it would cost."""

from collections.abc import Callable, Iterator

from jaxlayout.display.parts import Cell, Toned, counted
from jaxlayout.errors import listing
from jaxlayout.layout import specs
from jaxlayout.training.search import Forecast, Search
from jaxlayout.training.settings import MeshShape, Setting, is_size
from jaxlayout.units import size

_PINNED = Toned("pinned", "quiet")


class Reasons:
    def __init__(self, search: Search, chosen: Forecast, forecasts: list[Forecast]) -> None:
        self._budget, self._space, self._chosen, self._forecasts = search.budget, search.space, chosen, forecasts
        self._setting = chosen.candidate.setting

    def rows(self) -> Iterator[list[Cell]]:
        """A keyword, its value and the reason, for each setting that could matter."""
        setting, space = self._setting, self._space
        yield ["mesh", str(setting.mesh), self._mesh()]
        if setting.mesh.model > 1:
            yield self._rules()
        if setting.mesh.batch_axes:
            gathered = self._chosen.candidate.placement.gathered_axes
            if gathered and not setting.fsdp:
                yield ["fsdp", specs.quoted(gathered), Toned("the model's own layouts say so", "quiet")]
            else:
                yield self._switch(
                    "fsdp", specs.quoted(setting.fsdp), "the weights are small, or their layout is fixed"
                )
            free = Toned("splitting the optimizer's state moves no more bytes", "quiet")
            yield ["over", specs.quoted(setting.over) or "no", free if space.pins.over is None else _PINNED]
        yield self._microbatches()
        if setting.microbatches > 1 and setting.mesh.batch_axes:
            if setting.shard_accumulators or not self._chosen.candidate.placement.gathered_axes:
                yield self._switch("shard_accumulators", "yes" * setting.shard_accumulators, "it would save nothing")
            layered = f"{setting.layered} at a time" if setting.layered > 1 else ""
            yield self._switch("layered", layered, "it needs remat, and FSDP or sharded accumulators")
        kept = f"keep {size(setting.remat)}" if is_size(setting.remat) else "yes" * bool(setting.remat)
        yield self._switch("remat", kept, "recomputing would gain nothing")
        yield self._switch("tile", size(setting.tile) if setting.tile else "", "no value is too large")
        only = "a CPU has no other memory" if space.platform == "cpu" else "the state is small"
        yield self._switch("offload", "yes" * setting.offload, only)

    def _mesh(self) -> Cell:
        shape = self._setting.mesh
        if self._space.meshes.is_pinned:
            return _PINNED
        if shape.devices == 1:
            return ""
        only = "the layouts divide on no other" if shape.data < shape.devices else "another axis would gain nothing"
        return self._against(lambda other: other.mesh != shape, lambda other: str(other.mesh), only)

    def _rules(self) -> list[Cell]:
        every = self._chosen.candidate.placement.rules
        split = [pattern for rules in every for pattern, spec in rules.items() if specs.used_axes(spec)]
        names = listing([pattern.strip("^$").replace(r"\d+", "*").replace("\\", "") for pattern in split], 4)
        chosen = Toned("they move the fewest bytes, for the weights that had no layout; see code", "quiet")
        return ["rules", f"split {names or 'nothing'}", chosen if self._space.pins.rules is None else _PINNED]

    def _microbatches(self) -> list[Cell]:
        count, space = self._setting.microbatches, self._space
        rows = self._setting.rows_each(space.job.rows)
        only = "there are no more rows" if rows == 1 else "see below" if space.whole_batch else "whole_batch=False"
        why = self._against(
            lambda other: other.microbatches != count, lambda x: f"with {x.microbatches}, the best", only
        )
        value = f"{count} × {counted(rows, 'row')} a device"
        return ["microbatches", value, why if space.pins.microbatches is None else _PINNED]

    def _switch(self, keyword: str, value: str, only: str) -> list[Cell]:
        """``value`` is empty for a setting that is off."""

        def differs(other: Setting) -> bool:
            is_on = other.layered > 1 if keyword == "layered" else bool(getattr(other, keyword))
            return is_on != bool(value)

        only = "see below" if keyword in self._space.dropped else only
        why = self._against(differs, lambda _: "without it, the best" if value else "with it, the best", only)
        return [keyword, value or "no", why if getattr(self._space.pins, keyword) is None else _PINNED]

    def _against(self, differs: Callable[[Setting], bool], name: Callable[[Setting], str], only: str) -> Cell:
        """``only`` is what to say if no candidate differs."""
        others = [x for x in self._forecasts if differs(x.candidate.setting)]
        if not differs(self._setting._replace(mesh=MeshShape((), ()))):  # any other setting is judged on this mesh
            others = [x for x in others if x.candidate.setting.mesh == self._setting.mesh]
        if not others:
            return Toned(only, "quiet")
        fitting = [x for x in others if x.fits(self._budget)]
        if not fitting:
            least = min(others, key=lambda x: x.peak_bytes)
            return f"{name(least.candidate.setting)} needs {size(least.peak_bytes)}"
        best = min(fitting, key=lambda x: x.score)
        slower = best.seconds / self._chosen.seconds - 1
        within = " where it fits" if any(x.seconds < best.seconds for x in others if not x.fits(self._budget)) else ""
        if slower < 0.01 and self._space.is_sketch(best.candidate.setting):  # whose time is only a lower bound
            return f"{name(best.candidate.setting)} is no faster"
        if slower >= 0.01:
            return f"{name(best.candidate.setting)} is {slower:.0%} slower{within}"
        return f"{name(best.candidate.setting)} {'is about as fast' if slower > -0.03 else 'may be faster, if it fits'}"
