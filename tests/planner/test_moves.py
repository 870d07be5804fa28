"""Predicted conversions against the programs that they compile to."""

import dataclasses
import itertools
import random

import jax
import pytest
from helpers import mesh_of
from jax.sharding import NamedSharding

import jaxlayout as jl
from jaxlayout.costs.measure import Measured
from jaxlayout.hardware.chips import Chip
from jaxlayout.layout.specs import spec_of
from jaxlayout.planner.apply import convert
from jaxlayout.planner.moves import GATHER_WEIGHT, Moves, Payload, State

BYTES = Chip("one byte a second", 0, 1, 1e30, 1, 1e-9, "")
SHAPE = (64, 64, 1024)


def check(mesh, pairs):
    moves, array = Moves(mesh.abstract_mesh, BYTES), Payload(SHAPE, 4 * 64 * 64 * 1024, False)
    for source, target in pairs(list(itertools.product(moves.layouts(SHAPE), repeat=2))):
        chain = moves.chain(array, State(source), State(target))
        assert (chain[0], chain[-1]) == (source, target)
        start, end = (NamedSharding(mesh, spec_of(dims)) for dims in (source, target))
        fn = jax.jit(lambda x: convert(x, chain, mesh), in_shardings=start, out_shardings=end)  # noqa: B023
        moved = Measured(fn.lower(jax.ShapeDtypeStruct(SHAPE, "float32")).compile()).bytes_received
        predicted = moves.seconds(array, [State(source)], [State(target)])[0, 0]
        direct = jl.route(*(jl.TensorLayout.from_sharding(s, SHAPE) for s in (start, end))).bytes_received
        assert moved == direct <= predicted or predicted / GATHER_WEIGHT - 1 <= moved <= predicted, chain


def test_a_sample_moves_the_predicted_bytes():
    check(mesh_of(a=4, b=2), lambda pairs: random.Random(0).sample(pairs, 12))


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [{"a": 4, "b": 2}, {"a": 2, "b": 2}, {"a": 2, "b": 2, "c": 2}])
def test_many_move_the_predicted_bytes(sizes):
    check(mesh_of(**sizes), lambda pairs: random.Random(1).sample(pairs, 120))


@pytest.mark.tpu
def test_a_sample_moves_the_predicted_bytes_on_tpu():
    check(jl.make_mesh({"a": 4, "b": 2}, topology="v5e:2x4"), lambda pairs: random.Random(2).sample(pairs, 12))


def test_partial_results_cost_a_reduction():
    moves, partial = Moves(mesh_of(a=4), BYTES), State(((), ()), ("a",))
    targets = [State(((), ())), State((("a",), ())), partial]
    assert moves.seconds(Payload((8, 8), 256, True), [partial], targets)[0] == pytest.approx([384, 192, 0])
    assert moves.seconds(Payload((8, 8), 256, False), [partial], targets)[0] == pytest.approx([384, 384, 0])
    assert moves.seconds(Payload((8, 8), 256, True), targets[:1], [partial])[0, 0] == float("inf")


def test_each_axis_is_priced_by_its_own_links():
    """Two nodes of four devices, where the network is a tenth as fast as the links inside a node."""
    chip = dataclasses.replace(BYTES, node_size=4, network_bandwidth=0.1, network_latency=1e-9)
    moves, array, whole = Moves(mesh_of(node=2, a=2, b=2), chip), Payload((8,), 32, False), State(((),))
    partial, split = [State(((),), (axis,)) for axis in moves.axes], [State(((axis,),)) for axis in moves.axes]
    assert moves.seconds(array, partial, [whole])[:, 0] == pytest.approx([320, 32, 32])
    assert moves.seconds(array, split[1:], [whole])[:, 0] == pytest.approx([16 * GATHER_WEIGHT] * 2)
    assert 40 < moves.seconds(array, split[:1], [whole])[0, 0] <= 160 * GATHER_WEIGHT
