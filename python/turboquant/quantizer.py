"""The quantizers of the TurboQuant paper (arXiv 2504.19874), on plain vectors."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from turboquant._library import Handle, checked, library, whole_number

KINDS = ("mse", "inner_product")


class Quantizer:
    """`mse` has the least squared error, and `inner_product` gives unbiased products. Threads may share one."""

    def __init__(self, dimension: int, bits: int, kind: Literal["mse", "inner_product"] = "mse", seed: int = 0) -> None:
        if kind not in KINDS:
            raise ValueError(f"kind must be one of {KINDS}, not {kind!r}")
        self._dimension = whole_number("dimension", dimension, 1, 1 << 20)
        bits, seed = whole_number("bits", bits, 1, 4), whole_number("seed", seed, 0, 2**64 - 1)
        self._handle = Handle("quantizer", KINDS.index(kind), self._dimension, bits, seed)

    @property
    def code_bytes(self) -> int:
        return int(library.tq_quantizer_code_bytes(self._handle))

    def quantize(self, vectors: ArrayLike) -> NDArray[np.uint8]:
        """From (count, dimension) finite floats to (count, code_bytes)."""
        rows = checked("vectors", vectors, np.float32, None, self._dimension)
        codes = np.empty((len(rows), self.code_bytes), np.uint8)
        library.tq_quantize(self._handle, rows.ctypes, len(rows), codes.ctypes)
        return codes

    def dequantize(self, codes: ArrayLike) -> NDArray[np.float32]:
        rows = checked("codes", codes, np.uint8, None, self.code_bytes)
        vectors = np.empty((len(rows), self._dimension), np.float32)
        library.tq_dequantize(self._handle, rows.ctypes, len(rows), vectors.ctypes)
        return vectors

    def products(self, query: ArrayLike, codes: ArrayLike) -> NDArray[np.float32]:
        """The inner product of one query with each coded vector."""
        vector = checked("query", query, np.float32, self._dimension)
        rows = checked("codes", codes, np.uint8, None, self.code_bytes)
        products = np.empty(len(rows), np.float32)
        library.tq_quantized_products(self._handle, vector.ctypes, rows.ctypes, len(rows), products.ctypes)
        return products
