"""Numba's disk cache, with every entry checked: a damaged one is compiled and written again."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.serialize import dumps

from halolib.batching.jit_compiler import entry_njit


def cached_njit(function: Callable[..., Any], **options: bool) -> Any:
    """`numba.njit(cache=True)`, except that no fault of the cache fails a call."""
    dispatcher = entry_njit(function, **options)
    with suppress(RuntimeError):  # No folder can be written, so each process compiles for itself.
        dispatcher._cache = _CheckedCache(function)
    return dispatcher


class _CheckedCache(FunctionCache):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # such as a full disk
            super().save_overload(signature, compiled)


class _CheckedFiles(IndexDataCacheFile):
    """Store each entry with a checksum and its own key.

    Damaged machine code can still unpickle, and would crash the process. And a rebuilt index
    reuses file names, so another process may find a file that holds some other signature.
    """

    def save(self, key: Any, data: Any) -> None:
        entry = dumps((key, data))
        super().save(key, (hashlib.sha256(entry).digest(), entry))

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # Unpickling a damaged file can raise anything.
            checksum, entry = super().load(key)
            if hashlib.sha256(entry).digest() == checksum:
                own_key, data = pickle.loads(entry)
                return data if own_key == key else None
        return None

    def _load_index(self) -> dict[Any, str]:
        with suppress(Exception):
            return dict(super()._load_index())
        return {}
