"""The user's own line behind an op that a library made."""

import os
import re

from jax.extend import source_info_util

from jaxlayout.errors import in_cell
from jaxlayout.graph.jaxpr import Op

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MODELS = os.path.join(_PACKAGE, "demo", "")
_LIBRARIES = re.compile(r"[/\\](?:site|dist)-packages[/\\]|/lib/python[\d.]+/|^<frozen ")
_FRAMES = 200


def user_line(op: Op) -> str:
    """The innermost ``file:line:column (function)`` outside jaxlayout and installed packages, if there is one."""
    if not (source := op.source) or _is_users(source):
        return source
    with op.context():
        frames = source_info_util.summarize(source_info_util.current(), _FRAMES).splitlines()
    return next((in_cell(frame) for frame in reversed(frames) if _is_users(frame)), source)


def _is_users(frame: str) -> bool:
    """The demo's model counts as a user's, as it does in a report."""
    return frame.startswith(_MODELS) or not (frame.startswith(_PACKAGE) or _LIBRARIES.search(frame))
