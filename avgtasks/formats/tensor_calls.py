"""Reading a torch pickle quickly, by taking each tensor's twenty opcodes in one step."""

import io
import pickle
import re
import sys
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from avgtasks.formats import inert
from avgtasks.formats.inert import Foreign, Global, Persistent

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

    refer: Callable[[Any], Persistent]
    tag: Any
    storage_class: Any
    device: Any
    hooks_class: Any
    elements: int
    layout: tuple[Any, ...]


class _TensorCall(Foreign):
    """The same as the plain record of such a call, in a fifth of the memory."""

    __slots__ = ("_form", "_key")

    def __init__(self, maker: Global, form: _Form, key: str) -> None:
        self.maker, self._form, self._key = maker, form, key
        self.kwargs = self.state = self.entries = self.appended = None

    @property
    def args(self) -> tuple[Any, ...]:  # type: ignore[override]
        form = self._form
        storage = form.refer((form.tag, form.storage_class, self._key, form.device, form.elements))
        return storage, *form.layout, Foreign(form.hooks_class, ())


class _Reader(inert.Reader):
    memo: dict[int, Any]

    def __init__(self, data: bytes, refer: Callable[[Any], Persistent]) -> None:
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
        elements, *layout = inert.load(io.BytesIO(b"(" + numbers + b"t."))[0]
        return _Form(self.refer, tag, storage_class, device, hooks_class, elements, tuple(layout))

    dispatch: ClassVar[dict[int, Any]] = {**inert.Reader.dispatch, pickle.MARK[0]: _mark}


_plain_mark = inert.Reader.dispatch[pickle.MARK[0]]


def _index(operation: bytes) -> int:
    """The place in the memo that a GET or a PUT names."""
    return int.from_bytes(operation[1:], "little")


def _shared_text(data: bytes) -> str:
    return sys.intern(data.decode())


def load(data: bytes, refer: Callable[[Any], Persistent]) -> tuple[Any, int]:
    """What `inert.load` gives for these bytes."""
    reader = _Reader(data, refer)
    try:
        return reader.load(), max(2, reader.proto)
    except (pickle.UnpicklingError, KeyError):
        if not reader.has_skipped:
            raise
    return inert.load(io.BytesIO(data), refer)  # it may refer to a part that was skipped
