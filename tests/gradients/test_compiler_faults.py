"""The faults of XLA that gradients/ steers round, each shown in plain JAX.

A failure here is good news: the fault is gone in this version, and the workaround that the test names can go once no
supported version has it.
"""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import mesh_of
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxlayout import compat

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype("float32")


def is_wrong_when_split(fn, args, specs, out, **sizes):
    *ins, out = (NamedSharding(mesh_of(**sizes or {"data": 4, "model": 2}), spec) for spec in (*specs, out))
    return not np.allclose(jax.jit(fn, in_shardings=ins, out_shardings=out)(*args), jax.jit(fn)(*args), atol=1e-4)


def test_max_poolings_gradient_is_still_wrong_along_a_split_dimension():
    """``steered`` keeps those dimensions whole."""

    def loss(w):
        return jnp.square(jax.lax.reduce_window(w, -jnp.inf, jax.lax.max, (3, 3), (1, 1), "SAME")).sum()

    assert is_wrong_when_split(jax.grad(loss), [normal(8, 8)], [P("model")], P("model"))


def test_the_cpu_compiler_still_hands_an_fft_a_transposed_array():
    """``steered`` keeps its operand row-major."""
    with pytest.raises(jax.errors.JaxRuntimeError, match="fft_thunk"):
        is_wrong_when_split(lambda w: jnp.fft.fft(w.astype("complex64")), [normal(8, 8)], [P(None, "model")], P("data"))


def test_a_pad_that_crops_is_still_wrong_from_whole_to_split():
    """``padded_and_sliced`` crops with a slice."""
    assert is_wrong_when_split(
        lambda w: jax.lax.pad(w, 0.0, [(1, -1, 0), (0, 0, 0)]), [normal(8, 8)], [P()], P("model")
    )


def test_a_pad_that_crops_and_spreads_still_aborts():
    """``padded_and_sliced`` crops with a slice."""
    program = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
split = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "model"), jax.P("model"))
padded = jax.jit(lambda w: jax.lax.pad(w, 0.0, [(-3, -4, 1), (0, 0, 0)]), in_shardings=split, out_shardings=split)
padded.lower(jax.ShapeDtypeStruct((8, 8), "float32")).compile()
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=False).returncode < 0


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="jax 0.12 gets it right")
def test_a_grouped_convolutions_gradient_is_still_wrong_on_two_axes():
    """``local.convolution`` and ``local.kernel_gradient`` make every axis manual."""

    def loss(kernel, out, x):
        layout = "NWC", "WIO", "NWC"
        y = jax.lax.conv_general_dilated(x, kernel, (1,), "SAME", dimension_numbers=layout, feature_group_count=2)
        return jnp.square(jnp.tanh(y @ out - x)).mean()

    args = normal(3, 4, 8), normal(8, 8), normal(16, 4, 8)
    assert is_wrong_when_split(jax.grad(loss), args, [P(), P("model"), P("data")], P(), data=2, model=4)


def test_which_cpu_compilers_recompute_unrolled_layers_too_early():
    """``delay_recomputation`` gives each a true dependence on its cotangent."""

    def temporaries(wrap):
        layer = wrap(lambda x, w: x + jnp.tanh(x @ w[0]) @ w[1])
        gradient = jax.jit(jax.grad(lambda weights, x: jnp.square(functools.reduce(layer, weights, x)).mean()))
        compiled = gradient.lower([(normal(8, 256), normal(256, 8))] * 8, normal(1024, 8)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert (temporaries(jax.checkpoint) < 0.7 * temporaries(lambda layer: layer)) == compat.schedules_by_barriers("cpu")
