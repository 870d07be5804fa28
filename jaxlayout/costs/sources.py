"""The user's line behind a compiled instruction."""

import os
import re
from collections import deque
from collections.abc import Iterator

from jaxlayout.costs.hlo import Module, Site

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_REPORT = os.path.dirname(__file__) + os.sep
_INSTALLED = re.compile(r"[\\/](?:site-packages|dist-packages|lib[\\/]python[\d.]+)[\\/]")
_REACH = 64
"""How many instructions downstream are searched for a line."""


def source_of(module: Module, site: Site) -> str:
    """``file:line``, or "". What the compiler added has no line, and takes that of the first reader of its result."""
    queue, seen = deque([site]), {site.instruction}
    while queue and len(seen) < _REACH:
        here = queue.popleft()
        if line := _own(module, here):
            return line
        users = [here.beside(user) for user in here.instruction.computation.users[here.instruction]]
        queue.extend(new := [s for s in users or ([here.caller] if here.callers else []) if s.instruction not in seen])
        seen.update(s.instruction for s in new)
    return ""


def is_library(file: str) -> bool:
    return file.startswith(_PACKAGE) or bool(_INSTALLED.search(file))


def _own(module: Module, site: Site) -> str:
    """The innermost frame outside installed packages, or failing that the innermost."""
    frames = list(_frames(module, site))
    return next((line for line in frames if not is_library(line)), frames[0] if frames else "")


def _frames(module: Module, site: Site) -> Iterator[str]:
    if file := site.instruction.find(r'source_file="((?:[^"\\]|\\.)*)"'):
        line = site.instruction.find(r"source_line=(\d+)")
        yield f"{_unescaped(file)}:{line}"
        return
    frames, frame = module.tables["StackFrames"], int(site.instruction.find(r"stack_frame_id=(\d+)") or 0)
    # The first frame has no parent, which shows by how much this version of XLA shifts the ids that it prints.
    shift = _field(frames[1], "parent_frame_id") if frames else 0
    while frame in frames:
        location = module.tables["FileLocations"][_field(frames[frame], "file_location_id")]
        file = _unescaped(module.tables["FileNames"][_field(location, "file_name_id")][1:-1])
        if file.startswith(_REPORT):  # what lies above only asked for the report
            return
        yield f"{file}:{_field(location, 'line')}"
        frame = min(_field(frames[frame], "parent_frame_id") - shift, frame - 1)


def _field(text: str, name: str) -> int:
    return int(re.findall(rf"\b{name}=(\d+)", text)[0])


def _unescaped(text: str) -> str:
    return text.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")


def brief(source: str) -> str:
    """A source line without its folders, for tables."""
    return os.path.basename(source) or "(no line)"
