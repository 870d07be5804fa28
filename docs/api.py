"""Writes api.md from the public docstrings: ``python docs/api.py``.

It reads the source's own text, so that the page is the same on every version of Python and JAX.
"""

import ast
import copy
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

import jaxlayout

PAGE = Path(__file__).with_suffix(".md")
_WIDTH = 100


def reference() -> str:
    names = sorted(jaxlayout.__all__, key=lambda name: (name[0].isupper(), name))
    blocks = [
        "# API reference",
        "`python docs/api.py` makes this page from the docstrings. Every name is reached as `jaxlayout.NAME`.",
        textwrap.fill(" · ".join(f"[`{name}`](#{anchor})" for name, anchor in _anchors(names)), 120),
    ]
    for name in names:
        (node,) = ast.parse(inspect.getsource(inspect.unwrap(getattr(jaxlayout, name)))).body
        blocks += [f"## `{name}`", *(_class(node) if isinstance(node, ast.ClassDef) else _function(node))]
    return "\n\n".join(blocks) + "\n"


def _anchors(names: list[str]) -> Iterator[tuple[str, str]]:
    """``plan`` and ``Plan`` have one anchor, so the second is reached through the first."""
    return ((name, name.lower()) for name in names if name == name.lower() or name.lower() not in names)


def _function(node: ast.FunctionDef) -> Iterator[str]:
    arguments = _arguments(node)
    call = f"{node.name}({', '.join(arguments)})"
    if len(call) > _WIDTH:
        call = "\n".join([f"{node.name}(", *(f"    {argument}," for argument in arguments), ")"])
    yield f"```text\n{call}\n```"
    yield from _docstring(ast.get_docstring(node) or "")


def _arguments(node: ast.FunctionDef) -> list[str]:
    """Without annotations, which often name internal types."""
    bare = copy.deepcopy(node.args)
    for each in ast.walk(bare):
        if isinstance(each, ast.arg):
            each.annotation = None
    return [text for text in re.split(r", (?![^(]*\))", ast.unparse(bare)) if text not in ("self", "cls", "")]


def _class(node: ast.ClassDef) -> Iterator[str]:
    yield from _docstring(ast.get_docstring(node) or "")
    rows = []
    for item, after in itertools.zip_longest(node.body, node.body[1:]):
        if isinstance(item, ast.AnnAssign):
            is_described = isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
            rows.append((ast.unparse(item.target), after.value.value if is_described else ""))
        elif isinstance(item, ast.FunctionDef):
            is_property = any(ast.unparse(each).endswith("property") for each in item.decorator_list)
            call = "" if is_property else f"({', '.join(_arguments(item))})"
            rows.append((item.name + call, (ast.get_docstring(item) or "").partition(">>>")[0]))
    if public := [row for row in rows if not row[0].startswith("_")]:
        yield _table("Member", public)


def _docstring(text: str) -> Iterator[str]:
    for paragraph in filter(None, text.split("\n\n")):
        if paragraph.startswith("Args:"):
            entries = re.split(r"\n    (?! )", paragraph)[1:]
            yield _table("Argument", [tuple(entry.split(": ", 1)) for entry in entries])
        elif paragraph.startswith((">>>", " ")):
            yield f"```text\n{textwrap.dedent(paragraph)}\n```"
        else:
            yield paragraph.replace("``", "`")


def _table(title: str, rows: list[tuple[str, ...]]) -> str:
    def cell(text: str) -> str:
        return " ".join(text.split()).replace("``", "`").replace("|", "\\|")

    return "\n".join([f"| {title} | Meaning |", "|---|---|", *(f"| `{name}` | {cell(text)} |" for name, text in rows)])


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
