"""Draws layout.png beside this file: what ``show`` gives in a notebook, as Chromium renders it."""

import subprocess
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

import jaxlayout as jl

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 8)

mesh = jl.make_mesh({"data": 4, "model": 2})
params = {"embed": jnp.ones((1024, 512)), "up": jnp.ones((512, 2048))}
shardings = jl.param_shardings(params, mesh, {"up": P(None, "model"), "embed": P()})
params = jax.device_put(params, shardings)
mu = jl.shard_optimizer(optax.adam(1e-3), shardings, over="data").init(params)[0].mu

pictures = {
    'jl.show(params["up"])': jl.show(params["up"]),
    'jl.show(mu["up"], within=params["up"])': jl.show(mu["up"], within=params["up"]),
    'jl.show({"params": params, "mu": mu})': jl.show({"params": params, "mu": mu}),
}
STYLE = """
body{margin:18px 18px 0;color:#1f2328;background:#fff;display:grid;grid-template-columns:1fr 1fr;gap:18px 24px}
section:last-child{grid-column:span 2}
pre{margin:0 0 8px;padding:6px 10px;border-radius:6px;background:#f3f4f6;font-size:13px}
"""
FLAGS = (
    "--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars --force-device-scale-factor=1.5 --window-size=1180,530"
)

with tempfile.TemporaryDirectory() as folder:
    page = Path(folder, "layout.html")
    sections = (f"<section><pre>{code}</pre>{picture._repr_html_()}</section>" for code, picture in pictures.items())
    page.write_text(f"<!doctype html><style>{STYLE}</style>{''.join(sections)}")
    paths = f"--user-data-dir={folder}/profile", f"--screenshot={Path(__file__).resolve().with_suffix('.png')}"
    subprocess.run(["chromium", *FLAGS.split(), *paths, page.as_uri()], check=True, capture_output=True)
