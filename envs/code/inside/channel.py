"""The connection between the tests' process and the reply's, over which each calls the other's functions.

Data is copied, and is rebuilt from a fixed list of types, so the tests compare real numbers, strings and lists whatever
the reply does. Any other object stays in its own process, and the other side gets a `Remote` that stands for it.
"""

from __future__ import annotations

import json
import operator
import sys
from collections import deque, namedtuple
from importlib import import_module

TYPE_CHECKING = False  # `typing` takes milliseconds to import.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import IO, Any

_SCALARS = (type(None), bool, int, float, str)
_NAMED_TYPES = {one.__name__: one for one in (*_SCALARS, bytes, complex, dict, frozenset, list, object, set, tuple)}
_CLOCK = ("hour", "minute", "second", "microsecond")


def _fields(*names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names]


_COPIED: dict[str, Callable[[Any], list[Any]]] = {
    **{f"builtins.{name}": lambda value: [list(value)] for name in ("set", "frozenset", "bytes", "bytearray")},
    **{name: lambda value: [list(value.items())] for name in ("builtins.dict", "collections.OrderedDict")},
    "builtins.complex": _fields("real", "imag"),
    "builtins.range": _fields("start", "stop", "step"),
    "builtins.slice": _fields("start", "stop", "step"),
    "collections.Counter": lambda value: [dict(value)],
    "collections.defaultdict": lambda value: [value.default_factory, dict(value)],
    "collections.deque": lambda value: [list(value), value.maxlen],
    "datetime.date": _fields("year", "month", "day"),
    "datetime.datetime": _fields("year", "month", "day", *_CLOCK, "tzinfo"),
    "datetime.time": _fields(*_CLOCK, "tzinfo"),
    "datetime.timedelta": _fields("days", "seconds", "microseconds"),
    "datetime.timezone": lambda value: [value.utcoffset(None)],
    "decimal.Decimal": lambda value: [str(value)],
    "fractions.Fraction": _fields("numerator", "denominator"),
    "pathlib.PosixPath": lambda value: [str(value)],
    "numpy.array": lambda value: [value.tolist(), value.dtype.str],
}
"""The constructors that may rebuild a copy, each with a function that gives its arguments for a value."""

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{one.__name__: one for one in (bool, float, getattr, hash, int, iter, len, next, repr, setattr, str)},
    **{name: getattr(operator, name) for name in ("abs", "call", "delitem", "getitem", "index", "neg", "setitem")},
    "enter": lambda manager: manager.__enter__(),
    "exit": lambda manager: manager.__exit__(None, None, None),
}
_BETWEEN_REMOTES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "eq", "ge", "gt", "le", "lt", "mul", "sub", "truediv")},
    "instancecheck": lambda kind, value: isinstance(value, kind),
}
"""These are passed on only if both operands are the other side's, since either could be a test's expected value."""
_ALL_OPERATIONS = _OPERATIONS | _BETWEEN_REMOTES
_COMPARING_METHODS = ("endswith", "equals", "isdisjoint", "issubset", "issuperset", "startswith")


class Disconnected(BaseException):
    """The other process has ended, or has sent something that is no message."""


class Remote:
    """Stands for an object in the other process. It never decides whether it equals a value of this one."""

    __slots__ = ("__channel", "__kind", "__number")

    def __init__(self, channel: Channel, number: int, kind: str) -> None:
        object.__setattr__(self, "_Remote__channel", channel)
        object.__setattr__(self, "_Remote__number", number)
        object.__setattr__(self, "_Remote__kind", kind)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Pass for this side's plain class of the same name, so that `isinstance` and that class's `==` accept it.

        Each side has its own copy of a preamble's classes.
        """
        names = self.__channel.namespace
        kind = names.get(self.__kind)
        is_plain = type(kind) is type and kind.__base__ is object and kind.__module__ == names["__name__"]
        return kind if is_plain else Remote

    def __getattr__(self, name: str) -> Any:
        if name in _COMPARING_METHODS or (name.startswith("__") and name not in ("__doc__", "__name__")):
            raise AttributeError(name)
        return _forwarded("getattr")(self, name)

    def __exit__(self, *_: object) -> None:
        _forwarded("exit")(self)  # The reply is not told of an error in the block, since it could swallow a failure.


def _forwarded(operation: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if operation in _BETWEEN_REMOTES and type(args[0]) is not Remote:
            return False if operation == "instancecheck" else NotImplemented
        return self._Remote__channel.ask(operation, self, *args, **kwargs)

    return method


for _name in _ALL_OPERATIONS.keys() - {"getattr", "exit"}:
    setattr(Remote, f"__{_name}__", _forwarded(_name))


class Channel:
    """One end of the connection. `permits(operation, args)` says which of the other side's requests are carried out.

    Both ends have the object `first` under the number 0, which the other reaches as `remote(0)`.
    """

    def __init__(
        self, reading: IO[bytes], writing: IO[bytes], first: object, permits: Callable[[str, list[Any]], bool]
    ) -> None:
        self._reading, self._writing, self._permits = reading, writing, permits
        self._ours, self._numbers = [first], {id(first): 0}
        self._theirs: dict[int, Any] = {}
        self.is_broken = False
        self.namespace: dict[str, Any] = {}
        """The global variables of the code that runs on this side."""

    def remote(self, number: int, kind: str = "") -> Any:
        """Return the stand-in for the other side's object with this number. `kind` is the name of its class."""
        return self._theirs.setdefault(number, Remote(self, number, kind))

    def ask(self, operation: str, /, *args: Any, **kwargs: Any) -> Any:
        """Have the other side apply an operation, and return its result or raise its error."""
        self.send("ask", operation, list(args), kwargs)
        kind, result, changed = self.serve()
        for given, now in zip((*args, *kwargs.values()), changed, strict=False):
            if type(given) is type(now):
                _overwrite(given, now)
                result = given if result is now and now is not None else result
        if kind == "value":
            return result
        error: Any = result[0].__new__(result[0], result[1]) if isinstance(result[0], type) else None
        # StopIteration from a plain call would silently end a test's `all(map(...))`.
        if not isinstance(error, Exception) or (isinstance(error, StopIteration) and operation != "next"):
            error = RuntimeError(result[1])
        error.is_remote = True
        raise error

    def serve(self) -> list[Any]:
        """Answer the other side's requests until it sends an answer of its own, and return that."""
        while (message := self._receive())[0] == "ask":
            _, operation, args, kwargs = message
            try:
                if not (args and id(args[0]) in self._numbers and self._permits(operation, args)):
                    raise AttributeError("the tests do not share that")
                result = _ALL_OPERATIONS[operation](*args, **kwargs)
                given = (*args, *kwargs.values())
                self.send(
                    "value", result, [one if isinstance(one, list | dict | set | deque) else None for one in given]
                )
            except Exception as error:
                self.send("error", [type(error), str(error)], [])
        return message

    def send(self, *message: Any) -> None:
        """Send a message. A list that occurs in it several times arrives as one list too."""
        self._lists: dict[int, tuple[int, list[Any]]] = {}
        line = json.dumps(self._encode(list(message))).encode() + b"\n"
        try:
            self._writing.write(line)
            self._writing.flush()
        except OSError:
            self.is_broken = True
            raise Disconnected from None

    def _receive(self) -> list[Any]:
        self._decoded_lists: list[list[Any]] = []
        try:
            kind, *rest = self._decode(json.loads(self._reading.readline()))
        except Exception:
            self.is_broken = True
            raise Disconnected from None
        return [kind, *rest]

    def _encode(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in _SCALARS:
            return value
        if kind is list and id(value) in self._lists:
            return ["again", self._lists[id(value)][0]]
        if kind is list:
            self._lists[id(value)] = len(self._lists), value  # Keeping the list stops its id from being used again.
        if kind is list or kind is tuple:
            return [kind.__name__, *map(self._encode, value)]
        if kind is Remote:
            return ["yours", value._Remote__number]
        if (name := f"{kind.__module__}.{kind.__name__}".replace("numpy.ndarray", "numpy.array")) in _COPIED:
            return [name, *map(self._encode, _COPIED[name](value))]
        if kind.__module__ == "numpy" and getattr(value, "shape", None) == ():
            return self._encode(value.item())
        if isinstance(value, tuple) and hasattr(kind, "_fields"):
            return ["namedtuple", *map(self._encode, (kind.__name__, kind._fields, *value))]
        if kind is type and value in _NAMED_TYPES.values():
            return ["type", value.__name__]
        if (number := self._numbers.setdefault(id(value), len(self._ours))) == len(self._ours):
            self._ours.append(value)
        if kind is type and issubclass(value, Exception):
            base = next((one for one in value.__bases__ if issubclass(one, Exception)), None)
            return ["exception", number, value.__module__, value.__name__, self._encode(base)]
        return ["mine", number, kind.__name__]

    def _decode(self, encoded: Any) -> Any:
        if type(encoded) in _SCALARS:
            return encoded
        tag, *parts = encoded
        if tag == "list":
            self._decoded_lists.append(items := list[object]())
            items.extend(map(self._decode, parts))
            return items
        parts = list(map(self._decode, parts))
        match tag:
            case "again":
                return self._decoded_lists[parts[0]]
            case "tuple":
                return tuple(parts)
            case "mine":
                return self.remote(int(parts[0]), str(parts[1]))
            case "yours":
                return self._ours[parts[0]]
            case "type":
                return _NAMED_TYPES[parts[0]]
            case "namedtuple":
                return namedtuple(parts[0], parts[1], rename=True)(*parts[2:])
            case "exception":
                return self._exception_class(*parts)
        if tag not in _COPIED:
            raise ValueError(tag)
        module, name = tag.split(".")
        return getattr(import_module(module), name)(*parts)

    def _exception_class(self, number: int, module: str, name: str, base: type[Exception]) -> Any:
        """Return the standard exception of this name, or else a class of our own that stands for the other side's."""
        is_standard = module.partition(".")[0] in sys.stdlib_module_names - {"unittest"}  # That one can skip a test.
        kind = getattr(sys.modules.get(module), name, None) if is_standard else None
        if not issubclass(kind or base, Exception):
            raise TypeError(name)
        return kind or self._theirs.setdefault(number, type(name, (base,), {}))


def _overwrite(given: Any, now: Any) -> None:
    """Give an argument the contents that the called function left in its copy."""
    if isinstance(given, list | deque):
        given.clear()
        given.extend(now)
    elif isinstance(given, dict | set):
        given.clear()
        given.update(now)
