"""The C library's declarations, and the checks that keep bad arguments away from it."""

import ctypes
import operator
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

OUT_OF_MEMORY, FIRST_ENGINE_ERROR = 4, 5


class Error(RuntimeError):
    """An engine is missing, or its GPU failed."""


class Rope(ctypes.Structure):
    _fields_ = (("size", c_int), ("offset", c_int), ("halves", c_bool))


class Config(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("key_type", "value_type", "cells", "heads", "key_size", "value_size")),
        ("values_in_keys", c_bool),
        ("rope", Rope),
        ("dense_values", c_bool),
        ("engine", c_char_p),
    )


class Worker(ctypes.Structure):
    _fields_ = (("workspace", c_void_p), ("index", c_int), ("count", c_int))


class MaskSource(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("slices", "tokens", "columns")),
        ("values", c_void_p),
        ("token_stride", c_size_t),
        ("slice_stride", c_size_t),
        ("cells", c_void_p),
        ("first_cell", c_int),
        ("slice_cells", c_int),
    )


class Attention(ctypes.Structure):
    _fields_ = (
        ("mask", c_void_p),
        ("queries", c_void_p),
        ("heads", c_int),
        *((name, c_size_t) for name in ("head_stride", "token_stride", "slice_stride")),
        *((name, c_float) for name in ("scale", "softcap", "alibi_bias")),
        ("sinks", c_void_p),
        ("output", c_void_p),
    )


def _raise_for(status: int, *_: object) -> int:
    if status == 0:
        return status
    kind = MemoryError if status == OUT_OF_MEMORY else Error if status >= FIRST_ENGINE_ERROR else ValueError
    raise kind(library.tq_status_text(status).decode())


_OUT = POINTER(c_void_p)
_RETURNING_STATUS: dict[str, tuple[Any, ...]] = {
    "type_parse": (c_char_p, POINTER(c_int)),
    "cache_size": (POINTER(Config), POINTER(c_size_t)),
    "cache_create_for": (POINTER(Config), c_int, _OUT),
    "cache_claim": (c_void_p, c_void_p, c_int),
    "cache_write": (c_void_p, c_int, c_int, c_void_p),
    "cache_export": (c_void_p, c_int, c_int, c_int, c_void_p),
    "cache_import": (c_void_p, c_int, c_int, c_int, c_void_p),
    "cache_observe": (c_void_p, POINTER(Attention)),
    "cache_seal": (c_void_p, Worker),
    "attend": (c_void_p, POINTER(Attention), Worker),
    "workspace_create": (c_int, _OUT),
    "mask_create": (_OUT,),
    "mask_begin": (c_void_p, POINTER(MaskSource)),
    "quantizer_create": (c_int, c_int, c_int, c_uint64, _OUT),
    "quantize": (c_void_p, c_void_p, c_size_t, c_void_p),
    "dequantize": (c_void_p, c_void_p, c_size_t, c_void_p),
    "quantized_products": (c_void_p, c_void_p, c_void_p, c_size_t, c_void_p),
}
_OTHERS: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "status_text": (c_char_p, c_int),
    "type_name": (c_char_p, c_int),
    "engine_problem": (c_char_p, c_char_p),
    "quantizer_code_bytes": (c_size_t, c_void_p),
    "mask_load": (None, c_void_p, Worker),
    **{f"{kind}_destroy": (None, c_void_p) for kind in ("cache", "workspace", "mask", "quantizer")},
}

library = ctypes.CDLL(str(next(Path(__file__).parent.glob("libturboquant.*"))))
for _name, (_result, *_arguments) in {**{k: (c_int, *v) for k, v in _RETURNING_STATUS.items()}, **_OTHERS}.items():
    _function = getattr(library, f"tq_{_name}")
    _function.restype, _function.argtypes = _result, _arguments
    if _name in _RETURNING_STATUS:
        _function.errcheck = _raise_for


class Handle:
    """One of the library's objects, which lives as long as this does."""

    def __init__(self, kind: str, *arguments: object, maker: str = "create") -> None:
        self._as_parameter_ = c_void_p()
        self._destroy = getattr(library, f"tq_{kind}_destroy")
        getattr(library, f"tq_{kind}_{maker}")(*arguments, self._as_parameter_)

    def __del__(self) -> None:
        self._destroy(self)

    def __reduce__(self) -> str:
        raise TypeError("the library's objects cannot be copied or pickled")


def whole_number(name: str, value: int, least: int, most: int) -> int:
    """ctypes would cut a large number short."""
    if not least <= operator.index(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return operator.index(value)


def type_number(name: str) -> int:
    number = c_int()
    try:
        library.tq_type_parse(str.encode(name), number)
    except ValueError:
        raise ValueError(f"{name!r} is not turbo2, turbo2.5, turbo3, turbo3.5, turbo4, q8_0 or f16") from None
    return number.value


def checked(name: str, given: ArrayLike, dtype: DTypeLike, *shape: int | None) -> NDArray[Any]:
    """A contiguous array of that type and shape, in which None is any length. Only floats are converted."""
    array = np.asarray(given)
    if array.dtype != dtype and not array.dtype.kind == np.dtype(dtype).kind == "f":
        raise TypeError(f"{name} must hold {np.dtype(dtype)}, not {array.dtype}")
    if array.ndim != len(shape) or any(want not in (None, got) for want, got in zip(shape, array.shape, strict=True)):
        raise ValueError(f"{name} must have the shape {shape}, not {array.shape}".replace("None", "any"))
    return np.require(array, dtype, ["C", "A"])
