"""The steps of docs/recipes.md, against plain JAX and optax on one device."""

import re
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, gradient_traffic, mean_of_microbatches

DEVICES, MICROBATCHES = 4, 4
ADAMW = optax.adamw(1e-3)


@pytest.fixture(scope="module")
def page():
    text, names = (Path(__file__).parent.parent / "docs" / "recipes.md").read_text("utf-8"), {}
    exec("".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)), names)
    return SimpleNamespace(**names)


@jax.jit
def plain_update(params, state, grads):
    updates, state = ADAMW.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def plain_steps(loss, params, batch, count):
    params, values = jax.device_get(params), []
    state = ADAMW.init(params)
    for _ in range(count):
        value, grads = mean_of_microbatches(loss, params, batch, DEVICES, MICROBATCHES)
        params, state = plain_update(params, state, grads)
        values.append(value)
    return params, state, values


def distance(got, want):
    """Relative to the norm of the whole tree."""
    got, want = jax.device_get((got, want))
    return optax.tree.norm(optax.tree.sub(got, want)) / optax.tree.norm(want)


@pytest.mark.parametrize("name", ["sft", "dpo", "grpo", "contrastive"])
def test_a_planned_recipe_steps_as_the_whole_batch_does(page, name):
    p, loss, batch = (getattr(page, name + part) for part in ("", "_loss", "_batch"))
    args = [page.model] * (name == "dpo")
    start = page.model | {"mix": 1.01 * page.model["mix"]}  # away from the reference and the old policy
    want, grads = jax.jit(jax.value_and_grad(loss))(start, jax.device_get(batch), *args)
    params, _, value = p.step(*p.init(start), batch, *args)
    assert p.settings["microbatches"] > 1
    assert_close(value, want, atol=1e-5)
    assert distance(optax.tree.sub(start, jax.device_get(params)), optax.tree.scale(0.1, grads)) < 2e-3


def test_lora(page):
    def merged_loss(adapters, x):
        return page.loss({name: w + adapters[name]["a"] @ adapters[name]["b"] for name, w in page.weights.items()}, x)

    adapters, state, values = page.adapters, page.lora_tx.init(page.adapters), []
    for _ in range(3):
        adapters, state, value = page.lora_step(adapters, state, page.batch, page.frozen)
        values.append(value)
    assert_close((adapters, state, values), plain_steps(merged_loss, page.adapters, page.batch, 3), atol=1e-5)


def test_lora_moves_only_the_adapters(page):
    compiled = page.lora_step.lower(page.adapters, page.lora_tx.init(page.adapters), page.batch, page.frozen).compile()
    one_all_reduce = 2 * sum(x.nbytes for x in jax.tree.leaves(page.adapters)) * (DEVICES - 1) / DEVICES
    assert 0 < sum(c.bytes_received for c in gradient_traffic(compiled)) < 1.01 * one_all_reduce


def test_bfloat16(page):
    params = jax.device_put(page.weights, page.master_shardings)
    state, values = page.master_tx.init(params), []
    for _ in range(3):
        params, state, value = page.bfloat16_step(params, state, page.batch)
        values.append(value)
    want_params, want_state, want_values = plain_steps(page.bfloat16_loss, page.weights, page.batch, 3)
    assert_close(values, want_values, rtol=1e-3)
    assert distance(state[0].mu, want_state[0].mu) < 0.01
    assert distance(*(optax.tree.sub(jax.device_get(x), page.weights) for x in (params, want_params))) < 0.05


def test_bfloat16_is_what_travels(page):
    text = page.bfloat16_step.lower(page.master, page.master_tx.init(page.master), page.batch).as_text()
    moved = re.findall(r"stablehlo\.(all_gather|reduce_scatter).*?-> tensor<[\dx]+(\w+)>", text, re.DOTALL)
    assert set(moved) == {("all_gather", "bf16"), ("reduce_scatter", "bf16")}


def scaled_step(page, params, state, scale, streak=0, batch=None):
    scaling = jax.device_put((jnp.float32(scale), jnp.int32(streak)), page.scaling[0].sharding)
    return page.float16_step(params, state, scaling, page.batch if batch is None else batch)


def test_loss_scaling(page):
    params, state, values = page.params, page.scaled_tx.init(page.params), []
    for _ in range(3):
        params, state, scaling, value = scaled_step(page, params, state, 2**15)
        values.append(value)
    want_params, want_state, want_values = plain_steps(page.loss, page.params, page.batch, 3)
    assert_close(values, want_values, rtol=1e-3)
    assert distance(state.inner_state[0].mu, want_state[0].mu) < 0.002
    assert distance(*(optax.tree.sub(*jax.device_get((x, page.params))) for x in (params, want_params))) < 0.03
    assert scaling == (2**15, 1)
    assert scaled_step(page, params, state, 2**15, page.GROW_AFTER - 1)[2] == (2**16, 0)


@pytest.mark.parametrize(("scale", "outlier"), [(2**30, 1), (2**15, 3e3)], ids=["every row", "one row"])
def test_a_step_that_overflows_is_skipped(page, scale, outlier):
    batch = jax.device_put(page.batch.at[37].multiply(outlier), page.batch.sharding)
    _, plain = mean_of_microbatches(
        lambda params, x: page.scaled_loss(params, x, scale), jax.device_get(page.params), batch, DEVICES, MICROBATCHES
    )
    assert not all(np.isfinite(x).all() for x in plain.values())
    params, state, scaling, _ = scaled_step(page, page.params, page.state, scale, 5, batch)
    assert_close((params, state.inner_state), (page.params, page.state.inner_state), rtol=0, atol=0)
    assert scaling == (scale / 2, 0)
