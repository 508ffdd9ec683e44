"""The types of a tensor's elements, described without importing torch."""

from dataclasses import dataclass


@dataclass(frozen=True, eq=False, slots=True)
class Dtype:
    """An element type. There is one object for each, so they compare by identity."""

    # The name is torch's. Stored digests hash it, so it can never change.
    name: str
    itemsize: int
    is_floating_point: bool = False
    is_complex: bool = False

    @property
    def real_size(self) -> int:
        """The size of one real number in bytes. A complex element holds two."""
        return self.itemsize // 2 if self.is_complex else self.itemsize

    def __repr__(self) -> str:
        return self.name


BY_NAME: dict[str, Dtype] = {}


def _define(
    name: str, itemsize: int, *, alias: str = "", floating: bool = False, complex: bool = False
) -> Dtype:
    """Make a dtype, and list it under each name that torch has for it."""
    dtype = BY_NAME[name] = Dtype(name, itemsize, floating, complex)
    if alias:
        BY_NAME[alias] = dtype
    return dtype


FLOAT64 = _define("float64", 8, alias="double", floating=True)
FLOAT32 = _define("float32", 4, alias="float", floating=True)
FLOAT16 = _define("float16", 2, alias="half", floating=True)
BFLOAT16 = _define("bfloat16", 2, floating=True)
FLOAT8_E4M3FN = _define("float8_e4m3fn", 1, floating=True)
FLOAT8_E5M2 = _define("float8_e5m2", 1, floating=True)
COMPLEX128 = _define("complex128", 16, alias="cdouble", complex=True)
COMPLEX64 = _define("complex64", 8, alias="cfloat", complex=True)
INT64 = _define("int64", 8, alias="long")
INT32 = _define("int32", 4, alias="int")
INT16 = _define("int16", 2, alias="short")
INT8 = _define("int8", 1)
UINT64 = _define("uint64", 8)
UINT32 = _define("uint32", 4)
UINT16 = _define("uint16", 2)
UINT8 = _define("uint8", 1)
BOOL = _define("bool", 1)

# No format has a code for the rest, but a torch file can name any of them.
_define("complex32", 4, alias="chalf", complex=True)
_define("qint32", 4)
_define("bits16", 2)
_define("uint1", 1, alias="bit")
for _name in "float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2".split():
    _define(_name, 1, floating=True)
for _name in "qint8 quint8 quint4x2 quint2x4 bits8 bits1x8 bits2x4 bits4x2".split():
    _define(_name, 1)
for _name in "int1 int2 int3 int4 int5 int6 int7 uint2 uint3 uint4 uint5 uint6 uint7".split():
    _define(_name, 1)


def named(name: str) -> Dtype:
    """Return the dtype that torch calls `torch.<name>`."""
    if name not in BY_NAME:
        raise ValueError(f"this torch has no dtype {name!r}")
    return BY_NAME[name]
