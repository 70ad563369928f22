"""A pickle interpreter that describes objects instead of creating them.

Nothing that a pickle names is imported or called. Numbers, strings, bytes, bytearrays, lists and
tuples come out as themselves. Everything else, even a dict, is a `Global`, `Call` or `Reference`.

`pickle.Unpickler` with stand-in classes would not be safe enough. A large memo index makes it
allocate a table of that size, and hashing a deeply nested dict key overflows its stack.
"""

import io
import pickletools
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from aiotensor.core.errors import FormatError
from aiotensor.format import limits


@dataclass(frozen=True)
class Global:
    """A class or function that the pickle refers to."""

    name: str
    """The name with its module, such as "collections.OrderedDict"."""


@dataclass(eq=False, repr=False)
class Call:
    """An object that unpickling would create by calling `function`, and then fill."""

    function: Any
    arguments: Any = ()
    state: Any = None
    """The value that would be passed to `__setstate__`."""
    items: list[Any] = field(default_factory=list)
    """The appended values of a list or set, or the alternating keys and values of a dict."""
    is_mapping: bool = False
    """True if `items` are keys and values."""
    is_new: bool = False
    """True if `function` is a class, of which only `__new__` would be called."""

    @property
    def name(self) -> str | None:
        """The name of the function, or None if the function is itself the result of a call."""
        function = self.function
        if isinstance(function, Reference):
            function = function.target
        return function.name if isinstance(function, Global) else None

    def all_items(self) -> list[Any]:
        """Return the alternating keys and values of a dict, including those of its argument."""
        # A Counter, and an OrderedDict from Python 2, pass their items as the only argument.
        match self.arguments:
            case (Call() as initial,) if self.name != "collections.defaultdict":
                return initial.items + self.items
            case (list(pairs) | tuple(pairs),):
                return [item for key, value in pairs for item in (key, value)] + self.items
        return self.items

    @property
    def has_only_names(self) -> bool:
        """True if this is a dict whose keys are all strings."""
        return self.function == DICT and all(isinstance(key, str) for key in self.items[::2])

    def attributes(self) -> dict[str, Any]:
        """Return the items of a dict whose keys are strings, leaving out any others."""
        items = self.all_items()
        return {
            key.text if isinstance(key, Python2String) else key: value
            for key, value in zip(items[::2], items[1::2], strict=False)
            if isinstance(key, str)
        }


@dataclass(eq=False, repr=False)
class Reference:
    """A persistent id, which is how torch's pickles refer to a storage."""

    fields: Any
    target: Any = None
    """The node that the reference stands for, if the file's layout says so."""


class Python2String(str):
    """A string from Python 2 that is not ASCII, and may be text or bytes. It is read as Latin-1."""

    @cached_property
    def text(self) -> str:
        """The string decoded as UTF-8, as `torch.load` does it, or else as Latin-1."""
        data = self.encode("latin1")
        try:
            return data.decode()
        except UnicodeDecodeError:
            return data.decode("latin1")


class CutShortError(FormatError):
    """The bytes ended inside a pickle. The caller may try again with more of the file."""


DICT, SET = Global("builtins.dict"), Global("builtins.set")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
# The opcodes that push their own argument: a number, a string or bytes.
_LITERALS = frozenset(
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.arg
    and any(word in opcode.name for word in ("INT", "FLOAT", "UNICODE", "STRING", "BYTE"))
) | {"LONG", "LONG1", "LONG4"}
_MAX_NAME_CHARS = 1000
# Protocols 0 to 2 use the names that these modules had in Python 2.
_RENAMED_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


def _global(module_and_name: str) -> Global:
    module, _, name = module_and_name.partition(" ")
    return Global(f"{_RENAMED_MODULES.get(module, module)}.{name}"[:_MAX_NAME_CHARS])


def _tuple(arguments: Any) -> Any:
    if not isinstance(arguments, tuple):
        raise TypeError
    return arguments


class PickleMachine:
    """The stack machine that interprets the pickles of one file.

    Args:
        max_steps: The most opcodes to run, in all pickles together.

    Attributes:
        steps: The number of opcodes that have been run, in all pickles together.
        references: Every persistent id that has been read.
    """

    def __init__(self, max_steps: int = limits.PICKLE_STEPS) -> None:
        self._max_steps = max_steps
        self.steps = 0
        self.references: list[Reference] = []
        self._stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def run(self, stream: io.BytesIO) -> Any:
        """Read one pickle up to its STOP opcode, and return the description of its value."""
        self._memo.clear()
        try:
            for opcode, argument, _ in pickletools.genops(stream):
                self.steps += 1
                limits.check("the pickle's number of steps", self.steps, self._max_steps)
                self._step(opcode.name, argument)
            return self._stack.pop()
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            # `genops` raises ValueError both for a bad opcode and for running out of bytes.
            if isinstance(error, ValueError) and not stream.read(1):
                raise CutShortError("the file is cut short: it ends inside its pickle") from None
            raise FormatError(
                f"the pickle is malformed before its byte {stream.tell():,}"
            ) from None

    def _step(self, name: str, argument: Any) -> None:
        """Run the opcode `name`."""
        stack = self._stack
        if name in _LITERALS:
            is_old = name.endswith("BINSTRING") and not argument.isascii()
            stack.append(Python2String(argument) if is_old else argument)
        elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(self._memo[argument])
        elif name == "MARK":
            self._outer_stacks.append(stack)
            self._stack = []
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in ("APPEND", "SETITEM", "APPENDS", "SETITEMS", "ADDITEMS"):
            if name == "APPEND":
                values = self._pop(1)
            elif name == "SETITEM":
                values = self._pop(2)
            else:
                values = self._pop_mark()
            container = self._stack[-1]
            items = container if isinstance(container, list) else container.items
            items.extend(values)
            if name.startswith("SETITEM"):
                container.is_mapping = True
        elif name == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif name == "POP" and stack:
            stack.pop()
        elif name in ("POP", "POP_MARK"):  # with nothing above the mark, POP removes the mark
            self._pop_mark()
        elif name not in ("PROTO", "FRAME", "STOP"):
            # `_create` may replace `self._stack`, so it has to run before the stack is looked up.
            value = self._create(name, argument)
            self._stack.append(value)

    def _create(self, name: str, argument: Any) -> Any:
        """Pop the operands of an opcode that pushes one value, and return that value."""
        match name:
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(name[-1])))
            case "TUPLE":
                return tuple(self._pop_mark())
            case "EMPTY_LIST" | "LIST":
                return self._pop_mark() if name == "LIST" else []
            case "EMPTY_DICT" | "DICT":
                return Call(DICT, items=self._pop_mark() if name == "DICT" else [], is_mapping=True)
            case "EMPTY_SET":
                return Call(SET)
            case "FROZENSET":
                return Call(Global("builtins.frozenset"), items=self._pop_mark())
            case "GLOBAL":
                return _global(argument)
            case "STACK_GLOBAL":
                module, attribute = self._pop(2)
                return _global(module[:_MAX_NAME_CHARS] + " " + attribute[:_MAX_NAME_CHARS])
            case "REDUCE" | "NEWOBJ":
                function, arguments = self._pop(2)
                return Call(function, _tuple(arguments), is_new=name == "NEWOBJ")
            case "NEWOBJ_EX":
                function, arguments, _keywords = self._pop(3)
                return Call(function, _tuple(arguments))
            case "INST":
                return Call(_global(argument), tuple(self._pop_mark()))
            case "OBJ":
                function, *arguments = self._pop_mark()
                return Call(function, tuple(arguments))
            case "BINPERSID":
                reference = Reference(self._stack.pop())
                match reference.fields:
                    # The legacy and tar layouts store a module's class together with its source.
                    case ("module", Global() as cls, *_) | (Global() as cls, *_):
                        reference.target = cls
                self.references.append(reference)
                return reference
            case "READONLY_BUFFER":
                return self._stack.pop()
            case "DUP":
                return self._stack[-1]
        raise FormatError(f"the pickle has the opcode {name}, which torch.save does not write")

    def _pop(self, count: int) -> list[Any]:
        """Remove the top `count` values, and return them in the order they were pushed."""
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_mark(self) -> list[Any]:
        """Remove the latest mark, and return the values that were pushed after it."""
        values, self._stack = self._stack, self._outer_stacks.pop()
        return values
