"""Every test runs on eight virtual CPU devices, and property tests are seeded."""

import importlib.util
import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Most tests spend their time compiling tiny programs. This skips optimising the machine code, and changes no HLO.
if not any(importlib.util.find_spec(plugin) for plugin in ("libtpu", "jax_cuda12_plugin")):
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true")
os.environ.setdefault("JAXLAYOUT_VERIFY", "1")
os.environ.setdefault("KERAS_BACKEND", "jax")

import hypothesis
import jax

jax.config.update("jax_num_cpu_devices", 8)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
hypothesis.settings.load_profile("seeded")
