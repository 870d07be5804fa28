"""Tracing a model as it would be traced on the hardware that it is compiled for.

Model libraries choose kernels and sharding constraints by asking JAX which platform it runs on. For a compile-only
mesh the true answer is "cpu", and gives another program than the one that the hardware would run.
"""

import contextlib
import contextvars
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import jax
from jax.extend import backend as jax_backend

_TARGET: contextvars.ContextVar[Sequence[Any]] = contextvars.ContextVar("target", default=())
_real_devices = jax.devices


def _first_host(devices: Sequence[Any]) -> list[Any]:
    return [device for device in devices if device.process_index == devices[0].process_index]


_ANSWERS: dict[str, tuple[Callable[..., Any], Callable[[Sequence[Any]], Any]]] = {
    "default_backend": (jax.default_backend, lambda devices: devices[0].platform),
    "devices": (jax.devices, list),
    "device_count": (jax.device_count, len),
    "local_devices": (jax.local_devices, _first_host),
    "local_device_count": (jax.local_device_count, lambda devices: len(_first_host(devices))),
    "get_backend": (jax_backend.get_backend, lambda devices: devices[0].client),
}
"""JAX's own function for each question, and the answer that some devices give."""


def is_compile_only(device: Any) -> bool:
    return device.platform != "cpu" and device not in _real_devices()


@contextlib.contextmanager
def traced_for(devices: Sequence[Any]) -> Iterator[None]:
    """Inside the block, and on this thread, ``jax.devices()`` and its kin answer for compile-only ``devices``.

    ``jit`` keeps what it traces here apart from what it traces elsewhere. For real devices this does nothing.
    """
    if not devices or not is_compile_only(devices[0]):
        yield
        return
    token = _TARGET.set(sorted(devices, key=lambda device: device.id))
    try:
        with _REPLACEMENTS.in_place() as trace_key, trace_key((devices[0].device_kind, len(devices))):
            yield
    finally:
        _TARGET.reset(token)


class _Replacements:
    """The functions that answer. All threads share them, so JAX's own return only when the last block has ended."""

    def __init__(self) -> None:
        self._lock, self._blocks, self._undo = threading.Lock(), 0, contextlib.ExitStack()
        self._trace_key = functools.cache(jax.make_user_context)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[Any]:
        """It yields the context by which ``jit`` keeps traces apart."""
        with self._lock:
            self._blocks, trace_key = self._blocks + 1, self._trace_key()
            for names in _namespaces():
                for name, (original, answer) in _ANSWERS.items():
                    if names.get(name) is original:
                        names[name] = _answering(original, answer)
                        self._undo.callback(names.__setitem__, name, original)
        try:
            yield trace_key
        finally:
            with self._lock:
                self._blocks -= 1
                if not self._blocks:
                    self._undo.close()


_REPLACEMENTS = _Replacements()


def _namespaces() -> list[dict[str, Any]]:
    """The globals of every module that may have imported one of the functions. JAX's internals keep the truth."""
    return [
        vars(module)
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and not name.startswith(("jax._", "jax_plugins"))
    ]


def _answering(original: Callable[..., Any], answer: Callable[[Sequence[Any]], Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def ask(*args: Any, **kwargs: Any) -> Any:
        devices = _TARGET.get()
        if not devices:
            return original(*args, **kwargs)
        own = (devices[0].platform, "cuda") if devices[0].platform == "gpu" else (devices[0].platform,)
        names_another = any(isinstance(x, str) and x not in own for x in (*args, *kwargs.values()))
        return original(*args, **kwargs) if names_another else answer(devices)

    return ask
