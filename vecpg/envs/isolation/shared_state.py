"""State that envs share: the globals, class attributes, closures and arguments their code names.

A copy of an env in another process, or in compiled code, is right only while that state stays as
it was. This module notices when it does not.
"""

import dis
import gc
import pickle
import random
import site
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from vecpg.envs.isolation.global_generators import is_global
from vecpg.envs.registry import load_entry_point

_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_CODE = type, FunctionType, BuiltinFunctionType, ModuleType, property, staticmethod, classmethod
_IMMUTABLE = *_CODE, int, float, str, bytes, type(None)
# Gymnasium and Python write into these themselves.
_IGNORED_ATTRIBUTES = "metadata", "_abc_impl", "_value2member_map_"
_CACHED_FUNCTION: Any = type(cache(int))


class _Variable(NamedTuple):
    name: str
    read: Callable[[], Any]
    value: Any
    checksum: int | None  # None for a value that cannot be copied, such as a connection
    is_immutable: bool


class SharedState:
    """A snapshot of all that `roots` lead to, through the user's code and the envs' own modules.

    With `whole_packages` it also goes through the other modules of the envs' packages. Those keep
    caches that envs write to, so that suits only a search for the caller's changes.
    """

    def __init__(self, whole_packages: bool = False, /, **roots: Any) -> None:
        self._whole_packages = whole_packages
        self.has_user_code = False
        self.generators: list[Any] = []  # of random numbers, but for the global ones
        self.functions: list[FunctionType] = []
        self.microseconds = 0.0  # that `changed` takes, judged by sizes so that no timing matters
        self._variables: dict[str, _Variable] = {}
        self._env_modules: set[str] = set()  # or their packages
        self._constants: set[str] = set()  # a package's globals, such as Box2D's shapes
        self._seen: dict[int, Any] = {}
        self._pending: list[Any] = []
        for name in roots:
            self._watch(f"the env's {name}", partial(roots.get, name))
        while self._pending:
            self._enter(self._pending.pop())

    @property
    def checksums(self) -> dict[str, int | None]:
        """They are equal in a process whose state is equal."""
        return {name: variable.checksum for name, variable in self._variables.items()}

    @property
    def uncopyable(self) -> str | None:
        """The name of something that processes cannot each have a copy of, such as a socket."""
        names = (name for name, checksum in self.checksums.items() if checksum is None)
        return next((name for name in names if name not in self._constants), None)

    def changed(self) -> str | None:
        """The name of something that has changed since the snapshot."""
        for name, read, before, checksum, is_immutable in self._variables.values():
            value = read()
            if (value is not before or not is_immutable) and _checksum(value, id) != checksum:
                return name
        return None

    def _watch(self, name: str, read: Callable[[], Any]) -> None:
        value = read()
        while name in self._variables:  # such as the closures of several lambdas
            if self._variables[name].value is value:
                return
            name += "'"
        checksum, is_immutable = _Checksum(), _is_immutable(value)
        number = _checksum(value, self._found, checksum)
        self._variables[name] = _Variable(name, read, value, number, is_immutable)
        self.microseconds += 0.1 if is_immutable else checksum.microseconds

    def _found(self, value: Any) -> None:
        if id(value) not in self._seen:
            self._seen[id(value)] = value
            self._pending.append(value)

    def _enter(self, value: Any) -> None:
        if isinstance(value, type):
            self._enter_class(value)
        elif isinstance(value, FunctionType):
            self._enter_function(value)
        elif isinstance(value, _CACHED_FUNCTION):
            if not is_installed(value.__module__):
                self._watch(f"the result of {value.__name__}", _cached_results(value).copy)
        else:
            self.generators.append(value)

    def _covers(self, module: str) -> bool:
        return not is_installed(module) or self._scope(module) in self._env_modules

    def _scope(self, module: str) -> str:
        if not self._whole_packages:
            return module
        return ".".join(module.split(".")[: 2 if module.startswith("gymnasium.") else 1])

    def _enter_class(self, kind: type) -> None:
        is_users = not is_installed(kind.__module__)
        if issubclass(kind, gym.Env) and kind.__module__ != "gymnasium.core":
            self._env_modules.add(self._scope(kind.__module__))
        elif not (is_users or (self._whole_packages and self._covers(kind.__module__))):
            return
        self.has_user_code |= is_users
        self._watch(kind.__qualname__, _AttributeNames(kind).read)
        for name in _attribute_names(kind):
            self._watch(f"{kind.__qualname__}.{name}", partial(vars(kind).get, name))
        for base in kind.__bases__:
            self._found(base)

    def _enter_function(self, function: FunctionType) -> None:
        module, name = function.__globals__.get("__name__", ""), function.__qualname__
        if hasattr(function, "__wrapped__"):
            _checksum(function.__wrapped__, self._found)
        if not self._covers(module):
            return
        self.has_user_code |= not is_installed(module)
        self.functions.append(function)
        for field in ("__defaults__", "__kwdefaults__", "__dict__"):
            if getattr(function, field):
                self._watch(f"{name}.{field}", partial(getattr, function, field))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for variable, cell in cells:
            self._watch(f"{variable} in {name}", partial(_contents, cell))
        names = _names_in(function.__code__)
        for variable in names.globals:
            self._watch(f"{module}.{variable}", partial(function.__globals__.get, variable))
            if is_installed(module) and not hasattr(function.__globals__.get(variable), "close"):
                self._constants.add(f"{module}.{variable}")
        named = [*map(function.__globals__.get, names.globals), *map(sys.modules.get, names.all)]
        self._enter_modules(named, names.all)
        for text in names.texts:  # as in gymnasium.make("Name-v0")
            with suppress(Exception):  # making the env will report it
                spec = gym.registry[text.rpartition(":")[2]]
                _checksum((load_entry_point(spec.entry_point), spec.kwargs), self._found)

    def _enter_modules(self, candidates: list[Any], names: list[str]) -> None:
        """Watch what a function may read as `module.name`."""
        for module in candidates:  # which grows on the way
            if isinstance(module, ModuleType) and self._covers(module.__name__):
                for name in filter(vars(module).__contains__, names):
                    self._watch(f"{module.__name__}.{name}", partial(vars(module).get, name))
                    if not any(vars(module)[name] is other for other in candidates):
                        candidates.append(vars(module)[name])


def is_installed(module: str) -> bool:
    """Whether a module is Python's, vecpg's or a package's, and so not the user's own code."""
    package = str(module).partition(".")[0]
    found = sys.modules.get(package)
    file = getattr(found, "__file__", None) or next(iter(getattr(found, "__path__", ())), None)
    if package in ("vecpg", "__main__"):
        return package == "vecpg"
    return file.startswith(_INSTALLED) if file else package in sys.stdlib_module_names


def _attribute_names(kind: type) -> list[str]:
    return [
        name
        for name, value in vars(kind).items()
        if name not in _IGNORED_ATTRIBUTES and (name[:2] != "__" or type(value) is FunctionType)
    ]


class _AttributeNames:
    """A class's, which change as it gains or loses one."""

    def __init__(self, kind: type) -> None:
        self._kind, self._count, self._names = kind, -1, ""

    def read(self) -> str:
        if (count := len(vars(self._kind))) != self._count:
            self._count, self._names = count, " ".join(_attribute_names(self._kind))
        return self._names


def _is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE) and not _is_bound_to_data(value)


def _is_bound_to_data(value: Any) -> bool:
    """Such as `append` of a list."""
    is_builtin = isinstance(value, BuiltinFunctionType)
    return is_builtin and not isinstance(value.__self__, ModuleType | None)


def _cached_results(function: Any) -> list[Any]:
    """What `functools.cache` holds now. Results that it adds later are no change of state."""
    held = (part for part in gc.get_referents(function) if part is not vars(function))
    results = (r for part in held for r in (part.values() if type(part) is dict else [part]))
    return [r for r in results if not callable(r) and type(r).__name__ != "_lru_list_elem"]


def _contents(cell: Any) -> Any:
    with suppress(ValueError):  # it is not filled yet
        return cell.cell_contents


class _Names(NamedTuple):
    globals: list[str]
    all: list[str]  # with those of attributes and imports
    texts: list[str]


@cache
def _names_in(code: CodeType) -> _Names:
    codes = list(_nested(code))
    instructions = (step for inner in codes for step in dis.get_instructions(inner))
    return _Names(
        sorted({step.argval for step in instructions if step.opname.endswith("_GLOBAL")}),
        sorted({name for inner in codes for name in inner.co_names}),
        [text for inner in codes for text in inner.co_consts if isinstance(text, str)],
    )


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _checksum(
    value: Any, found: Callable[[Any], object], checksum: "_Checksum | None" = None
) -> int | None:
    """Of the value's pickle, which is never stored. `found` gets the code and generators in it."""
    checksum = checksum or _Checksum()
    try:
        _Pickler(checksum, found).dump(value)
    except Exception:
        return None
    return checksum.value


class _Checksum:
    value, microseconds = 0, 3.0

    def write(self, data: Any) -> None:
        self.microseconds += memoryview(data).nbytes / 100
        self.value = zlib.crc32(data, self.value)


class _Pickler(pickle.Pickler):
    def __init__(self, checksum: _Checksum, found: Callable[[Any], object]) -> None:
        super().__init__(checksum, protocol=5)
        self._checksum, self._found = checksum, found

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType | _CACHED_FUNCTION) or _is_generator(value):
            self._found(value)
        self._checksum.microseconds += 1 + (value.nbytes / 1000 if _is_writable_array(value) else 0)
        stand_in = None if value is list else _stand_in(value)
        return NotImplemented if stand_in is None else (list, ([stand_in],))


def _is_generator(value: Any) -> bool:
    torch = sys.modules.get("torch")
    kinds = random.Random, np.random.BitGenerator, *([torch.Generator] if torch else [])
    return isinstance(value, kinds) and not is_global(value)


def _is_writable_array(value: Any) -> bool:
    """A mapped file may be huge, and all processes see what one of them writes to it."""
    is_array = isinstance(value, np.ndarray) and not isinstance(value, np.memmap)
    return is_array and value.flags.writeable


def _stand_in(value: Any) -> Any:
    """What to pickle in place of a value; None for the value itself."""
    if isinstance(value, FunctionType):
        return f"{value.__code__.co_filename}:{value.__code__.co_firstlineno}"
    if isinstance(value, type | ModuleType) or (
        callable(value) and "py_func" in dir(value)
    ):  # Numba's
        return value.__name__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, cached_property):
        return value.func
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return value.shape, _is_writable_array(value) and zlib.crc32(
            np.ravel(value).view(np.uint8).data
        )
    if isinstance(value, MappingProxyType):
        return dict(value)
    if is_global(value) or any(value is stream for stream in _standard_streams()):
        return "the process's own"
    if isinstance(value, _CACHED_FUNCTION) and _takes_no_arguments(value.__wrapped__):
        return value.__wrapped__, value.cache_info().currsize  # a global that is made on first use
    is_wrapper = callable(value) or isinstance(value, classmethod)
    return getattr(value, "__wrapped__", None) if is_wrapper else None


def _standard_streams() -> tuple[Any, ...]:
    return sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__


def _takes_no_arguments(function: Any) -> bool:
    return isinstance(function, FunctionType) and not function.__code__.co_argcount
