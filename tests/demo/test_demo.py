import dataclasses
import functools
import json
import re

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from rich.console import Console
from scipy import special

import jaxlayout as jl
from jaxlayout.demo import __main__ as cli
from jaxlayout.demo import gpt2, pretrained, settings, text
from jaxlayout.trees import leaves_of


def test_the_command_trains_and_shows_its_costs(capsys, monkeypatch):
    monkeypatch.setattr(cli, "SMALL", dataclasses.replace(cli.SMALL, layers=1))
    cli.run(cli.parse(["--steps", "6", "--mesh", "2x2", "--optimizer", "adamw", "--microbatches", "2"]), Console())
    printed = capsys.readouterr().out
    losses = [float(x) for x in re.findall(r"loss (\S+)", printed)]
    assert abs(losses[0] - np.log(256)) < 0.2 and losses[-1] < losses[0] - 0.5
    assert "unsharded optax" in printed


def test_without_settings_the_command_plans(capsys, monkeypatch):
    monkeypatch.setattr(cli, "SMALL", gpt2.Config(vocabulary=256, positions=16, width=32, layers=1, heads=2))
    cli.run(cli.parse(["--steps", "6", "--optimizer", "adamw"]), Console())
    printed = capsys.readouterr().out
    losses = [float(x) for x in re.findall(r"loss (\S+)", printed)]
    held_out = [float(x) for x in re.findall(r"held out (\S+)", printed)]
    assert "Training plan" in printed and losses[-1] < losses[0] - 0.2 and held_out[-1] < held_out[0] - 0.2


def test_paragraphs_become_masked_rows():
    parts = text.paragraphs("abcdefg\n\nhi\n\nhi\n\nj", str.encode, 3, 5)
    rows = [
        bytes(tokens[: 1 + mask.sum()].tolist())
        for part in parts
        for batch in part.in_order(8)
        for tokens, mask in zip(batch["tokens"], batch["mask"], strict=True)
    ]
    assert sorted(rows) == [b"abcd", b"efg", b"hi"] and len(parts[1].runs) == 1
    with pytest.raises(jl.LayoutError, match="has 2 tokens"):
        text.paragraphs("hi", str.encode, 3, 5)


def test_text_as_windows_saves_it(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("café\r\nau lait".encode("utf-8-sig"))
    assert text.read(path) == "café\nau lait"
    path.write_bytes("café".encode("cp1252"))
    with pytest.raises(jl.LayoutError, match=r"a\.txt is not UTF-8"):
        text.read(path)
    with pytest.raises(jl.LayoutError, match="has 3 tokens, but a row takes 65"):
        text.batches([1, 2, 3], 8, 64)


def test_weights_from_a_folder(tmp_path):
    config = gpt2.Config(vocabulary=2, positions=4, width=4, layers=1, heads=1)
    params = jax.tree.map(np.asarray, gpt2.init(config, jax.random.key(0)))
    sizes = {"vocab_size": 2, "n_positions": 4, "n_embd": 4, "n_layer": 1, "n_head": 1}
    (tmp_path / "config.json").write_text(json.dumps(sizes), "utf-8-sig")
    model = {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
    with pytest.raises(jl.LayoutError, match=r"Cannot read .*model\.safetensors"):
        pretrained.load(str(tmp_path))
    stored = {"transformer." + ".".join(leaf.path): leaf.value for leaf in leaves_of(params)}
    safetensors.numpy.save_file(stored, tmp_path / "model.safetensors")
    loaded = pretrained.load(str(tmp_path))
    assert loaded[0] == config and list(loaded[2].encode("ba").ids) == [1, 0]
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded[1], params))


SIZES = {"vocab_size": 5, "n_positions": 4, "n_embd": 4, "n_layer": 2, "n_head": 2}


def numpy_logits(params, tokens, config):
    """GPT-2 for one row, straight from the settings of its config.json."""

    def norm(p, x):
        spread = np.sqrt(x.var(-1, keepdims=True) + config.get("layer_norm_epsilon", 1e-5))
        return (x - x.mean(-1, keepdims=True)) / spread * p["weight"] + p["bias"]

    def dense(p, x):
        return x @ p["weight"] + p["bias"]

    activation = {
        "gelu_new": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
        "gelu": lambda x: x * special.ndtr(x),
        "relu": lambda x: np.maximum(x, 0),
    }[config.get("activation_function", "gelu_new")]
    x = params["wte"]["weight"][tokens] + params["wpe"]["weight"]
    for number, block in enumerate(params["h"], 1):
        q, k, v = dense(block["attn"]["c_attn"], norm(block["ln_1"], x)).reshape(4, 3, 2, 2).transpose(1, 2, 0, 3)
        scores = q @ k.mT / (np.sqrt(2) if config.get("scale_attn_weights", True) else 1)
        scores /= number if config.get("scale_attn_by_inverse_layer_idx") else 1
        mixed = special.softmax(np.where(np.tri(4), scores, -np.inf), -1) @ v
        x = x + dense(block["attn"]["c_proj"], np.hstack(mixed))
        x = x + dense(block["mlp"]["c_proj"], activation(dense(block["mlp"]["c_fc"], norm(block["ln_2"], x))))
    return norm(params["ln_f"], x) @ params.get("lm_head", params["wte"])["weight"].T


@pytest.mark.parametrize(
    "changed",
    [
        {},
        {"activation_function": "gelu", "scale_attn_weights": False, "n_inner": 6},
        {"activation_function": "relu", "scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 0.5},
        {"tie_word_embeddings": False},
    ],
    ids=str,
)
def test_the_config_is_followed(changed):
    config, rng = settings.config_of("model", SIZES | changed), np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: gpt2.init(config, jax.random.key(0)))
    params, tokens = jax.tree.map(lambda x: rng.normal(size=x.shape).astype(x.dtype), shapes), np.array([3, 0, 4, 1])
    assert params["h"][0]["mlp"]["c_fc"]["bias"].shape == (changed.get("n_inner", 16),)
    assert ("lm_head" in params) == ("tie_word_embeddings" in changed)
    got = jax.jit(gpt2.logits, static_argnums=2)(params, tokens[None], config)[0]
    np.testing.assert_allclose(got, numpy_logits(params, tokens, changed), atol=2e-5)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "gpt_bigcode"),
        ("architectures", ["GPT2ForSequenceClassification"]),
        ("add_cross_attention", True),
        ("pruned_heads", {"0": [1]}),
        ("activation_function", "mish"),
        ("layer_norm_epsilon", "1e-5"),
        ("scale_attn_weights", "false"),
        ("hidden_size", 8),
        ("n_head", 3),
    ],
)
def test_other_settings_are_refused(key, value):
    with pytest.raises(jl.LayoutError, match=f"sets {key} to"):
        settings.config_of("model", SIZES | {key: value})


@pytest.mark.slow
def test_a_whole_run_of_distilgpt2_follows_one_device(tmp_path):
    """With dropout, a mask, evaluation, a short batch, the gradient's norm, and a resumption on fewer devices."""
    import orbax.checkpoint as ocp

    config, start, tokenizer = pretrained.load("distilbert/distilgpt2")
    training, held_out = text.paragraphs(text.english(), lambda x: list(tokenizer.encode(x).ids), 16, 7)
    batches, (test_batch,) = training._replace(runs=training.runs[:29]).in_order(8), held_out.in_order(8)
    loss, optimizer = functools.partial(gpt2.masked_loss, config=config), optax.adafactor(1e-3)
    keys, got, want = jax.random.split(jax.random.key(0), len(batches)), [], []

    with ocp.StandardCheckpointer() as checkpointer:
        for devices, steps in ((4, (0, 1)), (2, (2, 3))):
            pins = {
                "mesh": {"data": devices},
                "devices": jax.devices()[:devices],
                "microbatches": 2,
                "whole_batch": True,
            }
            p = jl.plan_training(
                loss, optimizer, start, batches[0], keys[0], gradient_metrics=optax.tree.norm, verify=False, **pins
            )
            if got:
                params, state = checkpointer.restore(tmp_path / "run", p.init(jax.eval_shape(lambda: start)))
            else:
                params, state = p.init(start)
            for i in steps:
                params, state, value, norm = p.step(params, state, batches[i], keys[i])
                got.append([float(x) for x in (value, norm, p.evaluate(params, test_batch))])
            checkpointer.save(tmp_path / "run", (params, state), force=True)
            checkpointer.wait_until_finished()

    @jax.jit
    def plain(params, state, batch, key):
        value, grads = jax.value_and_grad(loss)(params, batch, key)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value, optax.tree.norm(grads)

    params, state, evaluate = start, optimizer.init(start), jax.jit(loss)
    for batch, key in zip(batches, keys, strict=True):
        params, state, value, norm = plain(params, state, batch, key)
        want.append([float(x) for x in (value, norm, evaluate(params, test_batch))])
    print("loss, norm, held out:", np.array(got), "apart by", np.abs(np.subtract(got, want)).max(0), sep="\n")
    assert got[-1][2] < got[0][2] < 8  # an untrained model starts at log(50257) = 10.8
    np.testing.assert_allclose(got, want, rtol=2e-4)
