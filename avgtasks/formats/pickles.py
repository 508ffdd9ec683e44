"""Reading and writing pickles as data. Nothing that a pickle names is imported or called.

Classes and functions become `Global`s, and calls of them become `PickledCall`s. These stand-ins can
be pickled again in their original form.

Only pickle's pure-Python classes can be changed in this way, and their names are private. They are
all used here, and tests/formats/test_private_names.py fails if one is gone.
"""

import io
import operator
import pickle
import pkgutil
import re
import struct
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any, ClassVar, NamedTuple

from avgtasks.utils import limits

# The tables that give Python 3's names for the modules and classes of Python 2.
_PYTHON_2 = vars(pickle)["_compat_pickle"]
# torch.save's default. An older pickle is written again with it.
DEFAULT_PROTOCOL = 2


class _Callable:
    """A stand-in that a pickle may call, which only records the call."""

    __slots__ = ()

    def __call__(self, *args: Any) -> "PickledCall":
        return PickledCall(self, args)


class Global(_Callable):
    """The name of a class or a function, which is never imported."""

    __slots__ = ("dotted", "module", "name")

    def __init__(self, module: str, name: str) -> None:
        self.module, self.name, self.dotted = module, name, f"{module}.{name}"

    def __repr__(self) -> str:
        return self.dotted

    def __setstate__(self, state: object) -> None:
        raise pickle.UnpicklingError(f"state for {self}")

    def __reduce__(self) -> tuple[Any, ...]:
        # An ordinary pickler refuses to name what it cannot import, so the reader looks it up.
        module, name = self.module, self.name
        module, name = _PYTHON_2.NAME_MAPPING.get((module, name), (module, name))
        return pkgutil.resolve_name, (f"{_PYTHON_2.IMPORT_MAPPING.get(module, module)}:{name}",)


class PickledCall(_Callable):
    """A call that a pickle asks for, which is recorded instead of made.

    It stands for `maker(*args)`, or for `maker.__new__(maker, *args, **kwargs)` if `kwargs` is not
    None. What the pickle then does to the object is kept in `state`, `entries` and `appended`.
    """

    __slots__ = ("appended", "args", "entries", "kwargs", "maker", "state")

    def __init__(self, maker: Any, args: Any, kwargs: dict[str, Any] | None = None) -> None:
        self.maker, self.args, self.kwargs = maker, tuple(args), kwargs
        self.state: Any = None
        self.entries: dict[Any, Any] | None = None
        self.appended: list[Any] | None = None

    @property
    def kind(self) -> str:
        """The dotted name of what would be called."""
        return self.maker.dotted if isinstance(self.maker, Global) else "object"

    def __repr__(self) -> str:
        return f"<{self.kind}, not loaded>"

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        self.entries = self.entries or {}
        self.entries[key] = value

    def append(self, value: object) -> None:
        self.appended = self.appended or []
        self.appended.append(value)

    def __reduce__(self) -> tuple[Any, ...]:
        maker, args = self.maker, self.args
        if self.kwargs is not None:
            new = Global("copyreg", "__newobj_ex__")
            maker, args = operator.call, (new, maker, args, self.kwargs)
        entries = iter((self.entries or {}).items())
        return maker, args, self.state, iter(self.appended or ()), entries


class PersistentRef:
    """What torch.save writes in place of a storage. `lookup` finds a storage by its key."""

    __slots__ = ("identifier", "lookup")

    def __init__(self, identifier: Any, lookup: Any = None) -> None:
        self.identifier, self.lookup = identifier, lookup


def _check_keys(keys: Iterable[Any]) -> None:
    """Raise for deeply nested keys. Hashing one could overflow the C stack, or take for ever."""
    for key in keys:
        pending, containers = [key], 0
        while pending:
            item = pending.pop()
            if isinstance(item, tuple | frozenset):
                pending += item
                containers += 1
                if containers > limits.NESTING:
                    raise pickle.UnpicklingError("a key is nested too deeply")


def _with_checked_keys(opcode: bytes, keys: slice) -> Callable[[Any], None]:
    """Return a loader for an opcode that hashes `stack[keys]`, which checks those keys first."""
    plain: Any = pickle._Unpickler.dispatch[opcode[0]]

    def load(self: Any) -> None:
        _check_keys(key for key in self.stack[keys] if type(key) is not str)
        plain(self)

    return load


class InertUnpickler(pickle._Unpickler):
    """An unpickler that makes stand-ins. `refer` makes the one for each persistent id.

    Unlike pickle's C unpickler, it never allocates a buffer by a number that the file gives.
    """

    stack: list[Any]
    read: Callable[[int], bytes]
    proto: int

    def __init__(self, file: IO[bytes], refer: Callable[[Any], PersistentRef]) -> None:
        super().__init__(file, encoding="latin1")
        self.refer = refer

    def find_class(self, module: str, name: str) -> Global:
        return Global(module, name)

    def persistent_load(self, identifier: Any) -> Any:
        # The pre-zip format stores each module class with its source text.
        return identifier[1] if identifier[0] == "module" else self.refer(identifier)

    def get_extension(self, code: int) -> None:
        raise pickle.UnpicklingError("it uses pickle's extension registry")

    def _new(self) -> None:
        self.stack[-2:] = [PickledCall(self.stack[-2], self.stack[-1], {})]

    def _new_with_keywords(self) -> None:
        self.stack[-3:] = [
            PickledCall(self.stack[-3], self.stack[-2], dict(self.stack[-1].items()))
        ]

    def _bytearray(self) -> None:
        self.stack.append(bytearray(self.read(*struct.unpack("<Q", self.read(8)))))

    dispatch: ClassVar[dict[int, Any]] = {
        **pickle._Unpickler.dispatch,
        pickle.NEWOBJ[0]: _new,
        pickle.NEWOBJ_EX[0]: _new_with_keywords,
        pickle.BYTEARRAY8[0]: _bytearray,
        pickle.SETITEM[0]: _with_checked_keys(pickle.SETITEM, slice(-2, -1)),
        pickle.SETITEMS[0]: _with_checked_keys(pickle.SETITEMS, slice(0, None, 2)),
        pickle.DICT[0]: _with_checked_keys(pickle.DICT, slice(0, None, 2)),
        pickle.ADDITEMS[0]: _with_checked_keys(pickle.ADDITEMS, slice(None)),
        pickle.FROZENSET[0]: _with_checked_keys(pickle.FROZENSET, slice(None)),
    }


def load(file: IO[bytes], refer: Callable[[Any], PersistentRef] = PersistentRef) -> tuple[Any, int]:
    """Return the next pickle in a file as stand-ins, and the protocol to write it again with."""
    unpickler = InertUnpickler(file, refer)
    return unpickler.load(), max(DEFAULT_PROTOCOL, unpickler.proto)


class _StandInPickler(pickle._Pickler):
    """A pickler that writes stand-ins as the names and calls that they were read from."""

    write: Callable[[bytes], object]
    memo: dict[int, tuple[int, Any]]
    memoize: Callable[[Any], None]
    replacements: Mapping[int, Any]
    identify: Callable[[PersistentRef], Any]

    def persistent_id(self, value: Any) -> Any:
        return self.identify(value) if isinstance(value, PersistentRef) else None

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        if type(value) is int or type(value) is bool:  # most values are, and need no look-ups
            self.dispatch[type(value)](self, value)  # type: ignore[arg-type]
            return
        value = self.replacements.get(id(value), value)
        if id(value) in self.memo or not isinstance(value, _Callable):
            super().save(value, save_persistent_id)  # type: ignore[misc]
        elif isinstance(value, Global):
            self.write(pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode())
            self.memoize(value)
        elif isinstance(value, PickledCall):
            self._save_call(value)

    def _save_call(self, value: PickledCall) -> None:
        self.save(value.maker)
        self.save(value.args)
        if value.kwargs:
            self.save(value.kwargs)
            self.write(pickle.NEWOBJ_EX)
        else:
            self.write(pickle.REDUCE if value.kwargs is None else pickle.NEWOBJ)
        if id(value) in self.memo:  # its own arguments lead back to it
            self.write(pickle.POP)
            self.save(value)
            return
        self.memoize(value)
        for item in value.appended or ():
            self.save(item)
            self.write(pickle.APPEND)
        for key, item in (value.entries or {}).items():
            self.save(key)
            self.save(item)
            self.write(pickle.SETITEM)
        if value.state is not None:
            self.save(value.state)
            self.write(pickle.BUILD)


def dumps(
    root: Any,
    protocol: int,
    replacements: Mapping[int, Any],
    identify: Callable[[PersistentRef], Any],
) -> bytes:
    """Pickle a loaded tree in its original form, with some nodes (by `id`) replaced.

    `identify` returns the persistent id to write for each reference to a storage.
    """
    file = io.BytesIO()
    writer = _StandInPickler(file, protocol)
    writer.replacements, writer.identify = replacements, identify
    writer.dump(root)
    return file.getvalue()


# The rest of this file is a shortcut for torch's pickles, which spend about twenty opcodes on each
# tensor. One regular expression matches them all. These are its parts, in protocol 2's opcodes:
_INT = rb"(?:K.|M..|J....)"  # an integer of 1, 2 or 4 bytes
_GET = rb"(?:h.|j....)"  # an object that is taken from the memo
_PUT = rb"(?:q.|r....)"  # the last object is stored in the memo
_INT_TUPLE = rb"%b{1,3}[\x85-\x87]|\(%b+t" % (_INT, _INT)
# The arguments of `_rebuild_tensor_v2` after their opening MARK, and then the call itself.
_TENSOR_CALL = re.compile(
    b"".join(
        [
            # The storage's persistent id: ("storage", class, key, device, elements).
            rb"\((?P<tag>%b)(?P<storage_class>%b)" % (_GET, _GET),
            rb"X(?P<key_length>[\x01-\x09])\0\0\0(?P<key>\d+)(?P<key_put>%b)" % _PUT,
            rb"(?P<device>%b)(?P<elements>%b)t%bQ" % (_GET, _INT, _PUT),
            rb"(?P<offset>%b)" % _INT,
            # An empty tuple has an opcode of its own, and is not stored in the memo.
            rb"(?:(?P<no_shape>\))|(?P<shape>%b)%b)" % (_INT_TUPLE, _PUT),
            rb"(?:(?P<no_strides>\))|(?P<strides>%b)%b)" % (_INT_TUPLE, _PUT),
            rb"(?P<requires_grad>[\x88\x89])",
            # The backward hooks, which are an empty OrderedDict.
            rb"(?P<hooks_class>%b)\)R%b" % (_GET, _PUT),
            rb"t%bR(?P<call_put>%b)?" % (_PUT, _PUT),
        ]
    ),
    re.DOTALL,
)
_MEMO_GROUPS = ("tag", "storage_class", "device", "hooks_class")
_NUMBER_GROUPS = (
    "elements",
    "offset",
    "no_shape",
    "shape",
    "no_strides",
    "strides",
    "requires_grad",
)
_SHARED_GROUPS = _MEMO_GROUPS + _NUMBER_GROUPS
_load_mark = InertUnpickler.dispatch[pickle.MARK[0]]


class _SharedArguments(NamedTuple):
    """A tensor's arguments except for its storage's key. Many tensors have the same ones."""

    refer: Callable[[Any], PersistentRef]
    tag: Any
    storage_class: Any
    device: Any
    hooks_class: Any
    elements: int
    # The offset, the shape, the strides and `requires_grad`.
    layout: tuple[Any, ...]


class _TensorCall(PickledCall):
    """The same as a plain `PickledCall` that rebuilds a tensor, in a fifth of the memory."""

    __slots__ = ("_key", "_shared")

    def __init__(self, maker: Global, shared: _SharedArguments, key: str) -> None:
        self.maker, self._shared, self._key = maker, shared, key
        self.kwargs = self.state = self.entries = self.appended = None

    @property
    def args(self) -> tuple[Any, ...]:  # type: ignore[override]
        refer, tag, storage_class, device, hooks_class, elements, layout = self._shared
        storage = refer((tag, storage_class, self._key, device, elements))
        return storage, *layout, PickledCall(hooks_class, ())


class _TorchUnpickler(InertUnpickler):
    """An unpickler that takes each tensor in one step, if it is written in the usual way."""

    memo: dict[int, Any]

    def __init__(self, data: bytes, refer: Callable[[Any], PersistentRef]) -> None:
        self._data, self._file = data, io.BytesIO(data)
        super().__init__(self._file, refer)
        self._shared_by_opcodes: dict[tuple[bytes, ...], _SharedArguments] = {}
        self.took_shortcut = False

    def _load_mark_or_tensor(self) -> None:
        maker = self.stack[-1] if self.stack and self.proto == DEFAULT_PROTOCOL else None
        is_tensor = isinstance(maker, Global) and maker.name == "_rebuild_tensor_v2"
        match = _TENSOR_CALL.match(self._data, self._file.tell()) if is_tensor else None
        if not (maker and match and len(match["key"]) == match["key_length"][0]):
            _load_mark(self)
            return
        self.took_shortcut = True
        opcodes = match.group(*_SHARED_GROUPS)
        if (shared := self._shared_by_opcodes.get(opcodes)) is None:
            shared = self._shared_by_opcodes[opcodes] = self._parse_shared(match)
        # A tied tensor refers to this key again. No pickler refers to the other arguments.
        key = self.memo[_memo_index(match["key_put"])] = sys.intern(match["key"].decode())
        self.stack[-1] = _TensorCall(maker, shared, key)
        if match["call_put"]:
            self.memo[_memo_index(match["call_put"])] = self.stack[-1]
        self._file.seek(match.end())

    def _parse_shared(self, match: re.Match[bytes]) -> _SharedArguments:
        tag, storage_class, device, hooks_class = (
            self.memo[_memo_index(get)] for get in match.group(*_MEMO_GROUPS)
        )
        numbers = b"".join(filter(None, match.group(*_NUMBER_GROUPS)))
        as_tuple = pickle.MARK + numbers + pickle.TUPLE + pickle.STOP
        elements, *layout = load(io.BytesIO(as_tuple))[0]
        return _SharedArguments(
            self.refer, tag, storage_class, device, hooks_class, elements, tuple(layout)
        )

    dispatch: ClassVar[dict[int, Any]] = {
        **InertUnpickler.dispatch,
        pickle.MARK[0]: _load_mark_or_tensor,
    }


def _memo_index(operation: bytes) -> int:
    """Return the place in the memo that a GET or a PUT names."""
    return int.from_bytes(operation[1:], "little")


def load_torch_pickle(data: bytes, refer: Callable[[Any], PersistentRef]) -> tuple[Any, int]:
    """Return what `load` would for these bytes, but faster if they hold many tensors."""
    unpickler = _TorchUnpickler(data, refer)
    try:
        return unpickler.load(), max(DEFAULT_PROTOCOL, unpickler.proto)
    except (pickle.UnpicklingError, KeyError):
        if not unpickler.took_shortcut:
            raise
    # The pickle may refer to an argument that the shortcut did not store in the memo.
    return load(io.BytesIO(data), refer)
