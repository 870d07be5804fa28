"""What a run needs of a plan besides the gradient: changing objects, donation, extra arguments and evaluation."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers import assert_close, counted_compiles

import jaxlayout as jl

RNG = np.random.default_rng(0)
W, X = RNG.normal(0, 0.3, (8, 16)).astype("float32"), RNG.normal(size=(16, 8)).astype("float32")
SGD = optax.sgd(0.1)
plan = functools.partial(jl.plan_training, mesh={"data": 2}, devices=jax.devices()[:2], verify=False, progress=False)


def loss(w, x):
    return jnp.square(jnp.tanh(x @ w) - 0.5).mean()


def from_code(p, **names):
    exec(p.code, names)
    return names["init"], names["step"]


def numbers(*objects):
    leaves = jax.tree.leaves(nnx.state(list(objects)))
    return [jax.random.key_data(x) if "key" in str(getattr(x, "dtype", "")) else x for x in leaves]


def slow_but(names, *quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def step_compiles(records):
    return sum("train_step" in record.getMessage() for record in records)


MODELS = {
    "tree": lambda: (W, lambda w, x: x @ w),
    "nnx": lambda: (nnx.Linear(8, 16, rngs=nnx.Rngs(0)), lambda model, x: model(x)),
    "equinox": lambda: (eqx.nn.MLP(8, 16, 4, 0, key=jax.random.key(0)), lambda model, x: jax.vmap(model)(x)),
}


@pytest.mark.filterwarnings("ignore:'.value'")
@pytest.mark.parametrize("kind", slow_but(MODELS, "nnx"))
def test_objects_after_the_batch_are_updated(kind):
    model, apply = MODELS[kind]()

    def objects():
        return nnx.Rngs(dropout=1), {"norm": nnx.BatchNorm(16, rngs=nnx.Rngs(0)), "total": nnx.Variable(0.0)}

    def noisy(model, x, rngs, others):
        y = nnx.Dropout(0.5)(apply(model, x), deterministic=False, rngs=rngs)
        others["total"].value += y.mean()
        return jnp.sin(others["norm"](y)).mean()

    theirs = objects()
    want = [noisy(model, X, *theirs) for _ in range(3)]
    p = plan(noisy, optax.sgd(0.0), model, X, *objects())
    for init, step in ((p.init, p.step), from_code(p, loss=noisy, optimizer=optax.sgd(0.0), params=model)):
        (params, state), ours = init(model), objects()
        with counted_compiles() as compiles:
            for value in want:
                params, state, got = step(params, state, X, *ours)
                assert_close(got, value)
        assert step is not p.step or step_compiles(compiles) == 1
        assert_close(numbers(*ours), numbers(*theirs))
    before = numbers(*ours)
    assert_close(p.evaluate(params, X, *ours), noisy(model, X, *theirs))
    assert_close(numbers(*ours), numbers(*theirs))
    assert not np.array_equal(before[0], numbers(*ours)[0])


def test_a_stream_that_the_model_shares_with_an_argument():
    class Net(nnx.Linear):
        def __init__(self):
            self.rngs = nnx.Rngs(0)
            super().__init__(8, 16, rngs=self.rngs)

    def noisy(model, x, rngs):
        return model(x * jax.random.normal(model.rngs(), x.shape) + jax.random.normal(rngs(), x.shape)).mean()

    plain = Net()
    p = plan(noisy, optax.sgd(0.0), plain, X, plain.rngs)
    model, state = p.init(plain)
    for _ in range(2):
        model, state, value = p.step(model, state, X, model.rngs)
        assert_close(value, noisy(plain, X, plain.rngs))


@pytest.mark.parametrize("source", ["numpy", "one device", "placed"])
def test_init_shares_no_buffer(source):
    def tied(params, x):
        return loss(params["a"], x) + loss(params["b"], -x)

    p = plan(tied, SGD, {"a": W, "b": W}, X)
    buffer = np.zeros(W.size + 16, "float32")
    w = buffer[-buffer.ctypes.data % 64 // 4 :][: W.size].reshape(W.shape)  # which the CPU backend need not copy
    w[...] = W
    w = {"numpy": w, "one device": jnp.asarray(W), "placed": jax.device_put(W, p.shardings["a"])}[source]
    for init, step in ((p.init, p.step), from_code(p, loss=tied, optimizer=SGD, params={"a": W, "b": W})):
        params, _, _ = step(*init({"a": w, "b": w}), X)
        assert_close((params["a"], w), (W - 0.1 * jax.grad(loss)(W, X), W))


@pytest.mark.parametrize("alias", [lambda w: w, lambda w: jax.device_put(w, w.sharding)])
def test_a_reference_outlives_the_step_that_donates_its_buffers(alias):
    def relative(params, x, reference):
        return loss(params["a"], x) + loss(params["b"], x) - loss(reference, x)

    p = plan(relative, SGD, {"a": W, "b": W}, X, W)
    params, state = p.init({"a": W, "b": W})
    for _ in range(3):  # as when the reference is renewed during a run
        reference, want = alias(params["a"]), np.array(jnp.copy(params["a"]))
        params, state, value = p.step({"a": params["a"], "b": alias(params["a"])}, state, X, reference)
        assert_close((reference, value), (want, loss(want, X)))


def test_an_nnx_reference_that_is_a_clone():
    def relative(model, x, reference):
        return (model(x) * reference(x)).mean()

    start = nnx.Linear(8, 16, rngs=nnx.Rngs(0))
    p = plan(relative, SGD, start, X, start)
    model, state = p.init(start)
    reference = nnx.clone(model)
    model, state, _ = p.step(model, state, X, reference)
    assert_close(numbers(reference), numbers(start))
    assert_close(model.kernel[...], start.kernel[...] - 0.1 * nnx.grad(relative)(start, X, reference).kernel[...])


def test_weak_types_and_values_set_by_hand_compile_nothing():
    def scaled(params, x, count):
        return params["scale"] * params["shift"] * loss(params["w"], x), count + x.mean()

    params = {"w": W, "scale": jnp.asarray(0.5), "shift": 2.0}
    p = plan(scaled, optax.inject_hyperparams(optax.sgd)(0.1), params, X, 0.0, has_state=True)
    (params, state), count = p.init(params), 0.0
    with counted_compiles() as compiles:
        for rate in (0.1, jnp.float32(0.2), np.float64(0.3), jnp.asarray(0.4), 0):
            state = optax.tree.set(state, learning_rate=rate)
            before = jax.tree.map(lambda x: np.array(jnp.copy(x)), params)
            params, state, (_, count) = p.step(params, state, X, count)
            want = before["w"] - rate * before["scale"] * before["shift"] * jax.grad(loss)(before["w"], X)
            assert_close(params["w"], want)
    assert step_compiles(compiles) == 1


def only_value(updates, state, params=None, *, value, reward):
    return jax.tree.map(lambda x: -x * value * reward, updates), state


OPTIMIZERS = {
    "plateau": optax.chain(SGD, optax.contrib.reduce_on_plateau(patience=1, rtol=0.5)),
    "polyak": optax.polyak_sgd(10.0),
    "lbfgs": optax.lbfgs(memory_size=2),
    "backtracking": optax.chain(optax.sgd(50.0), optax.scale_by_backtracking_linesearch(5, store_grad=True)),
    "its own keyword": optax.GradientTransformationExtraArgs(lambda params: (), only_value),
}


@pytest.mark.parametrize("name", slow_but(OPTIMIZERS, "backtracking", "its own keyword"))
def test_the_optimizer_gets_its_extra_arguments(name):
    optimizer, own = OPTIMIZERS[name], {"reward": 3.0} if name == "its own keyword" else {}

    @jax.jit
    def plain_step(w, state):
        value, grad = jax.value_and_grad(loss)(w, X)
        usual = {} if own else {"grad": grad, "value_fn": lambda w: loss(w, X)}
        updates, state = optimizer.update(grad, state, w, value=value, **usual, **own)
        return w + updates, state

    p = plan(loss, optimizer, W, X, microbatches=2)
    ours, theirs = p.init(W), (W, optimizer.init(W))
    for _ in range(3):
        ours, theirs = p.step(*ours, X, **own)[:2], plain_step(*theirs)
    assert_close(ours[0], theirs[0], atol=1e-4)
    if own:
        with pytest.raises(jl.LayoutError, match="needs reward"):
            p.step(*ours, X)
    if name in ("backtracking", "its own keyword"):
        init, step = from_code(p, loss=loss, optimizer=optimizer, params=W)
        assert_close(step(*init(W), X, *own.values())[0], plain_step(W, optimizer.init(W))[0], atol=1e-4)


@pytest.mark.slow
def test_a_line_search_sees_one_dropout_mask():
    optimizer = OPTIMIZERS["backtracking"]

    def noisy(model, x):
        return jnp.square(jnp.tanh(model(x)) - 0.5).mean()

    start = nnx.Sequential(nnx.Linear(8, 16, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    graphdef, params, rest = nnx.split(start, nnx.Param, ...)

    def value_fn(params):
        return noisy(nnx.clone(nnx.merge(graphdef, params, rest)), X)

    value, grad = jax.value_and_grad(value_fn)(params)
    updates, _ = optimizer.update(grad, optimizer.init(params), params, value=value, grad=grad, value_fn=value_fn)
    p = plan(noisy, optimizer, start, X)
    for init, step in ((p.init, p.step), from_code(p, loss=noisy, optimizer=optimizer, params=start)):
        assert_close(nnx.state(step(*init(start), X)[0], nnx.Param), optax.apply_updates(params, updates), atol=1e-4)


def test_the_gradients_norm_moves_only_a_number():
    w = np.tile(W, (1, 512))
    without, p = (plan(loss, SGD, w, X, gradient_metrics=fn, fsdp=False) for fn in (None, optax.tree.norm))
    for init, step in (
        (p.init, p.step),
        from_code(p, loss=loss, optimizer=SGD, params=w, gradient_metrics=optax.tree.norm),
    ):
        assert_close(step(*init(w), X)[3], np.linalg.norm(jax.grad(loss)(w, X)))
    received = [
        jl.report(q.step, *q.init(w), jax.device_put(X, q.batch_shardings)).bytes_received for q in (without, p)
    ]
    assert received[1] <= received[0] + 8


def test_evaluation_gives_the_steps_value_or_another_functions():
    def counting(w, x, count):
        return (jnp.square(x @ w).sum(), len(x)), {"rows": x[:, 0]}, count + 1

    p = plan(counting, SGD, W, X, 0, has_aux=True, has_state=True, weighted=True)
    params, state = p.init(W)
    assert_close(p.evaluate(params, {"x": X[:5]}, fn=lambda w, batch: batch["x"] @ w), X[:5] @ W)
    assert_close(p.evaluate(params, X, 0), p.step(params, state, X, 0)[2])


@pytest.mark.parametrize("rows", [1, 13, 48])
def test_any_number_of_rows(rows):
    def centred(w, x):
        y = jnp.tanh(x @ w)
        return jnp.square(y - 0.5 * y.mean(0)).sum(), y[:, 0]

    p, x = plan(centred, SGD, W, X, has_aux=True), RNG.normal(size=(rows, 8)).astype("float32")
    (value, aux), grad = jax.value_and_grad(centred, has_aux=True)(W, x)
    params, state = p.init(W)
    assert_close(p.evaluate(params, x), (value, aux[None]), atol=1e-4)
    assert_close(p.step(params, state, x)[::2], (W - 0.1 * grad, (value, aux[None])), atol=1e-4)


def test_a_pinned_count_is_kept_where_the_rows_divide():
    def spread(w, x):
        return (x @ w).var(0).mean()

    with pytest.warns(jl.LayoutWarning, match="microbatches"):
        p = plan(spread, SGD, W, X, microbatches=2)
    params, halves = p.init(W)[0], X.reshape(2, 2, 4, 8).swapaxes(0, 1).reshape(2, 8, 8)
    assert_close(p.evaluate(params, X), np.mean([spread(W, x) for x in halves]))
    assert_close(p.evaluate(params, X[:7]), spread(W, X[:7]))


def test_evaluating_more_rows_takes_little_more_memory():
    def ranked(w, x):
        return jax.nn.logsumexp(jnp.sort(x @ w), 1).mean()

    w, x = np.tile(W, (1, 64)), np.tile(X, (8, 1))
    p = plan(ranked, SGD, w, x, microbatches=4, verify=True)
    more = jax.device_put(np.tile(x, (4, 1))[:-2], p.batch_shardings)
    assert jl.report(p.evaluate, p.init(w)[0], more).peak_bytes <= p.peak_bytes


def test_errors_name_the_leaf():
    p = plan(lambda params, x: loss(params["w"], x), SGD, {"w": W}, X)
    params, state = p.init({"w": W})
    with pytest.raises(jl.LayoutError, match="knows no params/b"):
        p.step(params | {"b": W}, state, X)
    with pytest.raises(jl.LayoutError, match="batch/text is a str"):
        p.evaluate(params, {"x": X, "text": "a"})
