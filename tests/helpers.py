"""What tests in several folders share."""

import contextlib
import json
import logging
import math
import os
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh

import jaxlayout as jl
from jaxlayout.costs.measure import Measured


def mesh_of(explicit=False, **sizes):
    devices = np.array(jax.devices("cpu")[: math.prod(sizes.values())]).reshape(tuple(sizes.values()))
    return Mesh(devices, tuple(sizes), axis_types=(AxisType.Explicit if explicit else AxisType.Auto,) * len(sizes))


def assert_close(got, want, rtol=1e-4, atol=1e-6):
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=rtol, atol=atol, err_msg=jax.tree_util.keystr(path))


def reference(name):
    """A file of outside reference data, from the folder in JAXLAYOUT_REFERENCE."""
    if "JAXLAYOUT_REFERENCE" not in os.environ:
        pytest.skip("JAXLAYOUT_REFERENCE is not set")
    return json.loads((Path(os.environ["JAXLAYOUT_REFERENCE"]) / name).read_text())


@st.composite
def arrangements(draw, devices):
    sizes = []
    while devices > 1 or not sizes:
        sizes.append(draw(st.sampled_from([n for n in range(devices, 0, -1) if devices % n == 0])))
        devices //= sizes[-1]
        if len(sizes) == 4:
            return [*sizes, devices]
    return sizes


@st.composite
def layouts(draw, devices=(1, 2, 4, 6, 8), min_rank=0):
    """Any valid layout, with tuples in the map and device dimensions of size 1."""
    sizes = draw(arrangements(draw(st.sampled_from(devices))))
    dims = [[] for _ in range(draw(st.integers(min_rank, 3)))]
    for axis in draw(st.permutations(range(len(sizes)))):
        owner = draw(st.integers(-1, len(dims) - 1))
        if owner >= 0:
            dims[owner].append(axis)
    shape = [math.prod(sizes[-1 - a] for a in axes) * draw(st.sampled_from([1, 2, 3, 4, 8])) for axes in dims]
    return jl.TensorLayout(sizes, [axes[0] if len(axes) == 1 else axes or -1 for axes in dims], shape)


def mean_of_microbatches(loss, params, batch, devices, count):
    """What jaxlayout.value_and_grad should give, worked out on one device."""
    fn = jax.jit(jax.value_and_grad(loss))
    runs = jax.tree.map(lambda x: np.asarray(x).reshape(devices, count, -1, *x.shape[1:]), batch)
    results = [fn(params, jax.tree.map(lambda x, j=j: np.concatenate(x[:, j]), runs)) for j in range(count)]
    return jax.tree.map(lambda *xs: np.mean(xs, axis=0), *results)


def gradient_traffic(compiled):
    """A compiled program's collectives on the axis "data"."""
    return [c for c in Measured(compiled).collectives if "data" in c.axes]


@contextlib.contextmanager
def counted_compiles():
    """A list that gains an entry for each XLA compilation inside the block."""
    compiles, handler, logger = [], logging.Handler(), logging.getLogger("jax")
    handler.emit = lambda record: compiles.extend([record] * ("Finished XLA compilation" in record.getMessage()))
    logger.addHandler(handler)
    try:
        with jax.log_compiles():
            yield compiles
    finally:
        logger.removeHandler(handler)
