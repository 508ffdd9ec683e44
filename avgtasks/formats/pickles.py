"""Pickles as data. Nothing that a pickle names is imported or called.

Classes and functions become `Global`s, and calls of them become `PickledCall` records, which can be
pickled again in their original form.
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


class _Callable:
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


_PYTHON_2 = vars(pickle)["_compat_pickle"]


class PickledCall(_Callable):
    """A call that a pickle asks for, recorded instead of made.

    It is `maker(*args)`, or `maker.__new__(maker, *args, **kwargs)` if kwargs is not None.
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
    """Refuse deep keys: hashing one overflows the C stack, or takes for ever if widely shared."""
    for key in keys:
        pending, containers = [key], 0
        while pending:
            item = pending.pop()
            if isinstance(item, tuple | frozenset):
                pending += item
                containers += 1
                if containers > limits.NESTING:
                    raise pickle.UnpicklingError("a key is nested too deeply")


def _hashing(opcode: bytes, keys: slice) -> Callable[[Any], None]:
    """The loader of an opcode that hashes `stack[keys]`, with those keys checked first."""
    plain: Any = pickle._Unpickler.dispatch[opcode[0]]

    def load(self: Any) -> None:
        _check_keys(key for key in self.stack[keys] if type(key) is not str)
        plain(self)

    return load


class InertUnpickler(pickle._Unpickler):
    """Unpickles into stand-ins. Unlike the C one, it sizes no buffer from a number in the file."""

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
        pickle.SETITEM[0]: _hashing(pickle.SETITEM, slice(-2, -1)),
        pickle.SETITEMS[0]: _hashing(pickle.SETITEMS, slice(0, None, 2)),
        pickle.DICT[0]: _hashing(pickle.DICT, slice(0, None, 2)),
        pickle.ADDITEMS[0]: _hashing(pickle.ADDITEMS, slice(None)),
        pickle.FROZENSET[0]: _hashing(pickle.FROZENSET, slice(None)),
    }


def load(file: IO[bytes], refer: Callable[[Any], PersistentRef] = PersistentRef) -> tuple[Any, int]:
    """The next pickle in a file, and its protocol."""
    reader = InertUnpickler(file, refer)
    return reader.load(), max(2, reader.proto)


class _Writer(pickle._Pickler):
    """Pickles stand-ins as the names and calls that they were read from."""

    write: Callable[[bytes], object]
    memo: dict[int, tuple[int, Any]]
    memoize: Callable[[Any], None]
    replacements: Mapping[int, Any]
    identify: Callable[[PersistentRef], Any]

    def persistent_id(self, value: Any) -> Any:
        return self.identify(value) if isinstance(value, PersistentRef) else None

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        if type(value) is int or type(value) is bool:  # most are, and need none of the look-ups
            self.dispatch[type(value)](self, value)  # type: ignore[arg-type]
            return
        value = self.replacements.get(id(value), value)
        if id(value) in self.memo or not isinstance(value, _Callable):
            super().save(value, save_persistent_id)  # type: ignore[misc]
        elif isinstance(value, Global):
            self.write(pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode())
            self.memoize(value)
        elif isinstance(value, PickledCall):
            self._save_foreign(value)

    def _save_foreign(self, value: PickledCall) -> None:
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
    """Pickle a loaded tree in its original form, with some nodes (by `id`) replaced."""
    file = io.BytesIO()
    writer = _Writer(file, protocol)
    writer.replacements, writer.identify = replacements, identify
    writer.dump(root)
    return file.getvalue()


_INT, _GET, _PUT = rb"(?:K.|M..|J....)", rb"(?:h.|j....)", rb"(?:q.|r....)"
_TUPLE = rb"(?:(\))|(%s{1,3}[\x85-\x87]|\(%s+t)%s)" % (_INT, _INT, _PUT)
# What protocol 2 has after the MARK that opens the arguments of `_rebuild_tensor_v2`:
# ("storage", class, key, device, count), offset, shape, strides, requires_grad, OrderedDict().
_CALL = re.compile(
    rb"\((%b)(%b)X([\x01-\x09])\0\0\0(\d+)(%b)(%b)(%b)t%bQ" % (_GET, _GET, _PUT, _GET, _INT, _PUT)
    + rb"(%b)%b%b([\x88\x89])(%b)\)R%bt%bR(%b)?" % (_INT, _TUPLE, _TUPLE, _GET, _PUT, _PUT, _PUT),
    re.DOTALL,
)
_KEY_LENGTH, _KEY, _KEY_MEMO, _CALL_MEMO = 3, 4, 5, 15
_FORM_GROUPS = (1, 2, 6, 14, 7, 8, 9, 10, 11, 12, 13)


class _Form(NamedTuple):
    """All the arguments but the storage's key. Most of a model's tensors share a few forms."""

    refer: Callable[[Any], PersistentRef]
    tag: Any
    storage_class: Any
    device: Any
    hooks_class: Any
    elements: int
    layout: tuple[Any, ...]


class _TensorCall(PickledCall):
    """The same as the plain record of such a call, in a fifth of the memory."""

    __slots__ = ("_form", "_key")

    def __init__(self, maker: Global, form: _Form, key: str) -> None:
        self.maker, self._form, self._key = maker, form, key
        self.kwargs = self.state = self.entries = self.appended = None

    @property
    def args(self) -> tuple[Any, ...]:  # type: ignore[override]
        form = self._form
        storage = form.refer((form.tag, form.storage_class, self._key, form.device, form.elements))
        return storage, *form.layout, PickledCall(form.hooks_class, ())


class _TorchUnpickler(InertUnpickler):
    memo: dict[int, Any]

    def __init__(self, data: bytes, refer: Callable[[Any], PersistentRef]) -> None:
        self._data, self._file = data, io.BytesIO(data)
        super().__init__(self._file, refer)
        self._forms: dict[tuple[bytes, ...], _Form] = {}
        self.has_skipped = False

    def _mark(self) -> None:
        maker = self.stack[-1] if self.stack and self.proto == 2 else None
        is_tensor = isinstance(maker, Global) and maker.name == "_rebuild_tensor_v2"
        match = _CALL.match(self._data, self._file.tell()) if is_tensor else None
        if not (maker and match and len(match[_KEY]) == match[_KEY_LENGTH][0]):
            _plain_mark(self)
            return
        self.has_skipped = True
        parts = match.group(*_FORM_GROUPS)
        form = self._forms.get(parts) or self._forms.setdefault(parts, self._form(*parts))
        # A tied tensor refers to this key again. No pickler refers to the other parts.
        key = self.memo[_index(match[_KEY_MEMO])] = _shared_text(match[_KEY])
        self.stack[-1] = _TensorCall(maker, form, key)
        if match[_CALL_MEMO]:
            self.memo[_index(match[_CALL_MEMO])] = self.stack[-1]
        self._file.seek(match.end())

    def _form(self, *parts: bytes | None) -> _Form:
        tag, storage_class, device, hooks_class = (self.memo[_index(p or b"")] for p in parts[:4])
        numbers = b"".join(filter(None, parts[4:]))
        elements, *layout = load(io.BytesIO(b"(" + numbers + b"t."))[0]
        return _Form(self.refer, tag, storage_class, device, hooks_class, elements, tuple(layout))

    dispatch: ClassVar[dict[int, Any]] = {**InertUnpickler.dispatch, pickle.MARK[0]: _mark}


_plain_mark = InertUnpickler.dispatch[pickle.MARK[0]]


def _index(operation: bytes) -> int:
    """The place in the memo that a GET or a PUT names."""
    return int.from_bytes(operation[1:], "little")


def _shared_text(data: bytes) -> str:
    return sys.intern(data.decode())


def load_torch_pickle(data: bytes, refer: Callable[[Any], PersistentRef]) -> tuple[Any, int]:
    """What `load` gives for these bytes."""
    reader = _TorchUnpickler(data, refer)
    try:
        return reader.load(), max(2, reader.proto)
    except (pickle.UnpicklingError, KeyError):
        if not reader.has_skipped:
            raise
    return load(io.BytesIO(data), refer)  # it may refer to a part that was skipped
