"""State that envs share: the globals, class attributes, closures and arguments their code names.

A copy of an env in another process, or in compiled code, is right only while that state stays as
it was. `SharedState` walks from some roots through the classes and functions that they refer to,
takes a checksum of each variable on the way, and can later name one that has changed.
"""

import dis
import gc
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, ModuleType
from typing import NamedTuple

import gymnasium as gym

from vecpg.envs.isolation.checksums import CACHED_FUNCTION, Checksum
from vecpg.envs.isolation.imports import load_entry_point

_LIBRARY_PATHS = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
_CODE = type, FunctionType, BuiltinFunctionType, ModuleType, property, staticmethod, classmethod
_IMMUTABLE = *_CODE, int, float, str, bytes, type(None)
# Gymnasium and Python write into these themselves.
_IGNORED_ATTRIBUTES = "metadata", "_abc_impl", "_value2member_map_"


class _Variable(NamedTuple):
    read: Callable[[], object]  # returns the current value
    value: object  # at the snapshot, like the checksum
    checksum: int | None  # None for a value that cannot be copied, such as a connection
    is_immutable: bool


class SharedState:
    """A snapshot of all that `roots` lead to, through the user's code and the envs' own modules.

    With `whole_packages` it also goes through the other modules of the envs' packages. Those keep
    caches that envs write to, so it is only of use for finding the caller's changes.

    Attributes:
        has_user_code: Whether the walk reached code that is not installed.
        generators: The random generators that it reached, except the global ones.
        functions: The functions that it went through.
        microseconds: An estimate of the time that `changed` takes.
    """

    def __init__(self, whole_packages: bool = False, /, **roots: object) -> None:
        self.has_user_code = False
        self.generators: list[object] = []
        self.functions: list[FunctionType] = []
        self.microseconds = 0.0
        self._whole_packages = whole_packages
        self._variables: dict[str, _Variable] = {}
        self._env_scopes: set[str] = set()  # the modules or packages that define env classes
        self._library_constants: set[str] = set()  # safe to fork, such as Box2D's shapes
        self._discovered: dict[int, object] = {}  # by id; holding the objects keeps the ids unique
        self._to_visit: list[object] = []
        for name in roots:
            self._watch(f"the env's {name}", partial(roots.get, name))
        while self._to_visit:
            self._visit(self._to_visit.pop())

    @property
    def checksums(self) -> dict[str, int | None]:
        """The checksum of each variable. Two processes with equal state have equal checksums."""
        return {name: variable.checksum for name, variable in self._variables.items()}

    @property
    def uncopyable(self) -> str | None:
        """The name of something that processes cannot each have a copy of, such as a socket."""
        names = (name for name, checksum in self.checksums.items() if checksum is None)
        return next((name for name in names if name not in self._library_constants), None)

    def changed(self) -> str | None:
        """The name of something that has changed since the snapshot."""
        for name, (read, old_value, checksum, is_immutable) in self._variables.items():
            value = read()
            if not (is_immutable and value is old_value) and Checksum(value).value != checksum:
                return name
        return None

    def _watch(self, name: str, read: Callable[[], object]) -> None:
        """Add a variable to the snapshot, and queue the code and generators in its value."""
        value = read()
        while name in self._variables:  # the closures of several lambdas can have one name
            if self._variables[name].value is value:
                return
            name += "'"
        is_immutable = _is_immutable(value)
        checksum = Checksum(value, self._discover)
        self._variables[name] = _Variable(read, value, checksum.value, is_immutable)
        self.microseconds += 0.1 if is_immutable else checksum.microseconds

    def _discover(self, value: object) -> None:
        if id(value) not in self._discovered:
            self._discovered[id(value)] = value
            self._to_visit.append(value)

    def _discover_within(self, value: object) -> None:
        """Queue the code and generators in `value`, without watching the value itself."""
        Checksum(value, self._discover)

    def _visit(self, value: object) -> None:
        if isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, CACHED_FUNCTION):
            if not _is_installed(value.__module__):
                # Only what it holds now: results that it caches later are no change of state.
                results = _cached_results(value)
                self._watch(f"the result of {getattr(value, '__name__', value)}", results.copy)
        else:
            self.generators.append(value)

    def _visit_class(self, cls: type) -> None:
        is_user_code = not _is_installed(cls.__module__)
        if issubclass(cls, gym.Env) and cls.__module__ != "gymnasium.core":
            self._env_scopes.add(self._scope_of(cls.__module__))
        elif not (is_user_code or (self._whole_packages and self._covers(cls.__module__))):
            return
        self.has_user_code |= is_user_code
        self._watch(cls.__qualname__, _AttributeNames(cls).read)
        for name in _attribute_names(cls):
            self._watch(f"{cls.__qualname__}.{name}", partial(vars(cls).get, name))
        for base in cls.__bases__:
            self._discover(base)

    def _visit_function(self, function: FunctionType) -> None:
        if hasattr(function, "__wrapped__"):
            self._discover_within(function.__wrapped__)
        namespace, name = function.__globals__, function.__qualname__
        module = namespace.get("__name__", "")
        if not self._covers(module):
            return
        self.has_user_code |= not _is_installed(module)
        self.functions.append(function)

        for attribute in ("__defaults__", "__kwdefaults__", "__dict__"):
            if getattr(function, attribute):
                self._watch(f"{name}.{attribute}", partial(getattr, function, attribute))
        closure = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for variable, cell in closure:
            self._watch(f"{variable} in {name}", partial(_cell_contents, cell))

        global_names, all_names, strings = _names_in(function.__code__)
        for variable in global_names:
            self._watch(f"{module}.{variable}", partial(namespace.get, variable))
            if _is_installed(module) and not hasattr(namespace.get(variable), "close"):
                self._library_constants.add(f"{module}.{variable}")
        # A module is either a global, or is imported inside the function.
        maybe_modules = [*map(namespace.get, global_names), *map(sys.modules.get, all_names)]
        self._watch_module_attributes(maybe_modules, all_names)
        for string in strings:  # any may be an env id, as in gymnasium.make("Name-v0")
            with suppress(Exception):  # if a real id fails to load, making the env will report it
                spec = gym.registry[string.rpartition(":")[2]]
                self._discover_within((load_entry_point(spec.entry_point), spec.kwargs))

    def _watch_module_attributes(self, candidates: list[object], names: list[str]) -> None:
        """Watch whatever a function may read as `module.name` or `module.submodule.name`."""
        for module in candidates:  # the list grows, which is how submodules are reached
            if isinstance(module, ModuleType) and self._covers(module.__name__):
                namespace = vars(module)
                for name in filter(namespace.__contains__, names):
                    self._watch(f"{module.__name__}.{name}", partial(namespace.get, name))
                    if not any(namespace[name] is candidate for candidate in candidates):
                        candidates.append(namespace[name])

    def _covers(self, module: str) -> bool:
        """Whether the walk goes into this module's code."""
        return not _is_installed(module) or self._scope_of(module) in self._env_scopes

    def _scope_of(self, module: str) -> str:
        """The module, or with `whole_packages` its package (for gymnasium, its sub-package)."""
        if not self._whole_packages:
            return module
        depth = 2 if module.startswith("gymnasium.") else 1
        return ".".join(module.split(".")[:depth])


def _is_installed(module: str) -> bool:
    """Whether a module is Python's, vecpg's or a package's, and so not the user's own code."""
    name = str(module).partition(".")[0]
    if name in ("vecpg", "__main__"):
        return name == "vecpg"
    package = sys.modules.get(name)
    path = getattr(package, "__file__", None) or next(iter(getattr(package, "__path__", ())), None)
    return path.startswith(_LIBRARY_PATHS) if path else name in sys.stdlib_module_names


def _attribute_names(cls: type) -> list[str]:
    """The attributes to watch. Of those with double underscores, only the methods."""
    return [
        name
        for name, value in vars(cls).items()
        if name not in _IGNORED_ATTRIBUTES
        and (not name.startswith("__") or type(value) is FunctionType)
    ]


class _AttributeNames:
    """Shows when a class gains or loses an attribute. It lists them only if their count changes."""

    def __init__(self, cls: type) -> None:
        self._class = cls
        self._count, self._names = -1, ""

    def read(self) -> str:
        if (count := len(vars(self._class))) != self._count:
            self._count, self._names = count, " ".join(_attribute_names(self._class))
        return self._names


def _is_immutable(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    if isinstance(value, BuiltinFunctionType):  # `append` of a list changes with its list
        return isinstance(value.__self__, ModuleType | None)
    return isinstance(value, _IMMUTABLE)


def _cached_results(function: object) -> list[object]:
    """The results in a `functools.cache`, which only the garbage collector can reach."""
    held: list[object] = []
    for part in gc.get_referents(function):
        if part is not vars(function):
            held += part.values() if type(part) is dict else [part]
    return [item for item in held if not callable(item) and type(item).__name__ != "_lru_list_elem"]


def _cell_contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not assigned yet
        return None


@cache
def _names_in(code: CodeType) -> tuple[list[str], list[str], list[str]]:
    """The globals, all names and the string constants in a function and in those inside it."""
    codes = list(_with_nested(code))
    instructions = (op for inner in codes for op in dis.get_instructions(inner))
    global_names = {op.argval for op in instructions if op.opname.endswith("_GLOBAL")}
    all_names = {name for inner in codes for name in inner.co_names}  # attributes and imports too
    strings = [value for inner in codes for value in inner.co_consts if isinstance(value, str)]
    return sorted(global_names), sorted(all_names), strings


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
