"""Reads a pickle into a description of itself. Nothing that it names is imported or called.

`pickle.Unpickler` with stand-ins would not do: it allocates whatever a memo index asks for, and
hashing a deeply nested key overflows its stack.
"""

import io
import pickletools
from dataclasses import dataclass, field
from typing import Any

from aiotensor.core.errors import FormatError
from aiotensor.format import limits


@dataclass(frozen=True)
class Global:
    name: str
    """With its module."""


@dataclass(eq=False, repr=False)
class Call:
    """An object that would have been made by calling `function`, and then filled."""

    function: Any
    arguments: Any = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    """Appended values, or keys and values in turn."""


@dataclass(eq=False, repr=False)
class Reference:
    """A persistent id, which is how torch refers to a storage."""

    fields: Any


class CutShortError(FormatError):
    pass


DICT, SET = Global("builtins.dict"), Global("builtins.set")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = frozenset(
    opcode.name
    for opcode in pickletools.opcodes
    if opcode.arg
    and any(word in opcode.name for word in ("INT", "FLOAT", "UNICODE", "STRING", "BYTE"))
) | {"LONG", "LONG1", "LONG4"}


class Machine:
    def __init__(self) -> None:
        self.steps = 0
        self.references: list[Reference] = []
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def run(self, stream: io.BytesIO) -> Any:
        """Reads one pickle, up to its STOP."""
        self._memo.clear()
        try:
            for opcode, argument, _ in pickletools.genops(stream):
                self.steps += 1
                limits.check("the pickle's number of steps", self.steps, limits.PICKLE_STEPS)
                self._step(opcode.name, argument)
            return self._stack.pop()
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
            if isinstance(error, ValueError) and not stream.read(1):
                raise CutShortError("the file is cut short: it ends inside its pickle") from None
            raise FormatError(
                f"the pickle is malformed before its byte {stream.tell():,}"
            ) from None

    def _step(self, name: str, argument: Any) -> None:
        stack = self._stack
        if name in _LITERALS:
            stack.append(bytes(argument) if isinstance(argument, bytearray) else argument)
        elif name in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = stack[-1]
        elif name in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(self._memo[argument])
        elif name == "MARK":
            self._below_marks.append(stack)
            self._stack = []
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in ("APPEND", "SETITEM", "APPENDS", "SETITEMS", "ADDITEMS"):
            values = self._pop_mark() if name.endswith("S") else self._pop(1 + (name == "SETITEM"))
            held = self._stack[-1]
            (held if isinstance(held, list) else held.items).extend(values)
        elif name == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif name in ("POP", "POP_MARK"):
            self._pop(1) if stack and name == "POP" else self._pop_mark()
        elif name not in ("PROTO", "FRAME", "STOP"):
            made = self._make(name, argument)
            self._stack.append(made)

    def _make(self, name: str, argument: Any) -> Any:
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
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                return Call(*self._pop(2 + (name == "NEWOBJ_EX"))[:2])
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
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_mark(self) -> list[Any]:
        values, self._stack = self._stack, self._below_marks.pop()
        return values
