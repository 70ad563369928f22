"""The element types that aiotensor knows, identified by torch's names for them."""

_BY_ITEMSIZE = {
    1: (
        "bool uint8 int8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz "
        "float8_e8m0fnu float4_e2m1fn_x2 bits8 bits1x8 bits2x4 bits4x2 "
        "uint1 uint2 uint3 uint4 uint5 uint6 uint7 int1 int2 int3 int4 int5 int6 int7"
    ),
    2: "uint16 int16 float16 bfloat16 bits16",
    4: "uint32 int32 float32 complex32",
    8: "uint64 int64 float64 complex64",
    16: "complex128",
}

ITEMSIZE = {name: size for size, names in _BY_ITEMSIZE.items() for name in names.split()}
"""The size of one element in bytes, by dtype name."""

CASTABLE = frozenset({"float16", "bfloat16", "float32", "float64"})
"""The dtypes that the `dtype` option casts from and to."""

NUMPY = frozenset(
    {"bool", "float16", "float32", "float64", "complex64", "complex128"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
    | {name for name in ITEMSIZE if name.startswith(("bfloat", "float8"))}
)
"""The dtypes that NumPy has under the same names. bfloat16 and float8 need ml_dtypes."""
