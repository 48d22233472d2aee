"""Reads the attributes of a pickled object without running any of it.

Classes and calls become inert records; nothing is imported and no object is built.
"""

import io
import pickletools
import zipfile
import zlib
from dataclasses import dataclass
from typing import Any

from runlore.errors import RunloreError
from runlore.readers.limits import MAX_SIDE_FILE_BYTES

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_LITERAL_WORDS = ("INT", "LONG", "FLOAT", "UNICODE", "STRING", "BYTES", "BYTEARRAY")


@dataclass(eq=False, repr=False)
class Record:
    """Stands for a class, or for the result of calling one."""

    arguments: Any = ()
    attributes: Any = None


def read_attributes(data: bytes) -> dict[Any, Any]:
    """The attribute dict of the object in a `torch.save` file."""
    try:
        stream = io.BytesIO(_pickle_in(data))
        # Before torch 1.6 the object followed three small header pickles.
        for _ in range(4):
            top = _walk(stream)
            if isinstance(top, Record) and isinstance(top.attributes, dict):
                return top.attributes
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, MemoryError):
        pass
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError):
        raise RunloreError("its zip archive is damaged") from None
    raise RunloreError("it holds no readable arguments")


def _pickle_in(data: bytes) -> bytes:
    if not data.startswith(b"PK"):
        return data
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        names = [name for name in archive.namelist() if name.endswith("data.pkl")]
        with archive.open(names[0]) as member:
            return member.read(MAX_SIDE_FILE_BYTES)


def _walk(stream: io.BytesIO) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop(size: int) -> list[Any]:
        items = stack[len(stack) - size :]
        del stack[len(stack) - size :]
        return items

    for opcode, argument, _ in pickletools.genops(stream):
        name = opcode.name
        marked = pickletools.markobject in opcode.stack_before
        items = pop(len(stack) - marks.pop()) if marked else []
        if name == "MARK":
            marks.append(len(stack))
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument])
        elif any(word in name for word in _LITERAL_WORDS):
            stack.append(argument)
        elif name == "EMPTY_DICT":
            stack.append({})
        elif name in ("EMPTY_LIST", "EMPTY_SET", "LIST", "FROZENSET"):
            stack.append(items)
        elif name.startswith("TUPLE"):
            stack.append(tuple(items if marked else pop(_TUPLE_SIZES[name])))
        elif name in ("SETITEM", "SETITEMS"):
            items = items if marked else pop(2)
            if isinstance(stack[-1], dict):
                # Only text keys: hashing a crafted tuple can take for ever.
                pairs = zip(items[::2], items[1::2], strict=True)
                stack[-1].update((key, value) for key, value in pairs if isinstance(key, str))
        elif name in ("APPEND", "APPENDS", "ADDITEMS"):
            items = items if marked else pop(1)
            if isinstance(stack[-1], list):
                stack[-1].extend(items)
        elif name == "BUILD":
            (attributes,) = pop(1)
            stack[-1].attributes = attributes
        elif name == "STOP":
            return stack.pop()
        else:
            taken = items if marked else pop(len(opcode.stack_before))
            stack.extend(Record(taken[1] if len(taken) > 1 else ()) for _ in opcode.stack_after)
    return None
