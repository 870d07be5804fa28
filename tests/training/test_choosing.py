"""What ``plan_training`` tries, what it leaves out, and what it says about both."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close

import jaxlayout as jl
from jaxlayout.training import search

RNG = np.random.default_rng(0)
PARAMS = {
    "up": RNG.normal(0, 0.1, (32, 512)).astype("float32"),
    "down": RNG.normal(0, 0.1, (512, 32)).astype("float32"),
}
X = RNG.normal(size=(1024, 32)).astype("float32")
SGD = optax.sgd(1.0)
plan = functools.partial(jl.plan_training, progress=False)
estimated = functools.partial(plan, verify=False)


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def errors(params, x):
    return jnp.square(jnp.tanh(x @ params["up"]) @ params["down"] - x).mean(-1)


def mean_error(params, x):
    return errors(params, x).mean()


def said(p):
    return " ".join(str(p).split())


def assert_plain_step(p, loss, *inputs):
    new, _, value = p.step(*p.init(PARAMS), *inputs)
    grads = jax.tree.map(lambda a, b: a - np.asarray(b), PARAMS, new)
    assert_close((value, grads), jax.jit(jax.value_and_grad(loss))(PARAMS, *inputs), atol=1e-5)


def test_a_setting_that_cannot_be_traced_is_dropped_and_the_plan_says_why(monkeypatch):
    real = search.TrainingStep

    def without_loops(candidate, space):
        if candidate.setting.microbatches > 1:
            raise TypeError("no loop here\nand a long traceback")
        return real(candidate, space)

    monkeypatch.setattr(search, "TrainingStep", without_loops)
    options = {"mesh": {"data": 8}, "memory": "700 kB", "remat": False, "tile": False}
    with pytest.raises(jl.LayoutError, match=r"fails with .*microbatches.*: TypeError: no loop here\n(?!and)"):
        plan(mean_error, SGD, PARAMS, X, **options)
    p = plan(mean_error, SGD, PARAMS, X, **options | {"tile": None})
    assert p.settings["tile"] and "Settings with microbatches were left out" in said(p)


def test_a_loss_that_cannot_be_recomputed_is_planned_without(monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError("no second time")

    def twice(params, x):
        return mean_error(params, jnp.tanh(x @ params["up"]) @ params["down"])

    monkeypatch.setattr(jax, "checkpoint", refuse)
    with pytest.raises(jl.LayoutError, match="fails with remat: NotImplementedError: no second time"):
        estimated(twice, SGD, PARAMS, X, memory="1 MB", mesh={"data": 8}, tile=False, microbatches=1)
    with pytest.raises(NotImplementedError):
        estimated(twice, SGD, PARAMS, X, remat=True)


def test_the_plan_shows_a_gathered_batch_and_what_it_could_not_price():
    def compared(params, x):
        return mean_error(params, jnp.tanh(x @ x.T) @ x)

    def with_callback(params, x):
        return mean_error(params, jax.pure_callback(np.sin, shaped(*x.shape), x))

    options = {"mesh": {"data": 8}, "fsdp": False, "remat": False, "microbatches": 1}
    assert "Gathered batch" in said(plan(compared, SGD, PARAMS, shaped(2**14, 32), **options))
    assert "arithmetic of pure_callback at" in said(estimated(with_callback, SGD, PARAMS, X, **options))


def test_planning_does_not_count_through_the_rows():
    p = estimated(mean_error, SGD, PARAMS, shaped(2**30, 32), devices=jax.devices()[:1], memory="200 GB")
    assert p.settings["microbatches"] > 1


def test_keys_integers_booleans_and_constants_pass_through():
    table = np.linspace(0, 1, 32, dtype="float32")

    def loss(params, batch, key, shift, flag):
        x = jnp.where(batch["keep"] & flag, batch["x"] * table, np.float32(0.5)) + shift + batch["n"]
        return mean_error(params, x + jax.random.normal(key, (32,)))

    batch = {"x": X, "keep": X > 0, "n": np.int8(1)}
    inputs = batch, jax.random.key(0), np.arange(32) % 2, np.True_
    assert_plain_step(estimated(loss, SGD, PARAMS, *inputs, mesh={"data": 4, "model": 2}), loss, *inputs)


def test_refs_and_lists_get_short_errors():
    calls = jax.new_ref(jnp.zeros(()))

    def counting(params, x):
        calls[...] += 1
        return mean_error(params, x)

    for arguments, message in [
        ((counting, SGD, PARAMS, X), r"closes over a ref.*test_choosing\.py.*has_state"),
        ((mean_error, SGD, PARAMS, X, calls), "args/0 is a ref"),
        ((mean_error, SGD, PARAMS, X.tolist()), "has no rows"),
        ((mean_error, PARAMS, PARAMS, X), "optimizer must be"),
        ((PARAMS, SGD, PARAMS, X), "loss must be"),
    ]:
        with pytest.raises(jl.LayoutError, match=message) as refusal:
            estimated(*arguments)
        assert len(str(refusal.value)) < 400


def test_fewer_devices_are_offered_where_they_split_more():
    params = {"up": shaped(128, 512), "down": shaped(512, 128)}
    with pytest.raises(jl.LayoutError, match="4 devices would do"):
        estimated(mean_error, optax.adam(0.1), params, shaped(40, 128), devices=jax.devices()[:5], memory="1.5 MB")


def test_true_stands_for_the_data_axes_whatever_their_names():
    p = estimated(mean_error, SGD, PARAMS, X, mesh={"replica": 2, "fsdp": 4}, fsdp=True, over=True)
    assert "fsdp" in p.settings["fsdp"] and p.settings["over"] == ("replica", "fsdp")


def attention(params, x):
    hidden = jnp.tanh(x @ params["up"])[..., :8]
    return jnp.square(jax.nn.softmax(hidden @ hidden.mT) @ x).mean()


def test_a_value_that_one_row_makes_too_large_is_tiled_and_named():
    x, options = X.reshape(1, 1024, 32), {"devices": jax.devices()[:1], "memory": "9 MB"}
    with pytest.raises(jl.LayoutError, match=r"float32\[1, 1024, 1024\], made at test_choosing\.py:\d+"):
        estimated(attention, SGD, PARAMS, x, tile=False, **options)
    p = plan(attention, SGD, PARAMS, x, **options)
    assert p.peak_bytes <= 9e6 and f"tile={p.settings['tile']}" in p.code and "largest activations" in said(p)
    assert_plain_step(p, attention, x)


def test_one_long_row_is_split_along_its_sequence():
    x = X.reshape(1, 1024, 32)
    p = estimated(attention, SGD, PARAMS, x)
    assert p.settings["batch_spec"] == jax.P("data", "seq") and 'batch_spec=P("data", "seq")' in p.code
    assert estimated(attention, SGD, PARAMS, x, **p.settings).code == p.code
    assert_plain_step(p, attention, x)


def test_spare_memory_is_spent_on_recomputing_less():
    def layer(x, w):
        return x + jax.nn.gelu(jax.nn.gelu(x @ w[0]) @ w[1]), None

    def loss(params, x):
        return jax.lax.scan(layer, x, params)[0].mean()

    arguments = loss, SGD, [shaped(8, 32, 512), shaped(8, 512, 32)], shaped(2048, 32)
    options = {"devices": jax.devices()[:1], "microbatches": 1, "tile": False}
    full, none = (estimated(*arguments, remat=remat, **options) for remat in (True, False))
    p = estimated(*arguments, memory=(full.peak_bytes + none.peak_bytes) // 2, **options)
    assert not isinstance(p.settings["remat"], bool) and p.report.flops < 0.85 * full.report.flops
    policy = jax.checkpoint_policies.dots_saveable
    assert "remat=remat" in estimated(*arguments, remat=policy, **options).code


def test_rows_that_meet_and_do_not_divide_are_cut_without_a_change():
    def loss(params, x):
        return jnp.abs(errors(params, x) - errors(params, x).mean()).sum() / 100

    p = estimated(loss, SGD, PARAMS, X[:1021], mesh={"data": 8}, memory="700 kB", tile=False)
    assert p.settings["microbatches"] > 1 and "Rows meet" in said(p)
    assert_plain_step(p, loss, X[:1021])
