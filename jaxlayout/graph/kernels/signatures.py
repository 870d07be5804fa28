"""Reading a kernel's signature, such as ``"b t _, ... -> b t _"``."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxlayout.errors import LayoutError, brief
from jaxlayout.graph.factors import Shapes

Names = tuple[str | None, ...]
"""For each dimension of an array, its name. None: it stays whole."""

_REST = "..."


class Signature(NamedTuple):
    text: str
    operands: list[list[str]]
    results: list[list[str]]

    @classmethod
    def parsed(cls, text: str) -> "Signature":
        if not isinstance(text, str) or text.count("->") != 1:
            raise LayoutError(f'The signature must be text with one arrow, like "b t _ -> b t _", not {brief(text)}.')
        operands, results = ([part.split() for part in side.split(",")] for side in text.split("->"))
        for words in operands + results:
            for word in words:
                if word != _REST and not word.isidentifier():
                    raise LayoutError(
                        f'The signature "{text}" has the word "{word}". Give each dimension a name or "_", '
                        'with spaces between them, or write "..." for the remaining ones.'
                    )
                if word != "_" and words.count(word) > 1:
                    raise LayoutError(f'The signature "{text}" has "{word}" twice in one array. Write "_" for one.')
        known = {"_", _REST, *(word for words in operands for word in words)}
        if new := next((word for words in results for word in words if word not in known), None):
            raise LayoutError(f'In the signature "{text}", no operand has "{new}", so it cannot be cut. Write "_".')
        return cls(text, operands, results)

    def names(self, kind: str, shapes: Shapes) -> tuple[Names, ...]:
        """The names of each array's dimensions. ``kind`` is "operand" or "result"."""
        given = self.operands if kind == "operand" else self.results
        if len(given) != len(shapes):
            raise LayoutError(
                f'The signature "{self.text}" describes {len(given)} {kind}(s), but the kernel has {len(shapes)}. '
                'Give each array its own words, between commas; "..." describes any one array.'
            )
        return tuple(self._matched(f"{kind} {i}", *pair) for i, pair in enumerate(zip(given, shapes, strict=True)))

    def _matched(self, array: str, words: list[str], shape: tuple[int, ...]) -> Names:
        stated = len(words) - (_REST in words)
        if stated > len(shape) or (stated < len(shape) and _REST not in words):
            raise LayoutError(
                f"The kernel's {array} has shape {shape}, but the signature gives it {stated} dimension(s): "
                f'"{" ".join(words)}". Give it one word for each, or add "...".'
            )
        spelled = [each for word in words for each in (["_"] * (len(shape) - stated) if word == _REST else [word])]
        return tuple(None if word == "_" else word for word in spelled)

    def require_one_size_each(self, names: Sequence[Names], shapes: Shapes) -> None:
        """``names`` and ``shapes`` are those of the operands, and then perhaps of the results."""
        seen: dict[str, tuple[int, str]] = {}
        for i, (own, shape) in enumerate(zip(names, shapes, strict=True)):
            array = f"operand {i}" if i < len(self.operands) else f"result {i - len(self.operands)}"
            for d, (name, size) in enumerate(zip(own, shape, strict=True)):
                here = f"dimension {d} of {array}"
                if name is not None and seen.setdefault(name, (size, here))[0] != size:
                    raise LayoutError(
                        f'In the signature "{self.text}", "{name}" has size {seen[name][0]} in {seen[name][1]}, '
                        f'but {size} in {here}. Write "_" for a dimension that must stay whole.'
                    )

    def require_whole(self, names: Sequence[Names], whole: Shapes, on_piece: Shapes) -> None:
        """A result's dimensions that have no name must be as long on a piece as on the whole."""
        for i, (own, before, after) in enumerate(zip(names, whole, on_piece, strict=True)):
            sizes = zip(own, before, after, strict=False)
            if len(before) != len(after) or any(name is None and old != new for name, old, new in sizes):
                raise LayoutError(
                    f'By the signature "{self.text}", only the named dimensions of result {i} may change, but its '
                    f"shape is {before} on the whole and {after} on a piece. Name each dimension that follows an "
                    'operand\'s, or write "_" in the operand.'
                )
