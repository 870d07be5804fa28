"""Flattening a call: a changed argument is never ignored, and an unchanged one compiles nothing."""

import dataclasses
import functools
import threading
from types import MethodType, SimpleNamespace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close

from jaxlayout.graph.calls import ALL_NUMBERS, flatten, jit_over_arrays, trace_call, with_numbers_traced
from jaxlayout.graph.walk import replay

X = np.arange(8, dtype="float32").reshape(2, 4)


class Plain:
    scale = 1.0

    def times(self, x):
        return x * self.scale


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Holder(eqx.Module):
    config: Plain = eqx.field(static=True)


HOLDERS = {
    "itself": (lambda c: c, lambda x, c: x * c.scale),
    "nested": (lambda c: SimpleNamespace(all=[{"c": c}]), lambda x, n: x * n.all[0]["c"].scale),
    "locked": (lambda c: SimpleNamespace(c=c, lock=threading.Lock()), lambda x, n: x * n.c.scale),
    "static field": (Holder, lambda x, h: x * h.config.scale),
    "closure": (lambda c: lambda x: x * c.scale, lambda x, f: f(x)),
    "method": (lambda c: MethodType(Plain.times, c), lambda x, f: f(x)),
    "method that hands self on": (lambda c: MethodType(lambda o, x: Plain.times(o, x), c), lambda x, f: f(x)),
    "partial": (lambda c: functools.partial(Plain.times, c), lambda x, f: f(x)),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("kind", [Plain, Slotted, "class"])
def test_an_argument_changed_in_place_is_seen(holder, kind):
    wrap, fn = HOLDERS[holder]
    config = type("Config", (), {"scale": 1.0}) if kind == "class" else kind()
    argument, jitted = wrap(config), jit_over_arrays(fn)
    assert_close(jitted(X, argument), X)
    config.scale = 2.0
    assert_close(jitted(X, argument), 2 * X)


def test_equal_arguments_are_traced_once():
    traces = []

    @jit_over_arrays
    def fn(models, x, rate, config, *, name):
        traces.append(name)
        return {"y": sum(jax.vmap(model)(x) for model in models) * rate * config.scale, "name": name}

    models = eqx.nn.MLP(4, 4, 4, 1, key=jax.random.key(0)), nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    want = sum(jax.vmap(model)(X) for model in models)
    for rate in (1.0, 2.0, 3.0):
        models = jax.tree.map(lambda x: x, models)
        got = fn(models, X, rate, SimpleNamespace(scale=2), name="".join(["a", "b"]))
        assert_close(got["y"], want * rate * 2)
    assert traces == [got["name"]] == ["ab"]


def test_numbers_whose_values_are_needed_stay_static():
    jitted = jit_over_arrays(lambda x, rate, count: x[:count] * (2 if rate > 0 else 1))
    assert_close([jitted(X, 0.5, 1), jitted(X, -0.5, 2)], [2 * X[:1], X])


def test_equal_numbers_of_different_types_differ():
    assert len({flatten(x)[1] for x in (1, 1.0, True, 0.0, -0.0, "1")}) == 6


def test_inputs_are_named_and_static_leaves_left_out():
    def fn(params, *rest, scale):
        return params["w"] * scale

    call = trace_call(fn, ({"w": X, "act": jnp.tanh}, np.array(["a"]), jax.random.key(0), np.float32), {"scale": X})
    assert [leaf.path for leaf in call.leaves] == [("params", "w"), ("rest/1",), ("scale",)]
    assert_close(replay(call.graph, call.arrays), [X * X])


def test_only_an_error_about_a_tracer_is_retried():
    traces = []

    @jit_over_arrays
    def broken(x, rate):
        traces.append(rate)
        return x @ x

    with pytest.raises(TypeError, match="dot_general"):
        broken(X, 0.5)
    assert len(traces) == 1


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, n: x[:n],
        lambda x, n: x.reshape(n, -1),
        lambda x, n: jnp.zeros(n),
        lambda x, n: x * len(range(n)),
        lambda x, n: x * np.sqrt(n),
        lambda x, n: x * {2: 3.0}[n],
        lambda x, n: x.sum(n - 1),
        lambda x, n: jax.jit(lambda x, n: x * n, static_argnums=1)(x, n),
    ],
)
def test_each_way_to_need_a_number(fn):
    call = with_numbers_traced(lambda numbers: trace_call(fn, (X, 2), {}, numbers), (X, 2), ALL_NUMBERS)
    assert_close(replay(call.graph, call.arrays), [fn(X, 2)])


def test_a_method_is_traced_again_only_for_what_it_reads():
    class Trainer:
        def __init__(self):
            self.lock, self.history, self.traces, self._scale = threading.Lock(), [], 0, 1.0

        def __reduce__(self):
            raise AssertionError("pickled")

        scale = property(lambda self: self._scale)

        def times(self, x):
            self.traces += 1
            return x * self.scale

    trainer, jitted = Trainer(), jit_over_arrays(lambda f, x: f(x))
    for _ in range(3):
        trainer.history.append(jitted(trainer.times, X))
    assert trainer.traces == 1
    trainer._scale = 2.0
    assert_close(jitted(trainer.times, X), 2 * X)
