"""MindSpore strategy files."""

import json
import os
import re
from typing import Any

from jaxlayout.errors import LayoutError, integer
from jaxlayout.layout.model import TensorLayout, device_count

MAX_BYTES = 64 * 2**20
_REQUIRED = ("dev_matrix", "tensor_map", "tensor_shape")
_GET_JSON = 'Have MindSpore write JSON, by giving the strategy file a name that ends in ".json".'


class Strategy(dict[str, TensorLayout]):
    """Layouts by parameter name. ``ranks[name]`` lists the ranks of the pipeline stage that holds one."""

    ranks: dict[str, range]


def read_strategy(path: str | os.PathLike[str], *, stage: int | None = None) -> Strategy:
    """``{name: TensorLayout}`` from a MindSpore strategy file in JSON form, with optimizer sharding applied.

    Names lose the ``STAGE-`` prefix of a merged file. Rank r of a layout is ``result.ranks[name][r]`` in the whole
    job. ``stage`` keeps only that pipeline stage. The result works as the rules of ``param_shardings``.
    """
    document = _load(path)
    items = document.get("parallel_layout_item") if isinstance(document, dict) else None
    if not isinstance(items, dict):
        raise LayoutError(f'{path} has no "parallel_layout_item" object. Pass a strategy file that MindSpore saved.')
    merged = all(re.match(r"[0-9]{1,9}-", key) for key in items)
    result, stages = Strategy(), set()
    result.ranks = {}
    for key, item in sorted(items.items()):
        prefix, _, name = key.partition("-") if merged else ("", "", key)
        try:
            owner = int(prefix) if merged else integer(document.get("current_stage", 0), "current_stage", 0)
            layout = _layout(item)
        except LayoutError as error:
            raise LayoutError(f"{path}: {key}: {error}") from None
        stages.add(owner)
        if stage not in (None, owner):
            continue
        if name in result:
            raise LayoutError(f"{path}: {name} is in several pipeline stages. Read one at a time, with stage={owner}.")
        result[name] = layout
        result.ranks[name] = range(owner * device_count(layout), (owner + 1) * device_count(layout))
    if stage is not None and stage not in stages:
        raise LayoutError(f"{path} has no stage {stage!r}. Its stages are {sorted(stages)}.")
    return result


def _load(path: str | os.PathLike[str]) -> Any:
    with open(path, "rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise LayoutError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Pass the strategy, not the weights.")
    if not data.strip():
        raise LayoutError(f"{path} is empty. Save the strategy again.")
    if data.startswith(b"\x08"):  # the tag of its first field, current_stage
        raise LayoutError(f"{path} is a protobuf strategy file, which has no tensor shapes. {_GET_JSON}")
    try:
        return json.loads(data, object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        raise LayoutError(f"{path} is not valid JSON: {error}. Repair it there, or save it again.") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if found.setdefault(key, value) != value:
            raise ValueError(f'the key "{key}" comes twice, with different values')
    return found


def _layout(item: Any) -> TensorLayout:
    if missing := [key for key in _REQUIRED if not isinstance(item, dict) or key not in item]:
        raise LayoutError(f"{', '.join(missing)} missing. {_GET_JSON}")
    pieces = item.get("param_split_shape") or []
    if not isinstance(pieces, list) or any(piece != pieces[0] for piece in pieces):
        raise LayoutError(f"param_split_shape {pieces} is uneven, and JAX splits evenly. Pad the pieces to one size.")
    layout = TensorLayout(*(item[key] for key in _REQUIRED))
    size = integer(item.get("opt_weight_shard_size", 0), "opt_weight_shard_size", -1)
    if size == 0 or (size == -1 and layout.is_fully_split):
        return layout
    return layout.opt_shard(None if size == -1 else size)
