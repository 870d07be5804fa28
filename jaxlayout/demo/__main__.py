"""Train a GPT-2, set up by plan_training within the options given."""

import argparse
import functools
import math
import re
import sys
from collections.abc import Sequence
from typing import Any

import jax
import optax
from rich.console import Console
from rich.progress import track

from jaxlayout.demo import gpt2, pretrained, text
from jaxlayout.display.page import Page, Table
from jaxlayout.errors import LayoutError
from jaxlayout.layout.mesh import make_mesh
from jaxlayout.layout.specs import devices_on, used_axes
from jaxlayout.training.plan import TrainingPlan, plan_training
from jaxlayout.trees import device_bytes, nbytes
from jaxlayout.units import size

SMALL = gpt2.Config(vocabulary=256, positions=64, width=128, layers=2, heads=4)
# The learning rates for training from scratch and for fine-tuning.
OPTIMIZERS = {"adafactor": (3e-2, 1e-3), "adamw": (3e-3, 5e-5), "lion": (5e-4, 1e-5), "sgd": (1e-1, 1e-3)}


def _positive(word: str) -> int:
    if not word.isdecimal() or int(word) < 1:
        raise argparse.ArgumentTypeError(f"{word!r} is not a positive whole number")
    return int(word)


def _mesh(word: str) -> dict[str, int]:
    found = re.fullmatch(r"(?:data=)?([1-9]\d*)(?:(?:[x×]|, ?model=)([1-9]\d*))?", word.lower())
    if not found:
        raise argparse.ArgumentTypeError(f"{word!r} is not DATAxMODEL, such as 4x2")
    return {"data": int(found[1]), "model": int(found[2] or 1)}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m jaxlayout.demo", description=__doc__)
    add = parser.add_argument
    add("--model", help="a GPT-2 to fine-tune: a Hub name such as distilbert/distilgpt2, or a folder")
    add("--text", help="a UTF-8 file to train on (default: the text of Python's help)")
    add("--steps", type=_positive, help="optimizer steps (default: 100, or 10 with --model)")
    add("--mesh", type=_mesh, help="DATAxMODEL, such as 4x2 (default: chosen by plan_training)")
    add("--optimizer", choices=OPTIMIZERS, default="adafactor", help="(default: adafactor)")
    add("--microbatches", type=_positive, help="per step (default: chosen by plan_training, or 4 with --mesh)")
    return parser.parse_args(argv)


def run(options: argparse.Namespace, console: Console) -> None:
    count = jax.device_count()
    mesh = make_mesh(options.mesh or {"data": -1, "model": 2 if count >= 4 and count % 2 == 0 else 1})
    microbatches = options.microbatches or 4
    rows = mesh.shape["data"] * microbatches * (1 if options.model else 2)
    config, params, training, held_out = _model_and_text(options, console, rows)
    from_scratch, fine_tuning = OPTIMIZERS[options.optimizer]
    optimizer = getattr(optax, options.optimizer)(fine_tuning if options.model else from_scratch)
    console.print(
        f"{options.model or 'A small GPT-2'}: {sum(x.size for x in jax.tree.leaves(params)):,} parameters, "
        f"{options.optimizer}, {rows} rows of up to {training.sequence} tokens in each step"
    )

    pins: dict[str, Any] = {}
    if options.mesh or options.microbatches:
        pins = {"mesh": mesh, "rules": gpt2.RULES, "fsdp": False, "microbatches": microbatches, "whole_batch": True}
    loss = functools.partial(gpt2.masked_loss, config=config)
    batches, (test_batch,) = training.at_random(rows), held_out.in_order(rows)
    with console.status("Planning"):
        plan = plan_training(loss, optimizer, params, next(batches), progress=False, **pins)
    console.print(plan, "", soft_wrap=False)

    params, state = plan.init(params)
    steps = options.steps or (10 if options.model else 100)
    for i in track(range(1, steps + 1), "Training", console=console, transient=True):
        params, state, value = jax.block_until_ready(plan.step(params, state, next(batches)))
        if i in (1, steps) or i % math.ceil(steps / 10) == 0:
            console.print(f"step {i:4}  loss {value:.4f}  held out {plan.evaluate(params, test_batch):.4f}")
    console.print(_costs(params, state, plan))


def _model_and_text(
    options: argparse.Namespace, console: Console, rows: int
) -> tuple[gpt2.Config, Any, text.Examples, text.Examples]:
    """The configuration, the parameters, the rows to train on, and at most one batch of others."""
    words = text.read(options.text) if options.text else text.english()
    if not options.model:
        return SMALL, gpt2.init(SMALL, jax.random.key(0)), *text.paragraphs(words, str.encode, SMALL.positions, rows)
    with console.status("Loading the weights"):
        config, params, tokenizer = pretrained.load(options.model)
    training, held_out = text.paragraphs(
        words, lambda x: list(tokenizer.encode(x).ids), min(config.positions, 64), rows
    )
    if training.tokens.max() >= config.vocabulary:
        raise LayoutError(
            f"{options.model}: its tokenizer gives the token {training.tokens.max()}, but its vocab_size is "
            f"{config.vocabulary}. Use the tokenizer that the model was trained with."
        )
    return config, params, training, held_out


def _costs(params: Any, state: Any, plan: TrainingPlan) -> Page:
    mesh, trees = plan.mesh, {"parameters": params, "optimizer state": state}
    rows = [[name, size(device_bytes(x)), size(sum(map(nbytes, jax.tree.leaves(x))))] for name, x in trees.items()]
    data_axes = [axis for axis in mesh.axis_names if axis != "model"]
    received = sum(c.bytes_received for c in plan.report.collectives if not set(c.axes).isdisjoint(data_axes))
    replicas = devices_on(mesh, data_axes)
    held = sum(nbytes(x) / devices_on(mesh, used_axes(x.sharding.spec) & {"model"}) for x in jax.tree.leaves(params))
    traffic = [[size(received), size(2 * held * (replicas - 1) / replicas)]]
    tables = [
        Table(["", ">jaxlayout", ">unsharded optax"], rows),
        Table([">received per step on the data axis", ">lower bound"], traffic),
    ]
    return Page("Bytes per device", tables)


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(argv)
    # This matters only if there turns out to be no accelerator.
    jax.config.update("jax_num_cpu_devices", 8)
    try:
        run(options, Console(markup=False, highlight=False, soft_wrap=True))
    except (LayoutError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
