"""What only a TPU's or a GPU's compiler does, and the time model, against figures worked out by hand."""

import jax
import jax.numpy as jnp
import pytest
from helpers import mesh_of
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from jaxlayout import compat
from jaxlayout.costs.measure import Program

V5E, H100 = pytest.param("v5e:2x4", marks=pytest.mark.tpu), pytest.param("h100:8", marks=pytest.mark.gpu)
ROUND = jl.Chip("round", 0, 1e12, 1e11, 1e9, 0, vector_flops=1e12)


def shaped(mesh, shape, *spec, dtype="float32", memory_kind=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec), memory_kind=memory_kind))


def constrained(x, mesh, *spec):
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec)))


def manual(mesh, body):
    everywhere = P(mesh.axis_names)
    return jax.shard_map(body, mesh=mesh, in_specs=everywhere, out_specs=everywhere, check_vma=False)


def test_time_adds_up_kernels_loops_and_collectives():
    mesh, n = mesh_of(data=8), 1024

    def body(x):
        return jax.lax.fori_loop(0, 5, lambda _, x: jax.lax.psum(x @ x, "data"), x)

    costs = jl.report(manual(mesh, body), shaped(mesh, (8 * n, n), "data"), chip=ROUND)
    reduction, product = 5 * 2 * 4 * n**2 * 7 / 8 / 1e9, 5 * 2 * n**3 / 1e12
    assert list(costs.time_spent.items())[:2] == [
        ("collectives over data (ring)", pytest.approx(reduction)),
        ("arithmetic", pytest.approx(product)),
    ]
    assert costs.seconds == pytest.approx(reduction + product, rel=0.02)
    assert costs.utilization == pytest.approx(product / costs.seconds, rel=1e-3)
    assert "bound by collectives over data" in str(costs)


def test_a_loop_over_rows_reads_and_writes_only_each_row():
    x = jax.ShapeDtypeStruct((100, 2**16), "float32")
    costs = jl.report(lambda x: jax.lax.map(jnp.negative, x), x, chip=ROUND)
    assert 2 <= costs.seconds / (100 * 4 * 2**16 / 1e11) <= 6  # were whole arrays charged it would be 200


@pytest.mark.gpu
def test_a_gpus_cumulative_sum_is_counted():
    x = shaped(jl.make_mesh({"data": 8}, topology="h100:8"), (64, 2048), "data")
    costs = jl.report(lambda x: jnp.cumsum(x, 1), x)
    assert not costs.uncounted and costs.flops >= 8 * 2048


def test_jax_still_refuses_nested_compiler_options_in_the_words_that_are_looked_for():
    inner = jax.jit(jnp.sin, compiler_options={"xla_embed_ir_in_executable": True})
    with pytest.raises(ValueError) as caught:
        jax.make_jaxpr(lambda x: inner(x))(1.0)
    assert compat.is_nested_options_error(caught.value)


@pytest.mark.parametrize(
    ("topology", "dtype", "precision", "peak"),
    [
        *(
            pytest.param("v5e:2x4", *case, marks=pytest.mark.tpu)
            for case in [("bfloat16", None, 197e12), ("float32", "highest", 197e12 / 6), ("int8", None, 394e12)]
        ),
        *(
            pytest.param("h100:8", *case, marks=pytest.mark.gpu)
            for case in [
                ("bfloat16", None, 990e12),
                ("float32", None, 495e12),
                ("float32", "highest", 67e12),
                ("int8", None, 1980e12),
                ("float8_e4m3fn", None, 1980e12),
            ]
        ),
    ],
)
def test_a_large_product_runs_at_its_types_peak(topology, dtype, precision, peak):
    mesh, n = jl.make_mesh({"data": 8}, topology=topology), 8192
    result = {"int8": "int32", "float8_e4m3fn": "bfloat16"}.get(dtype, dtype)

    def product(a, b):
        return jnp.einsum("ik,jk->ij", a, b, precision=precision, preferred_element_type=result)

    chip = jl.Chip.like(mesh.devices.flat[0].device_kind).at_peak()
    a, b = shaped(mesh, (8 * n, n), "data", dtype=dtype), shaped(mesh, (n, n), dtype=dtype)
    costs = jl.report(product, a, b, chip=chip)
    assert next(iter(costs.time_spent)) == "arithmetic"
    assert costs.time_spent["arithmetic"] == pytest.approx(2 * n**3 / peak, rel=0.01)


@pytest.mark.parametrize("topology", [V5E, H100])
def test_a_collective_hides_behind_work_that_does_not_need_it(topology):
    mesh = jl.make_mesh({"data": 8}, topology=topology)
    a, w = shaped(mesh, (8 * 8192, 8192), "data", dtype="bfloat16"), shaped(mesh, (8192, 8192), dtype="bfloat16")
    x = shaped(mesh, (4096, 2048), "data")

    def both(a, w, x):
        return a @ w, constrained(x, mesh)

    def waiting(costs):
        return sum(seconds for cause, seconds in costs.time_spent.items() if cause.startswith("collectives"))

    alone, together = jl.report(lambda x: constrained(x, mesh), x), jl.report(both, a, w, x)
    assert together.bytes_received == alone.bytes_received == 4 * 4096 * 2048 * 7 / 8
    assert waiting(together) == 0 < waiting(alone)


@pytest.mark.tpu
def test_a_gather_that_runs_on_into_a_loop_counts_once():
    mesh = jl.make_mesh({"data": 8}, topology="v5e:2x4")

    def loss(params, tokens):
        return jnp.square(jnp.tanh(constrained(params["embed"][tokens], mesh, "data")) @ params["out"]).mean()

    def total(params, batches):
        def add(sums, tokens):
            return constrained(jax.tree.map(jnp.add, sums, jax.grad(loss)(params, tokens)), mesh, "data"), None

        return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), batches)[0]

    params = {"embed": shaped(mesh, (8192, 256), "data"), "out": shaped(mesh, (256, 128), "data")}
    costs = jl.report(total, params, shaped(mesh, (4, 16, 1024), None, "data", dtype="int32"))
    # In each of four micro-batches: the table, and the table's accumulator.
    assert [c.count for c in costs.collectives if c.kind == "all-gather" and "8192" in c.shape] == [4, 4]


BLOCK = 256 * 128 * 4
ACROSS = {
    "all-reduce": (lambda x: jax.lax.psum(x, "a"), BLOCK),
    "all-gather": (lambda x: jax.lax.all_gather(x, "a", tiled=True), BLOCK),
    "reduce-scatter": (lambda x: jax.lax.psum_scatter(x, "a", tiled=True), BLOCK / 2),
    "all-to-all": (lambda x: jax.lax.all_to_all(x, "a", 0, 0, tiled=True), BLOCK / 2),
    "collective-permute": (lambda x: jax.lax.ppermute(x, "a", [(0, 1), (1, 0)]), BLOCK),
}


@pytest.mark.parametrize(
    "where",
    [
        pytest.param({"topology": "v5e:2x2", "slices": 2}, marks=pytest.mark.tpu),
        pytest.param({"topology": "v5e:2x2", "slices": 4}, marks=pytest.mark.tpu),
        pytest.param({"topology": "h100:2x4"}, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("kind", ACROSS)
def test_traffic_between_slices_and_nodes(where, kind):
    mesh, (across, received) = jl.make_mesh({"a": 2, "b": -1, "c": 4}, **where), ACROSS[kind]
    step = manual(mesh, lambda x: (across(x), jax.lax.psum(2 * x, "c")))
    costs = jl.report(step, shaped(mesh, (mesh.size * 256, 128), mesh.axis_names))
    found = {(c.kind, c.axes): c.bytes_received for c in costs.collectives}
    assert found == {(kind, ("a",)): received, ("all-reduce", ("c",)): 2 * BLOCK * 3 / 4}
    assert "collectives over a (network)" in costs.time_spent and costs.uncounted == ()


@pytest.mark.tpu
def test_offloaded_state_costs_the_hosts_link():
    mesh = jl.make_mesh({"data": 8}, topology="v5e:2x4")
    held = shaped(mesh, (8192, 4096), "data", memory_kind="pinned_host")

    def step(held):
        return jax.device_put(2 * jax.device_put(held, jax.memory.Space.Device), jax.memory.Space.Host)

    costs = jl.report(jax.jit(step, donate_argnums=0, out_shardings=held.sharding), held)
    assert (costs.host_bytes, costs.uncounted) == (4 * 1024 * 4096, ())
    assert costs.time_spent["host transfers"] == pytest.approx(2 * costs.host_bytes / 16e9)


@pytest.mark.tpu
def test_a_dump_of_sparsecore_collectives_reads_like_the_compiled_text(tmp_path):
    mesh = jl.make_mesh({"data": 8}, topology="tpu7x:2x2x1")
    x = shaped(mesh, (8 * 2048, 2048), "data")
    jax.jit(manual(mesh, lambda x: jax.lax.psum(x, "data"))).lower(x).compile({"xla_dump_to": str(tmp_path)})
    (dump,) = tmp_path.glob("*.after_optimizations.txt")
    assert Program(dump.read_text(), [x.sharding]).bytes_received == 2 * 4 * 2048**2 * 7 / 8


@pytest.mark.tpu
def test_kernels_that_overlap_a_gather_are_not_charged_for_its_buffers():
    mesh = jl.make_mesh({"data": 8}, topology="v5e:2x4")

    def step(table, x):
        for _ in range(8):
            x = jnp.tanh(x @ x)
        return x[:8] @ constrained(table, mesh)

    slow_memory = jl.Chip("slow memory", 0, 1e18, 1e9, 1e18, 0, vector_flops=1e18)
    costs = jl.report(step, shaped(mesh, (1024, 2**17), "data"), shaped(mesh, (1024, 1024)), chip=slow_memory)
    assert costs.seconds * 1e9 < 2 * 4 * 1024 * 2**17  # the table is converted and read
