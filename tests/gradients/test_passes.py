"""Each pass on a small graph: what it changes, and that the graph still computes the same."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, mesh_of
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from jaxlayout.gradients import pipeline
from jaxlayout.gradients.context import Context, Target
from jaxlayout.graph import verifier
from jaxlayout.graph.jaxpr import Graph, trace
from jaxlayout.graph.walk import replay, walk

RNG = np.random.default_rng(0)
W, X = np.float32(RNG.normal(size=(8, 16))), np.float32(RNG.normal(size=(8, 6, 8)))
PASSES = {transform.__name__: transform for transform in pipeline.PASSES}
LANDMARKS = ("dot_general", "microbatches", "scan", "gather_weight", "reduce_gradient", "shard_map")


def mean(w, x):
    return jnp.tanh(x @ w).mean()


def outline(graph):
    """The landmarks among the ops, with those in a loop in brackets after it."""
    words = []
    for op in graph.ops:
        words += [op.name] * (op.name in LANDMARKS)
        words += [f"[{outline(op.bodies[0])}]"] if op.name in ("microbatches", "scan") else []
    return " ".join(words).replace("dot_general", "dot")


def before_and_after(name, loss=mean, fsdp=False, **settings):
    """The outlines on both sides of one pass. The whole pipeline must give plain JAX's result."""
    layout = (("data",) if fsdp else (), ())
    targets = Target("loss", (), (), jnp.float32), Target("w", layout, layout, jnp.float32)
    context = Context(mesh_of(data=2), (layout,), ((("data",), (), ()),), ("data",), targets, whole_batch=True)
    context = dataclasses.replace(context, **settings)
    calls = 1 if context.whole_batch else context.microbatches
    graph, _ = trace(jax.value_and_grad(loss), W, X[: len(X) // calls])
    number = list(PASSES).index(name)
    before = pipeline.run_passes(graph, context, pipeline.PASSES[:number])
    after = PASSES[name](before, context)
    final = pipeline.run_passes(after, context, pipeline.PASSES[number + 1 :])
    got = jax.jit(lambda *args: [x / calls for x in replay(final, args)])(W, X)
    assert_close(got, jax.value_and_grad(loss)(W, X), atol=1e-5)
    return before, after


def outlines(*args, **options):
    return tuple(map(outline, before_and_after(*args, **options)))


@pytest.mark.parametrize("name", [name for name in PASSES if name != "insert_collectives"])
def test_a_pass_with_nothing_to_do_gives_the_same_graph(name):
    graph, _ = trace(jax.value_and_grad(mean), W, X)
    assert PASSES[name](graph, Context(mesh_of(data=2), (((), ()),), ((("data",), (), ()),), ("data",))) is graph


def test_cut_batch_makes_one_loop_of_a_mean():
    assert outlines("cut_batch", microbatches=2) == ("dot dot", "microbatches [dot dot]")


def test_cut_batch_counts_tokens_before_the_loop():
    def loss(w, x):
        return jnp.tanh(x @ w).sum() / (x > 0).sum()

    assert outlines("cut_batch", loss, microbatches=2)[1] == "microbatches [dot dot]"


def test_cut_batch_ends_a_loop_where_rows_meet():
    def loss(w, x):
        return jnp.tanh(x @ w).sum((1, 2)).sort() @ jnp.arange(8.0)

    after = outlines("cut_batch", loss, microbatches=2)[1]
    assert after.startswith("microbatches [dot] ") and after.count("microbatches") > 1


def test_scale_last_spares_the_second_forward_pass():
    def loss(w, x):
        return jnp.sqrt(jnp.square(x @ w).mean())

    context = Context(mesh_of(data=2), (((), ()),), ((("data",), (), ()),), ("data",), microbatches=2, whole_batch=True)
    before, after = (PASSES["cut_batch"](x, context) for x in before_and_after("scale_last", loss, microbatches=2))
    assert (outline(before), outline(after)) == ("microbatches [dot] microbatches [dot dot]", "microbatches [dot dot]")


def test_scale_last_leaves_a_backward_pass_that_is_not_linear():
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (g.clip(-1e-3, 1e-3),))
    before, after = before_and_after(
        "scale_last", lambda w, x: jnp.sqrt(jnp.square(clipped(x @ w)).mean()), microbatches=2
    )
    assert after is before


def test_repeat_for_microbatches():
    assert outlines("repeat_for_microbatches", microbatches=2, whole_batch=False) == (
        "dot dot",
        "microbatches [dot dot]",
    )


def test_tile_large_values():
    before, after = before_and_after("tile_large_values", tile=600)
    assert (outline(before), outline(after)) == ("dot dot", "scan [dot dot]")
    largest = [max(op.outputs[0].nbytes for op, _ in walk(x) if op.name == "tanh") for x in (before, after)]
    assert largest[0] == 8 * 6 * 16 * 4 and largest[1] <= 2 * 600


def test_insert_collectives():
    after = outlines("insert_collectives", fsdp=True, microbatches=2)[1]
    assert after == "microbatches [gather_weight dot dot reduce_gradient] shard_map"
    assert outlines("insert_collectives", microbatches=2)[1] == "microbatches [dot dot] shard_map shard_map"


def test_schedule_loops():
    assert (
        outlines("schedule_loops", fsdp=True, microbatches=2)[1]
        == "scan [gather_weight dot dot reduce_gradient] shard_map"
    )
    layered = outlines("schedule_loops", fsdp=True, microbatches=2, layered=2)[1]
    assert layered.startswith("gather_weight scan [dot] scan [dot] reduce_gradient")


def test_lower_collectives():
    assert outlines("lower_collectives", fsdp=True, microbatches=2)[1].startswith("scan [shard_map dot dot shard_map]")


def test_a_scope_of_the_users_is_not_taken_for_a_collective():
    mesh = mesh_of(data=2)

    def loss(w, x):
        with jax.named_scope("reduce_gradient"):
            energy = jax.shard_map(jnp.square, mesh=mesh, in_specs=P("data"), out_specs=P("data"))(x)
        return mean(w, x) + energy.mean()

    before_and_after("schedule_loops", loss, fsdp=True, microbatches=2, layered=2, whole_batch=False)


def test_the_verifier_finds_a_value_that_is_read_too_early_or_made_twice():
    graph, _ = trace(lambda x: jnp.sin(jnp.cos(x)), X)
    assert not verifier.faults(graph)
    assert "has not made" in verifier.faults(Graph(graph.inputs, graph.ops[::-1], graph.outputs))[0]
    assert "made elsewhere" in verifier.faults(Graph(graph.inputs, graph.ops * 2, graph.outputs))[0]


def test_a_variable_dumps_the_graph_between_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXLAYOUT_DUMP_TO", str(tmp_path / "graphs"))
    tx = jl.shard_optimizer(optax.sgd(0.1), jl.param_shardings(W, mesh_of(data=2), P()))
    jax.eval_shape(jl.value_and_grad(mean, tx, microbatches=2, whole_batch=True), W, X)
    dumps = {path.stem.partition("-")[2]: path.read_text("utf-8") for path in (tmp_path / "graphs").iterdir()}
    assert dumps.keys() == {"traced", "cut_batch", "insert_collectives", "schedule_loops"}
    assert "microbatches × 2" in dumps["cut_batch"] and "test_passes.py" in dumps["traced"]
