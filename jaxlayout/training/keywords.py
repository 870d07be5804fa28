"""A setting as the keywords of the public functions."""

from typing import Any

from jax.sharding import PartitionSpec

from jaxlayout.gradients.batch import is_named_data
from jaxlayout.layout.specs import Axes, spec_of
from jaxlayout.training.settings import MeshShape, Setting
from jaxlayout.training.space import Candidate, Space


def axes_argument(axes: Axes) -> str | Axes | None:
    return axes[0] if len(axes) == 1 else axes or None


def optimizer_keywords(setting: Setting) -> dict[str, Any]:
    """Those of ``shard_optimizer`` that differ from its defaults."""
    return {name: x for name, x in {"over": axes_argument(setting.over), "offload": setting.offload}.items() if x}


def gradient_keywords(setting: Setting, space: Space) -> dict[str, Any]:
    """Those of ``value_and_grad`` that differ from its defaults."""
    form, shape = space.job.form, setting.mesh
    is_guessed = all(is_named_data(axis) == (axis in shape.data_axes) for axis, _ in shape.sizes)
    is_guessed &= all(axis in (*shape.data_axes, "model") for axis, _ in shape.sizes)
    keywords = {
        "microbatches": setting.microbatches > 1 and setting.microbatches,
        "shard_accumulators": setting.shard_accumulators,
        "remat": setting.remat,
        "layered": setting.layered > 1 and (setting.layered == setting.microbatches or setting.layered),
        "reduce_dtype": space.pins.reduce_dtype is not None and space.pins.reduce_dtype.name,
        "tile": setting.tile or False,
        "whole_batch": space.whole_batch,
        "has_aux": form.has_aux,
        "has_state": form.has_state,
        "weighted": form.weighted,
        "batch_axes": not (is_guessed or shape.sequence_axes) and shape.data_axes,
        "batch_spec": sequence_spec(shape) or False,
    }
    return {name: x for name, x in keywords.items() if x is not False}


def pinning_keywords(candidate: Candidate, space: Space) -> dict[str, Any]:
    """Those with which ``plan_training`` makes the same plan."""
    setting = candidate.setting
    return setting._asdict() | {
        "mesh": dict(setting.mesh.sizes),
        "rules": candidate.placement.rules[0],
        "fsdp": axes_argument(setting.fsdp) or False,
        "over": axes_argument(setting.over) or False,
        "layered": setting.layered > 1 and setting.layered,
        "tile": setting.tile or False,
        "whole_batch": space.whole_batch,
        "batch_spec": sequence_spec(setting.mesh),
    }


def sequence_spec(shape: MeshShape) -> PartitionSpec | None:
    """The ``batch_spec`` of a mesh with a sequence axis."""
    return spec_of([shape.data_axes, shape.sequence_axes]) if shape.sequence_axes else None
