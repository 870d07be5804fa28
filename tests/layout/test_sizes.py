import jax
import jax.numpy as jnp
import pytest
from helpers import mesh_of

import jaxlayout as jl
from jaxlayout.layout.sizes import memory_limit


@pytest.mark.parametrize(("text", "count"), [("16GiB", 16 << 30), (" 1.5 gb ", 1.5e9), (".5Ki", 512), ("64", 64)])
def test_text_is_read_with_its_unit(text, count):
    assert memory_limit(text) == count


@pytest.mark.parametrize("memory", ["", "GiB", "-1GB", "0MB", "2 PB", True, 0, float("nan"), float("inf")])
def test_other_values_are_refused(memory):
    with pytest.raises(jl.LayoutError, match="16GiB"):
        memory_limit(memory)


def test_every_memory_argument_takes_text():
    x = jax.device_put(jnp.ones((8, 8)), jax.NamedSharding(mesh_of(data=8), jax.P("data")))
    layout = jl.TensorLayout.from_sharding(x.sharding, x.shape)
    assert jl.report(jnp.sin, x, memory="1MiB").memory == jl.route(layout, layout, memory="1MiB").memory == 2**20
    assert jl.reshape(x, (64,), memory="1MiB").shape == (64,)
    with pytest.raises(jl.LayoutError, match="memory=16 is too little"):
        jl.redistribute(x, jax.P(None, "data"), memory="16B")
