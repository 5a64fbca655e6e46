"""One attention layer's packed cache, for one sequence."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import ArrayLike, NDArray

from turboquant._library import (
    Attention,
    Config,
    Error,
    Handle,
    MaskSource,
    Rope,
    Worker,
    checked,
    library,
    type_number,
    whole_number,
)

BATCH = 256  # tokens in one call, which bounds the mask
KEYS, VALUES = 0, 1


class Cache:
    """Arrays are (tokens, heads, head size). `rope_size` and `rope_halves` describe RoPE, which improves quality."""

    def __init__(
        self,
        cells: int,
        heads: int,
        key_size: int,
        value_size: int | None = None,
        *,
        key_type: str = "turbo4",
        value_type: str = "turbo4",
        rope_size: int = 0,
        rope_halves: bool = False,
        engine: str = "cpu",
        threads: int = 1,
    ) -> None:
        self._config = Config(
            type_number(key_type),
            type_number(value_type),
            whole_number("cells", cells, 1, 1 << 24),
            whole_number("heads", heads, 1, 1024),
            whole_number("key_size", key_size, 16, 768),
            whole_number("value_size", key_size if value_size is None else value_size, 16, 768),
            rope=Rope(whole_number("rope_size", rope_size, 0, key_size), 0, rope_halves),
            engine=str.encode(engine),
        )
        if problem := library.tq_engine_problem(self._config.engine):
            raise Error(f"{engine}: {problem.decode(errors='replace')}")
        self._cache = Handle("cache", self._config, 1, maker="create_for")
        self._mask = Handle("mask")
        self._workspace = Handle("workspace", whole_number("threads", threads, 1, 1024))
        self._workers = [Worker(self._workspace._as_parameter_, index, threads) for index in range(threads)]
        self._pool = ThreadPoolExecutor(threads)
        self._lock = threading.Lock()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    @property
    def nbytes(self) -> int:
        """Every byte that the cache holds when it is full."""
        size = ctypes.c_size_t()
        library.tq_cache_size(self._config, size)
        return size.value

    def step(
        self, keys: ArrayLike, values: ArrayLike, queries: ArrayLike, scale: float | None = None
    ) -> NDArray[np.float32]:
        """Appends tokens and returns their causal attention. Queries may have a multiple of the cache's heads."""
        config = self._config
        new_keys = checked("keys", keys, np.float32, None, config.heads, config.key_size)
        new_values = checked("values", values, np.float32, len(new_keys), config.heads, config.value_size)
        asked = checked("queries", queries, np.float32, len(new_keys), None, config.key_size)
        if not 0 < asked.shape[1] <= 1024 or asked.shape[1] % config.heads:
            raise ValueError(f"queries need a multiple of {config.heads} heads up to 1024, not {asked.shape[1]}")
        factor = config.key_size**-0.5 if scale is None else float(scale)
        output = np.empty((*asked.shape[:2], config.value_size), np.float32)
        with self._lock:
            self._check_room(self._length + len(asked))
            for first in range(0, len(asked), BATCH):
                part = slice(first, first + BATCH)
                self._write(new_keys[part], new_values[part])
                self._attend(asked[part], factor, output[part])
        return output

    def truncate(self, length: int) -> None:
        """Forgets the tokens from `length` on."""
        with self._lock:
            self._length = whole_number("length", length, 0, self._length)

    def save(self) -> tuple[NDArray[np.float16], NDArray[np.float16]]:
        """The keys and values as f16. Loading them into a cache of this shape and these types adds no error."""
        with self._lock:
            shape = (self._length, self._config.heads)
            keys = np.empty((*shape, self._config.key_size), np.float16)
            values = np.empty((*shape, self._config.value_size), np.float16)
            for side, rows in enumerate((keys, values)):
                library.tq_cache_export(self._cache, side, 0, len(rows), rows.ctypes)
        return keys, values

    def load(self, keys: ArrayLike, values: ArrayLike) -> None:
        """Replaces the tokens with these."""
        config = self._config
        new_keys = checked("keys", keys, np.float16, None, config.heads, config.key_size)
        new_values = checked("values", values, np.float16, len(new_keys), config.heads, config.value_size)
        with self._lock:
            self._check_room(len(new_keys))
            for side, rows in enumerate((new_keys, new_values)):
                library.tq_cache_import(self._cache, side, 0, len(rows), rows.ctypes)
            self._length = len(new_keys)

    def _check_room(self, length: int) -> None:
        if length > self._config.cells:
            raise ValueError(f"{length} tokens do not fit in {self._config.cells} cells")

    def _on_workers(self, work: Callable[[Worker], object]) -> None:
        others = [self._pool.submit(work, worker) for worker in self._workers[1:]]
        try:
            work(self._workers[0])
        finally:
            for other in others:
                other.result()

    def _write(self, keys: NDArray[np.float32], values: NDArray[np.float32]) -> None:
        cells = np.arange(self._length, self._length + len(keys), dtype=np.int32)
        library.tq_cache_claim(self._cache, cells.ctypes, len(cells))
        for side, rows in ((KEYS, keys), (VALUES, values)):
            start, stride = rows.ctypes.data, rows[0].nbytes
            for index in range(len(rows)):
                library.tq_cache_write(self._cache, side, self._length + index, start + index * stride)
        self._length += len(keys)

    def _attend(self, queries: NDArray[np.float32], scale: float, output: NDArray[np.float32]) -> None:
        tokens, heads, size = queries.shape
        mask = np.zeros((tokens, self._length), np.float16)
        mask[:, -tokens:] = np.triu(np.full((tokens, tokens), -np.inf, np.float16), 1)
        source = MaskSource(1, tokens, self._length, mask.ctypes.data, self._length)
        attention = Attention(self._mask._as_parameter_, queries.ctypes.data, heads, size, heads * size)
        attention.scale, attention.output = scale, output.ctypes.data
        library.tq_mask_begin(self._mask, source)
        library.tq_mask_load(self._mask, Worker(None, 0, 1))
        self._on_workers(lambda worker: library.tq_attend(self._cache, attention, worker))
        library.tq_cache_observe(self._cache, attention)
        self._on_workers(lambda worker: library.tq_cache_seal(self._cache, worker))
