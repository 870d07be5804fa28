"""Two real processes on the loopback address train, save, restore and plan. This file is also their program."""

import json
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxlayout as jl

BATCHES = np.float32(np.random.default_rng(0).normal(size=(4, 16, 128)))
INNER = optax.adam(1e-2, eps=1e-4)


def init():
    return {"w": 0.1 * jax.random.normal(jax.random.key(0), (128, 256))}


def loss(params, x):
    return jnp.sin(x @ params["w"]).mean()


def stepper(tx, grad_fn):
    @jax.jit
    def step(params, state, x):
        value, grads = grad_fn(params, x)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    return step


def host(port, index, folder):
    import orbax.checkpoint as ocp

    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    values, shares = [], []
    with ocp.StandardCheckpointer() as checkpointer:
        for sizes, batches in (({"data": 2, "model": 2}, BATCHES[:2]), ({"data": 4, "model": 1}, BATCHES[2:])):
            mesh = jl.make_mesh(sizes)
            shardings = jl.param_shardings(jax.eval_shape(init), mesh, {"w": P(None, "model")})
            tx = jl.shard_optimizer(INNER, shardings, over="data")
            params = jax.jit(init, out_shardings=shardings)()
            state = tx.init(params)
            if values:
                params, state = checkpointer.restore(folder, (params, state))
            step = stepper(tx, jl.value_and_grad(loss, tx, microbatches=2))
            for batch in batches:
                own_rows = np.split(batch, 2)[index]
                x = jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), own_rows)
                params, state, value = jax.block_until_ready(step(params, state, x))
                values.append(float(value))
            shares.append(sum(s.data.size for s in state[0].mu["w"].addressable_shards) / state[0].mu["w"].size)
            if len(values) == 2:
                checkpointer.save(folder, (params, state))
                checkpointer.wait_until_finished()

    # The hosts are told different budgets, as GPUs with different free memory would be, and must still agree.
    budget = "1 GB" if index else "400 kB"
    options = {"memory": budget, "mesh": {"data": 4}, "progress": False, "measure": True}
    p = jl.plan_training(loss, INNER, jax.eval_shape(init), BATCHES[0], **options)
    (params, state), planned = p.init(init), []
    for batch in BATCHES[:-1]:
        x = jax.make_array_from_process_local_data(p.batch_shardings, np.split(batch, 2)[index])
        before = float(p.evaluate(params, x))
        params, state, value = jax.block_until_ready(p.step(params, state, x))
        planned.append(float(value))
        np.testing.assert_allclose(before, planned[-1], atol=1e-6)
    outputs = process_allgather(p.evaluate(params, x, fn=lambda params, x: x @ params["w"]), tiled=True)
    np.testing.assert_allclose(outputs, batch @ process_allgather(params["w"], tiled=True), atol=1e-4)
    last_rows = process_allgather(np.split(BATCHES[-1, :6], 2)[index], tiled=True)
    short = float(p.step(params, state, last_rows)[2])
    layouts = jl.plan(loss, jax.eval_shape(init), BATCHES[0], mesh=mesh, memory="1 GB" if not index else "100 kB")
    assert layouts.peak_bytes <= 100_000
    print("RESULT", json.dumps([values, shares, planned, short, p.code + str(p) + str(layouts)]))


def test_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    commands = [[sys.executable, __file__, str(port), str(i), str(tmp_path / "saved")] for i in range(2)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": environment}
    hosts = [subprocess.Popen(command, **options) for command in commands]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in hosts]
    finally:
        for process in hosts:
            process.kill()
    step, params, state, expected = stepper(INNER, jax.value_and_grad(loss)), init(), INNER.init(init()), []
    for batch in BATCHES:
        of_six_rows = loss(params, batch[:6])
        params, state, value = step(params, state, batch)
        expected.append(value)
    plans = set()
    for process, output in zip(hosts, outputs, strict=True):
        assert process.returncode == 0, output
        values, shares, planned, short, plan = json.loads(output.partition("RESULT")[2].splitlines()[0])
        np.testing.assert_allclose(values, expected, atol=1e-5)
        np.testing.assert_allclose([*planned, short], [*expected[:-1], of_six_rows], atol=1e-5)
        assert shares == [0.5, 0.5]
        plans.add(plan)
    assert len(plans) == 1 and "of 400 kB" in plans.pop()


if __name__ == "__main__":
    host(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
