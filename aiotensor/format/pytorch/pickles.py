"""A pickle interpreter that describes objects instead of creating them.

Nothing that a pickle names is imported or called. Numbers, strings, bytes, lists and tuples come
out as themselves. Everything else, even a dict, comes out as a `Global`, `Call` or `Reference`.

`pickle.Unpickler` with stand-in classes would not be safe enough. A large memo index makes it
allocate a table of that size, and hashing a deeply nested dict key overflows its stack.
"""

import io
import pickletools
from dataclasses import dataclass, field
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


@dataclass(eq=False, repr=False)
class Reference:
    """A persistent id, which is how torch's pickles refer to a storage."""

    fields: Any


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
            stack.append(bytes(argument) if isinstance(argument, bytearray) else argument)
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
                return Call(DICT, items=self._pop_mark() if name == "DICT" else [])
            case "EMPTY_SET" | "FROZENSET":
                return Call(SET, items=self._pop_mark() if name == "FROZENSET" else [])
            case "GLOBAL":
                return Global(argument.replace(" ", ".", 1))
            case "STACK_GLOBAL":
                return Global(".".join(self._pop(2)))
            case "REDUCE" | "NEWOBJ":
                return Call(*self._pop(2))
            case "NEWOBJ_EX":
                function, arguments, _keywords = self._pop(3)
                return Call(function, arguments)
            case "INST":
                return Call(Global(argument.replace(" ", ".", 1)), tuple(self._pop_mark()))
            case "OBJ":
                function, *arguments = self._pop_mark()
                return Call(function, tuple(arguments))
            case "BINPERSID":
                self.references.append(Reference(self._stack.pop()))
                return self.references[-1]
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
