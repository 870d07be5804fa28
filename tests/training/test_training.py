"""``plan_training``: its step gives one device's numbers within the budget, and its code makes the same step."""

import contextlib
import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, counted_compiles, mesh_of
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl
from jaxlayout.costs.measure import Measured

ADAM = optax.adam(1e-2, eps=1e-4)
RNG = np.random.default_rng(0)
PARAMS = {
    "up": RNG.normal(0, 0.05, (2, 64, 512)).astype("float32"),
    "down": RNG.normal(0, 0.05, (2, 512, 64)).astype("float32"),
}
BATCH = RNG.normal(size=(32, 32, 64)).astype("float32")
ROWS = BATCH[:, 0]
plan = functools.partial(jl.plan_training, progress=False)
estimated = functools.partial(plan, verify=False)


def loss(params, x):
    y, _ = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w["up"]) @ w["down"], None), x, params)
    return jnp.square(y).mean()


def two_steps(loss, optimizer, params, *inputs):
    """On one device, with plain optax."""

    @jax.jit
    def step(params, state):
        value, grads = jax.value_and_grad(loss)(params, *inputs)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    params, state, _ = step(params, optimizer.init(params))
    return step(params, state)[::2]


def trained(init, step, params, *inputs):
    params, state = init(params)
    for _ in range(2):
        params, state, value = jax.block_until_ready(step(params, state, *inputs))
    return params, value


def costs(lowered):
    found = Measured(getattr(lowered, "lowered", lowered).compile())  # equinox wraps JAX's own
    return found.peak_bytes, found.bytes_received


def run_code(p, **names):
    exec(p.code, names)
    return names


@pytest.fixture(scope="module")
def tight():
    """A plan for half of the memory that the plainest setting takes."""
    plain = plan(loss, ADAM, PARAMS, BATCH, mesh={"data": 8}, fsdp=False, microbatches=1, remat=False)
    return plan(loss, ADAM, PARAMS, BATCH, memory=plain.peak_bytes // 2), plain.peak_bytes // 2


def test_a_tight_budget_is_kept_with_one_devices_numbers(tight):
    p, budget = tight
    params, state = p.init(PARAMS)
    assert Measured(p.step.lower(params, state, BATCH).compile()).peak_bytes == p.peak_bytes <= budget
    assert (p.report.peak_bytes, p.report.seconds, p.report.fits) == (p.peak_bytes, p.seconds, True)
    assert_close(trained(p.init, p.step, PARAMS, BATCH), two_steps(loss, ADAM, PARAMS, BATCH), atol=1e-5)


def test_the_step_is_not_compiled_again(tight):
    p, _ = tight
    params, state = p.init(PARAMS)
    with counted_compiles() as compiles:
        for batch in (BATCH, jax.device_put(BATCH, p.batch_shardings)):
            params, state, _ = p.step(params, state, batch)
    assert not [record for record in compiles if "train_step" in record.getMessage()]


def test_the_code_makes_the_same_program(tight):
    p, _ = tight
    names = run_code(p, loss=loss, optimizer=ADAM, params=PARAMS)
    batch = jax.device_put(BATCH, names["batch_sharding"])
    found = jl.report(names["step"], *names["init"](PARAMS), batch)
    assert (found.peak_bytes, found.bytes_received) == (p.peak_bytes, p.report.bytes_received)


def test_the_settings_pin_the_same_plan(tight):
    p, budget = tight
    assert estimated(loss, ADAM, PARAMS, BATCH, memory=2 * budget, **p.settings).code == p.code


def test_it_prints_and_draws_its_reasons(tight):
    p, _ = tight
    assert all(word in str(p) for word in ("as compiled", "microbatches", "optimizer state", "bound by", "chosen"))
    assert "<svg" in p._repr_html_() and "<svg" not in str(p)


def test_without_verifying_nothing_is_compiled_and_it_says_so():
    with counted_compiles() as compiles:
        p = estimated(loss, ADAM, jax.eval_shape(lambda: PARAMS), jax.eval_shape(lambda: BATCH))
    assert not compiles and not p.verified and "estimated, not compiled" in str(p)
    assert "estimate" in p.report.uncounted[0] and p.report.peak_bytes == p.peak_bytes
    compiled = jl.report(p.step, *p.init(PARAMS), jax.device_put(BATCH, p.batch_shardings))
    for name in ("flops", "bytes_received", "peak_bytes", "seconds"):
        assert 0.5 < getattr(p.report, name) / getattr(compiled, name) < 2, name


def test_few_rows_bring_a_model_axis_with_megatrons_rules():
    p = estimated(loss, ADAM, PARAMS, BATCH[:2])
    assert p.settings["mesh"]["model"] >= 4
    assert (p.shardings["up"].spec[2], p.shardings["down"].spec[1]) == ("model", "model")
    assert_close(trained(p.init, p.step, PARAMS, BATCH[:2]), two_steps(loss, ADAM, PARAMS, BATCH[:2]), atol=1e-5)


@pytest.mark.parametrize("model", [2, 8])
def test_many_shifted_tokens_get_megatrons_rules_too(model):
    def language(params, tokens):
        return loss(params["layers"], params["embed"][tokens[:, :-1]])

    shapes = {"up": (2, 1024, 4096), "down": (2, 4096, 1024)}
    params = {"layers": {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}}
    params["embed"], tokens = np.zeros((256, 1024), "float32"), jax.ShapeDtypeStruct((512, 1025), "int32")
    p = estimated(language, ADAM, params, tokens, mesh={"data": -1, "model": model}, fsdp=False, remat=False)
    assert {name: x.spec for name, x in p.shardings["layers"].items()} == {
        "up": P(None, None, "model"),
        "down": P(None, "model"),
    }


def test_what_a_declared_kernel_holds_is_found_by_compiling():
    wide = jl.kernel(lambda x, w: jnp.tanh(x @ w["up"]) @ w["down"], "b _ _, ..., ... -> b _ _")
    params, rows = jax.tree.map(lambda x: x[0], PARAMS), jax.ShapeDtypeStruct((64, 256, 64), "float32")
    planned = functools.partial(plan, lambda w, x: jnp.square(wide(x, w)).mean(), ADAM, params, rows, mesh={"data": 8})
    cut = planned(microbatches=8, whole_batch=True, fsdp=False, remat=False, tile=False)
    assert planned(memory=int(1.5 * cut.peak_bytes)).settings["microbatches"] > 1


def test_a_model_axis_that_would_split_nothing_is_left_out():
    p = estimated(lambda w, x: jnp.square(x - w).mean(), ADAM, np.float32(0), ROWS[:, 0])
    assert p.settings["mesh"] == {"data": 8}


def test_it_says_what_the_rows_the_pins_and_the_budget_imply():
    def said(*arguments, **options):
        return " ".join(str(estimated(*arguments, **options)).split())

    def masked(params, x):
        return (jnp.square(x @ params["up"][0]).mean(1) * (x[:, 0] > 0)).sum() / (x[:, 0] > 0).sum()

    with pytest.warns(jl.LayoutWarning, match="microbatches=2 gives the mean"):
        assert "divides by a sum over the rows" in said(masked, ADAM, PARAMS, ROWS, microbatches=2)
    assert "With 24 or 32 rows" in said(loss, ADAM, PARAMS, ROWS[:30])
    assert "above the 63.7 GB" in said(loss, ADAM, PARAMS, ROWS, chip="h100", memory="80GB")
    usual = said(loss, ADAM, PARAMS, ROWS, microbatches=2, chip="h100")
    assert not any(label in usual for label in ("Micro-batches:", "Rows:", "Memory:"))


def test_a_batch_of_another_shape_is_warned_of(tight):
    p, _ = tight
    with pytest.warns(
        jl.LayoutWarning, match=r"batch has shape \(32, 4, 64\), but the plan was made for \(32, 32, 64\)"
    ):
        p.step.trace(*p.init(PARAMS), BATCH[:, :4])


def test_a_peak_that_no_setting_lowers_is_not_promised_away():
    """The update makes an array that is larger than all else."""

    def update(grads, state, params=None):
        column = grads["up"].ravel()[:2048]
        scale = jnp.sort(jnp.outer(column, column), axis=None)[7]
        return jax.tree.map(lambda x: x * scale, grads), state

    greedy = optax.GradientTransformation(lambda params: (), update)
    options = {"devices": jax.devices()[:1], "shard_accumulators": False}
    least = plan(loss, greedy, PARAMS, BATCH, microbatches=32, remat=True, **options).peak_bytes
    with (
        counted_compiles() as compiles,
        pytest.raises(jl.LayoutError, match=r"the update 33\.6 MB(.|\n)*smaller temporaries"),
    ):
        plan(loss, greedy, PARAMS, BATCH, memory=least // 2, **options)
    assert not compiles


def test_pins_are_kept():
    rules = {"up": P(None, "tp"), "down": P()}
    pins = {"fsdp": "dp", "microbatches": 4, "remat": True, "layered": 2, "offload": True, "reduce_dtype": "bfloat16"}
    p = estimated(loss, ADAM, PARAMS, BATCH, mesh=(mesh := mesh_of(dp=4, tp=2)), rules=rules, **pins)
    assert p.mesh is mesh and p.shardings == jl.param_shardings(PARAMS, mesh, rules, fsdp="dp")
    assert 'microbatches=4, remat=True, layered=2, reduce_dtype="bfloat16"' in p.code and "offload=True" in p.code


def test_the_chosen_settings_warnings_are_given():
    with pytest.warns(jl.LayoutWarning, match="No leaf takes the rule 'gate'"):
        estimated(loss, ADAM, PARAMS, BATCH, rules={"gate": P("model"), ".*": P()})
    odd = {"up": jax.ShapeDtypeStruct((1, 63, 511), "float32"), "down": jax.ShapeDtypeStruct((1, 511, 63), "float32")}
    with pytest.warns(jl.LayoutWarning, match="divides no dimension of down"):
        estimated(loss, ADAM, odd, BATCH[..., :63], fsdp="data")
    table = np.zeros((2**19, 64), "float32")
    with pytest.warns(jl.LayoutWarning, match="closes over 134 MB"):
        estimated(lambda params, rows: loss(params, jnp.asarray(table)[rows]), ADAM, PARAMS, np.arange(8))


def test_arrays_that_are_split_stay_as_they_lie():
    shardings = jl.param_shardings(PARAMS, mesh_of(data=2, model=2), P(None, "model"))
    p = estimated(loss, ADAM, jax.device_put(PARAMS, shardings), BATCH)
    assert p.shardings == shardings


@pytest.mark.parametrize("mesh", ["chosen", "in the constraint", "in context", "explicit"])
def test_the_losss_own_constraints_find_their_mesh(mesh):
    if mesh == "chosen" and jax.__version_info__ < (0, 8):
        pytest.skip("a bare PartitionSpec needs jax.set_mesh")
    own = mesh_of(mesh == "explicit", data=4, model=2)
    rows = NamedSharding(own, P("data")) if mesh == "in the constraint" else P("data")

    def constrained(params, x):
        return loss(params, (jax.sharding.reshard if mesh == "explicit" else jax.lax.with_sharding_constraint)(x, rows))

    want = two_steps(loss, ADAM, PARAMS, ROWS)
    with jax.set_mesh(own) if mesh == "in context" else contextlib.nullcontext():
        p = estimated(constrained, ADAM, PARAMS, ROWS, mesh=own if mesh in ("in context", "explicit") else None)
        assert mesh == "chosen" or p.mesh == own
        assert_close(trained(p.init, p.step, PARAMS, ROWS), want, atol=1e-5)


def test_init_makes_parameters_in_place_and_spares_the_callers():
    p = estimated(loss, ADAM, PARAMS, BATCH, fsdp="data")
    params, _ = p.init(lambda: jax.tree.map(jnp.asarray, PARAMS))
    assert jax.tree.map(lambda x: x.sharding, params) == p.shardings
    assert_close(params, PARAMS)
    one, own = estimated(loss, ADAM, PARAMS, BATCH, devices=jax.devices()[:1]), jax.tree.map(jnp.asarray, PARAMS)
    trained(one.init, one.step, own, BATCH)
    assert_close(own, PARAMS)


def test_frozen_weights_are_split_and_get_no_gradient():
    def lora(adapter, x, base, scale):
        return loss(base | {"up": base["up"] + scale * adapter["a"] @ adapter["b"]}, x)

    adapter = {"a": PARAMS["up"][..., :2], "b": PARAMS["up"][:, :2]}
    p = estimated(lora, ADAM, adapter, ROWS, PARAMS, 0.5, fsdp="data")
    assert all(not sharding.is_fully_replicated for sharding in p.arg_shardings[0].values())
    want = two_steps(lora, ADAM, adapter, ROWS, PARAMS, 0.5)
    assert_close(trained(p.init, p.step, adapter, ROWS, PARAMS, 0.5), want, atol=1e-5)
    assert (
        run_code(p, loss=lora, optimizer=ADAM, params=adapter, args=(PARAMS, 0.5))["arg_shardings_0"]
        == p.arg_shardings[0]
    )

    partly = optax.partition({"train": ADAM, "keep": optax.set_to_zero()}, {"up": "train", "down": "keep"})
    options = {"mesh": {"data": 8}, "fsdp": False, "microbatches": 2, "remat": False, "shard_accumulators": False}
    frozen = plan(loss, partly, PARAMS, ROWS, **options)
    guess = estimated(loss, partly, PARAMS, ROWS, **options).report.bytes_received
    reduced = sum(c.bytes_received for c in frozen.report.collectives if c.kind == "reduce-scatter")
    assert reduced == PARAMS["up"].nbytes * 7 / 8 and guess <= 3 * reduced


def test_aux_state_and_weights_pass_through():
    def counting(params, x, count):
        return (jnp.square(x @ params["up"][0]).sum(), len(x)), {"most": x.max()}, count + 1

    p = estimated(counting, ADAM, PARAMS, ROWS, jnp.int32(0), has_aux=True, has_state=True, weighted=True)
    _, _, (value, aux, count) = p.step(*p.init(PARAMS), ROWS, jnp.int32(0))
    np.testing.assert_allclose(value, np.square(ROWS @ PARAMS["up"][0]).sum(1).mean(), rtol=1e-5)
    assert (aux["most"].tolist(), count) == ([ROWS.max()], 1)


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.LoRALinear(64, 512, lora_rank=2, rngs=rngs)
        self.drop, self.again = nnx.Dropout(1e-9, rngs=rngs), self.first

    def __call__(self, x):
        return self.drop(jnp.tanh(self.first(x))) * self.again(-x)


@pytest.mark.parametrize("wrt", [None, nnx.LoRAParam])
def test_an_nnx_module_with_tied_weights_and_dropout(wrt):
    def of_module(model, x):
        return model(x).mean()

    model = Tied(nnx.Rngs(0))
    graphdef, start, rest = nnx.split(model, wrt or nnx.Param, ...)
    want = two_steps(lambda p: of_module(nnx.clone(nnx.merge(graphdef, p, rest)), ROWS), ADAM, start)
    p = estimated(
        of_module, ADAM, nnx.eval_shape(lambda: Tied(nnx.Rngs(0))), ROWS, wrt=wrt, fsdp="data", layered=2, remat=True
    )
    names = run_code(p, loss=of_module, optimizer=ADAM, params=model, wrt=wrt)
    rows = jax.device_put(ROWS, p.batch_shardings)
    placed = *p.init(model), rows
    assert costs(names["jitted"].lower(nnx.split(placed[0]), *placed[1:])) == costs(p.step.lower(*placed))
    for init, step, given in ((p.init, p.step, lambda: Tied(nnx.Rngs(0))), (names["init"], names["step"], model)):
        got, value = trained(init, step, given, rows)
        assert got.first is got.again
        assert_close((nnx.state(got, wrt or nnx.Param), value), want, atol=1e-5)


def test_linens_annotations_are_pinned():
    dense = nn.Dense(512, kernel_init=nn.with_logical_partitioning(nn.initializers.lecun_normal(), ("embed", "mlp")))
    params = dense.init(jax.random.key(0), ROWS)["params"]

    def of_dense(params, x):
        return jnp.sin(dense.apply({"params": params}, x)).mean()

    with pytest.raises(jl.LayoutError, match="logical_rules"):
        estimated(of_dense, ADAM, params, ROWS[:2])
    p = estimated(of_dense, ADAM, params, ROWS[:2], logical_rules={"embed": "tp", "mlp": None}, fsdp=False)
    assert p.mesh.shape["tp"] >= 4 and p.shardings["kernel"].value.spec == P("tp")
    assert_close(trained(p.init, p.step, params, ROWS[:2]), two_steps(of_dense, ADAM, params, ROWS[:2]), atol=1e-5)


def test_an_equinox_model():
    def of_model(model, x):
        return jnp.square(jax.vmap(model)(x) - x).mean()

    model = eqx.nn.MLP(64, 64, 512, 1, key=jax.random.key(0))
    arrays, static = eqx.partition(model, eqx.is_array)
    want = two_steps(lambda p: of_model(eqx.combine(p, static), ROWS), ADAM, arrays)
    p = estimated(of_model, ADAM, model, ROWS, microbatches=2)
    names, rows = run_code(p, loss=of_model, optimizer=ADAM, params=model), jax.device_put(ROWS, p.batch_shardings)
    placed = p.init(model)
    assert costs(names["jitted"].lower((rows,), *placed)) == pytest.approx(costs(p.step.lower(*placed, rows)), rel=1e-3)
    for init, step in ((p.init, p.step), (names["init"], names["step"])):
        got, value = trained(init, step, model, rows)
        assert got.activation is model.activation
        assert_close((eqx.filter(got, eqx.is_array), value), want, atol=1e-5)


def test_when_nothing_fits_it_says_what_would():
    shapes = {"up": jax.ShapeDtypeStruct((32, 8192, 32768), "float32")}
    shapes["down"], batch = (
        jax.ShapeDtypeStruct((32, 32768, 8192), "float32"),
        jax.ShapeDtypeStruct((64, 8192), "float32"),
    )
    # 17 billion parameters, each with a gradient and two moments, take 275 GB: more than 16 of these chips hold.
    with pytest.raises(jl.LayoutError, match=r"parameters 8\.59 GB, optimizer state 17\.2 GB(.|\n)*do is v5e-32"):
        plan(loss, ADAM, shapes, batch, chip="v5e")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"remat": "yes"}, "remat must be True, False"),
        ({"microbatches": 0}, "at least 1"),
        ({"microbatches": 5}, "multiple of 5 rows"),
        ({"microbatches": 4, "layered": 3}, "layered=3"),
        ({"fsdp": 3}, "must name mesh axes"),
        ({"mesh": {"data": 8}, "fsdp": "other"}, 'no axis "other"'),
        ({"mesh": "data"}, "mesh must be a Mesh"),
        ({"rules": {"up": P()}}, "No rule matches down"),
        ({"wrt": nnx.Param}, "filter for an nnx module"),
        ({"has_state": True}, "state comes after the batch"),
        ({"has_aux": True}, r"must return \(value, aux\)"),
        ({"memory": "much"}, "memory must be"),
    ],
    ids=str,
)
def test_bad_keywords(options, message):
    with pytest.raises(jl.LayoutError, match=message):
        estimated(loss, ADAM, PARAMS, BATCH, **options)


def test_bad_arguments(tight):
    p, _ = tight
    for arguments, message in [
        ((loss, p.tx, PARAMS, BATCH), "Pass the plain one"),
        ((loss, optax.adam, PARAMS, BATCH), "optimizer must be"),
        ((loss, ADAM, PARAMS, 3), "has no rows"),
        ((loss, ADAM, PARAMS, {"x": BATCH, "text": ["a"]}), "batch/text/0 is 'a'"),
        ((loss, ADAM, PARAMS, BATCH, "train"), "functools.partial"),
        ((loss, ADAM, {"n": np.arange(3)}, BATCH), "no floating-point array"),
    ]:
        with pytest.raises(jl.LayoutError, match=message):
            estimated(*arguments)
    with pytest.raises(jl.LayoutError, match="made for 0 arguments"):
        p.step(*p.init(PARAMS), BATCH, 1.0)


@pytest.mark.parametrize(
    "topology", [pytest.param("v5e-8", marks=pytest.mark.tpu), pytest.param("h100:8", marks=pytest.mark.gpu)]
)
def test_a_plan_for_absent_hardware_and_its_code(topology):
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((4, *(8 * n for n in x.shape[1:])), x.dtype), PARAMS)
    batch = jax.ShapeDtypeStruct((64, 512, 512), "float32")
    p = plan(loss, ADAM, shapes, batch, topology=topology, memory="150MB")
    assert p.report.fits and p.report.peak_bytes == p.peak_bytes <= 150e6
    with pytest.raises(jl.LayoutError, match="not here"):
        p.init(PARAMS)
    names = {"loss": loss, "optimizer": ADAM, "params": shapes}
    exec(p.code.replace(f')  # planned for topology="{topology}"', f', topology="{topology}")'), names)
    params = jax.tree.map(lambda x, s: x.update(sharding=s), shapes, names["shardings"])
    rows = batch.update(sharding=names["batch_sharding"])
    found = jl.report(names["step"], params, names["tx"].init(params), rows)
    assert (found.peak_bytes, found.bytes_received) == (p.peak_bytes, p.report.bytes_received)
