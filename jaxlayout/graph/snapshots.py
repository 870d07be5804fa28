"""A key for what an object holds now, so that a cache notices when an argument has been changed in place."""

import collections
import dis
import functools
import inspect
import itertools
import numbers
import types
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np

from jaxlayout.compat import JITTED

_UNCHANGING = (jax.Array, jax.Ref, JITTED, types.ModuleType)
"""Kept by identity. A program reads a ref when it runs, so what the ref holds is no part of the program."""
_VALUES = (jax.sharding.Sharding, jax.sharding.Mesh, jax.sharding.AbstractMesh, jax.sharding.PartitionSpec, np.dtype)
"""Compared by ``==``. Their attributes include caches."""
_SETTINGS = (numbers.Number, str, tuple, list, dict, set, np.ndarray, types.NoneType)
_EMPTY_CELL = types.CellType()
_ATTRIBUTE_USES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "COPY")  # the last begins `self.count += 1`


class Snapshot:
    """Equal to another only if the two objects held the same, at any depth, when the snapshots were taken.

    It reads containers, attributes and closures. What has none of these, such as a lock or an open file, is compared
    by identity. Of the object behind a method it reads only the attributes that the method uses, so a
    trainer's step counter and data set are no part of its loss.
    """

    def __init__(self, value: Any) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}  # it keeps them alive, so that no other object takes their ids
        keys, waiting = [], [value]
        while waiting:
            key, parts = self._read(waiting.pop())
            keys.append((key, len(parts)))
            waiting += parts
        self._keys = tuple(keys)
        self._hash = hash(self._keys)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._keys == other._keys

    def __hash__(self) -> int:
        return self._hash

    def _read(self, x: Any) -> tuple[object, list[Any]]:
        """What tells ``x`` from others of its kind, and the objects that it holds."""
        kind = type(x)
        if kind in (str, bytes, int, bool, types.NoneType) or isinstance(x, _VALUES):
            return (kind, x), []
        if kind in (float, complex):
            return (kind, repr(x)), []  # which tells 0.0 from -0.0, and finds NaN equal to itself
        if kind is tuple:
            return kind, list(x)
        if isinstance(x, jax.tree_util.PyTreeDef):
            return kind, [x.node_data(), *x.children()]
        if isinstance(x, np.ndarray | np.generic) and not x.dtype.hasobject:
            return (kind, x.dtype, x.shape, hash(x.tobytes())), []
        if id(x) in self._seen:
            return self._seen[id(x)][0], []
        self._seen[id(x)] = len(self._seen), x
        return _contents(x)


def _contents(x: Any) -> tuple[object, list[Any]]:
    if isinstance(x, _UNCHANGING):
        return ("is", id(x)), []
    if isinstance(x, type):
        attributes = [item for base in x.__mro__ for item in vars(base).items()]
        return ("is", id(x)), [y for name, y in attributes if not name.startswith("_") and isinstance(y, _SETTINGS)]
    if isinstance(x, types.FunctionType):
        return ("is", id(x)), [x.__defaults__, x.__kwdefaults__, *(x.__closure__ or ())]
    if isinstance(x, types.CellType):
        return "cell", [] if x == _EMPTY_CELL else [x.cell_contents]
    if isinstance(x, types.MethodType):
        owner, names = x.__self__, _attributes_used(type(x.__self__), x.__func__)
        if names is None or isinstance(owner, type) or not _is_all_python(type(owner)):
            return "method", [x.__func__, owner]
        return "method", [x.__func__, type(owner), *(item for item in _attributes(owner) if item[0] in names)]
    parts = [type(x), *_attributes(x)]
    if isinstance(x, dict | types.MappingProxyType):
        return "object", [*parts, *x.items()]
    if isinstance(x, tuple | list | set | frozenset | collections.deque | bytearray):
        return "object", [*parts, *x]
    if isinstance(x, np.ndarray):
        return "object", [*parts, x.tolist()]
    if isinstance(x, functools.partial):
        return "object", [*parts, x.func, x.args, x.keywords]
    if _is_all_python(type(x)):
        return "object", parts
    return ("equals", x) if isinstance(x, Hashable) else ("is", id(x)), parts


def _attributes(x: Any) -> Iterator[tuple[str, Any]]:
    yield from getattr(x, "__dict__", {}).items()
    for base in type(x).__mro__:
        if "__slots__" in vars(base):
            slots = [name for name, slot in vars(base).items() if isinstance(slot, types.MemberDescriptorType)]
            yield from ((name, getattr(x, name, None)) for name in slots)


def _is_all_python(kind: type) -> bool:
    """Whether the attributes are all that an instance holds. One of an extension type holds what cannot be read."""
    creator = next(base for base in kind.__mro__ if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType))
    return kind is types.SimpleNamespace or (creator is object and kind is not object)


def _attributes_used(owner: type, method: Any) -> set[str] | None:
    """The names in a method, and in those that it calls. None if one of them hands ``self`` to other code."""
    names: set[str] = set()
    waiting = [method]
    while waiting:
        item = waiting.pop()
        if isinstance(item, property):
            waiting.append(item.fget)
        elif callable(item) and not isinstance(item, type | staticmethod):
            code = getattr(inspect.unwrap(item), "__code__", None)
            if code is None or not code.co_argcount or (used := _names_in(code, code.co_varnames[0])) is None:
                return None
            waiting += [vars(base)[name] for base in owner.__mro__ for name in used - names if name in vars(base)]
            names |= used
    return names


@functools.lru_cache(maxsize=256)
def _names_in(code: types.CodeType, self_name: str) -> frozenset[str] | None:
    for load, use in itertools.pairwise(dis.get_instructions(code)):
        is_load = "LOAD_FAST" in load.opname or load.opname == "LOAD_DEREF"
        *others, last = load.argval if is_load and isinstance(load.argval, tuple) else [load.argval]
        if is_load and (self_name in others or (last == self_name and use.opname not in _ATTRIBUTE_USES)):
            return None
    inner = [_names_in(x, self_name) for x in code.co_consts if isinstance(x, types.CodeType)]
    return None if None in inner else frozenset(code.co_names).union(*filter(None, inner))
