"""Tell the user's code from libraries', and find the global variables and class attributes that it names."""

from __future__ import annotations

import dis
import inspect
import signal
import sys
from collections.abc import Hashable, Iterable, Iterator
from functools import cache, lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from torch import nn

_FRAMEWORKS = frozenset(
    {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "deepspeed", "gradguard"}
)
_SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
_SIGNALS = [number for number in signal.Signals if number.name in _SIGNAL_NAMES]  # Windows lacks some
_MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"}

Variable = tuple[Any, str]
"""A dict of globals or a class, and a name in it."""


class UserCode:
    """Knows which code is the user's: all outside site-packages, and the package of each `adopt`ed object."""

    def __init__(self) -> None:
        self._packages: set[str] = set()
        self._foreign: dict[type, frozenset[str]] = {}
        self._variables: dict[Hashable, tuple[list[Variable], list[FunctionType]]] = {}

    def adopt(self, step: Any) -> None:
        """Take the package that defines a step for the user's, since a project may be installed."""
        package = package_of(getattr(step, "__module__", None))
        if package not in _FRAMEWORKS and package not in sys.stdlib_module_names:
            self._packages.add(package)

    def defines(self, value: Any) -> bool:
        """Whether a function, a class or a module is the user's."""
        if isinstance(value, FunctionType):  # a library's decorator gives its wrapper the user's `__module__`
            name = value.__globals__.get("__name__")
        else:
            name = value.__name__ if isinstance(value, ModuleType) else value.__module__
        return is_local(name) or package_of(name) in self._packages

    def is_running(self, frame: FrameType) -> bool:
        """Whether this frame runs the user's code."""
        name = frame.f_globals.get("__name__")
        return is_local(name) or package_of(name) in self._packages

    def is_stateless(self, value: Any) -> bool:
        """Whether it is a function that names no variable and holds none, as most losses and activations are."""
        if type(value) is not FunctionType:
            return inspect.isbuiltin(value)
        return not (_holds_state(value) or any(self.reach_of(value)))

    def reach_of(self, start: FunctionType | type) -> tuple[list[Variable], list[FunctionType]]:
        """The variables that this code names, through all that it calls, and the functions that hold state there."""
        key = (start.__code__, id(start.__globals__)) if isinstance(start, FunctionType) else start
        if key not in self._variables:
            self._variables[key] = self._search(start)
        return self._variables[key]

    def _search(self, start: FunctionType | type) -> tuple[list[Variable], list[FunctionType]]:
        variables: dict[tuple[int, str], Variable] = {}
        seen: dict[int, Any] = {id(start): start}
        pending: list[Any] = [start]
        while pending:
            for owner, name, value in self._names_in(pending.pop()):
                found = [*_code_in(value)]
                if not (found or isinstance(value, ModuleType) or inspect.isroutine(value)):
                    variables[id(owner), name] = owner, name
                for code in found:
                    if id(code) not in seen:
                        seen[id(code)] = code
                        pending.append(code)
        functions = [code for code in seen.values() if isinstance(code, FunctionType) and code is not start]
        stateful = [function for function in functions if self.defines(function) and _holds_state(function)]
        return [*variables.values()], stateful

    def named_by(self, code: FunctionType | type) -> Iterator[Any]:
        """The values of a function's globals or of a class's attributes, and the code that they wrap."""
        for _, _, value in self._names_in(code):
            yield from (value, *_code_in(value))

    def _names_in(self, code: FunctionType | type) -> Iterator[tuple[Any, str, Any]]:
        """The owner, name and value of each attribute of a class, or of each global that a function uses."""
        if isinstance(code, type):
            for kind in filter(self.defines, code.__mro__):
                for name, value in vars(kind).items():
                    is_pythons = name.startswith(("__", "_abc_")) or inspect.isdatadescriptor(value)
                    if not is_pythons or next(_code_in(value), None):
                        yield kind, name, value
        elif self.defines(code):
            for name in _operands(code.__code__, ("LOAD_GLOBAL", "STORE_GLOBAL")):
                value = code.__globals__.get(name)
                if name in code.__globals__ or name in _operands(code.__code__, ("STORE_GLOBAL",)):
                    yield code.__globals__, name, value
                if isinstance(value, ModuleType):
                    yield from self._names_through(value, code.__code__, set())

    def _names_through(self, module: ModuleType, code: CodeType, seen: set[str]) -> Iterator[tuple[Any, str, Any]]:
        """The same for what code reaches through a module of the user's, as in `config.step` and `pkg.losses.mean`."""
        if module.__name__ in seen or not self.defines(module):
            return
        for name in _operands(code, ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")) & vars(module).keys():
            yield vars(module), name, vars(module)[name]
            if isinstance(inner := vars(module)[name], ModuleType):
                yield from self._names_through(inner, code, seen | {module.__name__})

    def foreign_attributes(self, kind: type) -> frozenset[str]:
        """The attributes of an instance that the libraries among its base classes manage."""
        if kind not in self._foreign:
            self._foreign[kind] = _attributes_set_by(tuple(base for base in kind.__mro__ if not self.defines(base)))
        return self._foreign[kind]


def framework_attributes(module: Any) -> frozenset[str]:
    """The attributes of a module that torch and the trainer manage, and the methods that they patch on it."""
    return _framework_attributes_of(module.__class__)


@lru_cache(maxsize=1024)
def _framework_attributes_of(kind: type) -> frozenset[str]:
    bases = (base for base in kind.__mro__ if package_of(base.__module__) in _FRAMEWORKS - {"torch", "gradguard"})
    methods = {name for name in dir(kind) if isinstance(inspect.getattr_static(kind, name, None), FunctionType)}
    return _MODULE_TABLES | methods | (_attributes_set_by(tuple(bases)) - {"_hparams", "training"})


@lru_cache(maxsize=1024)
def managed_attributes(kind: type) -> frozenset[str]:
    """The attributes that a library's class defines or sets. Any other on an instance was put there from outside."""
    return _attributes_set_by(kind.__mro__).union(*map(vars, kind.__mro__))


def is_a_frameworks(module: str | None) -> bool:
    """Whether the module of this name belongs to torch, to a trainer or to GradGuard."""
    return package_of(module) in _FRAMEWORKS


def is_a_wrapper(module: nn.Module) -> bool:
    """Whether all of its attributes are a framework's, as those of DDP's wrapper and of a lazy layer are."""
    if isinstance(module, nn.modules.lazy.LazyModuleMixin) and hasattr(module, "_initialize_hook"):
        return True
    origins = [kind.__module__ for kind in type(module).__mro__ if kind not in (nn.Module, object)]
    is_a_layer = any(origin.startswith("torch.nn.modules.") for origin in origins)
    return bool(origins) and not is_a_layer and all(map(is_a_frameworks, origins))


def set_by_signal_handlers() -> frozenset[str]:
    """The names of flags such as `stop_requested`, which a signal may have set in the middle of a step."""
    handlers = (signal.getsignal(number) for number in _SIGNALS)
    found = (code for handler in handlers for code in _code_in(getattr(handler, "__func__", handler)))
    stores = ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")
    return frozenset().union(*(_operands(code.__code__, stores) for code in found if type(code) is FunctionType))


def _code_in(value: Any) -> Iterator[Any]:
    """The functions or the class that a value stands for, through decorators."""
    if isinstance(value, property):
        yield from _code_in(value.fget)
    elif isinstance(value, staticmethod | classmethod):
        yield from _code_in(value.__func__)
    elif isinstance(value, FunctionType | type):
        yield value
        if isinstance(value, FunctionType):
            yield from _code_in(getattr(value, "__wrapped__", None))


def _holds_state(function: FunctionType) -> bool:
    """Whether it has cells, attributes, or defaults that may be mutable. The cell for `super()` does not count."""
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    has_cells = not {"__class__"}.issuperset(function.__code__.co_freevars)
    if has_cells or vars(function):
        return True
    return any(not isinstance(default, int | float | str | None) for default in defaults)


@cache
def _attributes_set_by(kinds: tuple[type, ...]) -> frozenset[str]:
    return attributes_stored_by(member for kind in kinds for member in vars(kind).values())


def attributes_stored_by(members: Iterable[Any]) -> frozenset[str]:
    """The attributes that the code among a class's members assigns to."""
    functions = (code for member in members for code in _code_in(member) if isinstance(code, FunctionType))
    return frozenset().union(*(_operands(function.__code__, ("STORE_ATTR",)) for function in functions))


@lru_cache(maxsize=4096)
def _operands(code: CodeType, instructions: tuple[str, ...]) -> frozenset[str]:
    """The names that such instructions take, here and in the functions that are defined inside."""
    own = {instruction.argval for instruction in dis.get_instructions(code) if instruction.opname in instructions}
    inner = (_operands(constant, instructions) for constant in code.co_consts if type(constant) is CodeType)
    return frozenset(own).union(*inner)


def package_of(module: str | None) -> str:
    return str(module).partition(".")[0]


@lru_cache(maxsize=4096)
def is_local(module: str | None) -> bool:
    """Whether a module of this name is neither installed nor part of Python."""
    package = package_of(module)
    if package in _FRAMEWORKS or package in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or getattr(sys.modules.get(module or ""), "__file__", "")
    return package == "__main__" or not ("site-packages" in str(file) or "dist-packages" in str(file))
