"""The user's line behind a compiled instruction."""

import os
import re
from collections import deque
from collections.abc import Iterator

from jaxlayout.costs.hlo import Module, Site

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_REPORT = os.path.dirname(__file__) + os.sep
_MODELS = os.path.join(_PACKAGE, "demo", "")
_LIBRARIES = re.compile(r"-packages/(?:chex|equinox|flax|haiku|jax|optax)/|/lib/python[\d.]+/(?!\w+-packages/)")
_REACH = 64
"""How many instructions downstream are searched for a line."""


def source_of(module: Module, site: Site) -> str:
    """``file:line``, or "". What the compiler added has no line, and takes that of the first reader of its result."""
    queue, seen = deque([site]), {site.instruction}
    while queue and len(seen) < _REACH:
        here = queue.popleft()
        if line := _own(module, here):
            return line
        queue.extend(new := [reader for reader in _readers(module, here) if reader.instruction not in seen])
        seen.update(s.instruction for s in new)
    return ""


def _readers(module: Module, site: Site) -> list[Site]:
    """The users of a value. One that was hoisted out of a loop is followed back in."""
    found, users = [], site.instruction.computation.users
    for user in users[site.instruction]:
        loop = next((each for each in users[user] if each.opcode == "while"), None) if user.opcode == "tuple" else None
        if loop is None:
            found.append(site.beside(user))
            continue
        body, slot = module.callee(loop, "body"), user.operands.index(site.instruction)
        reads = (read for read in body.instructions.values() if read.opcode == "get-tuple-element")
        own = (
            read for read in reads if read.operands[0].opcode == "parameter" and read.attribute("index") == str(slot)
        )
        found += [Site(reader, (*site.callers, loop)) for read in own for reader in body.users[read]]
    return found or ([site.caller] if site.callers else [])


def is_library(file: str) -> bool:
    ours = file.startswith(_PACKAGE) and not file.startswith(_MODELS)
    return ours or bool(_LIBRARIES.search(file.replace(os.sep, "/")))


def _own(module: Module, site: Site) -> str:
    """The innermost frame outside JAX's libraries, or failing that the innermost."""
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
