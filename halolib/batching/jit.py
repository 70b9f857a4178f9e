"""Cached numba that is imported on the first call, so that checking a recipe never waits for it.

numba watches only a function's own file, though its cache also holds the functions and constants
that it uses. So a cached function is named after all the source that it may use: that of its own
package, of `_SHARED` and of `_IMPORTED`.
"""

import hashlib
from collections.abc import Callable, Iterator
from functools import cache, cached_property, update_wrapper
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any, ClassVar, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_SHARED = ("batching", "slack", "executor")
_IMPORTED = {"models": ("ops",)}  # by package


def stamped(function: Function) -> Function:
    """Tie a function's cache to the source that it may use.

    The source is read as the function is imported: by its first call, it may have been upgraded.
    """
    function.__qualname__ += f"_{_stamp(function.__module__.split('.')[1])}"
    return function


@cache
def _stamp(package: str) -> str:
    root, digest = files("halolib"), hashlib.sha256()
    for name in sorted({package, *_SHARED, *_IMPORTED.get(package, ())}):
        for source in _sources(root / name):
            digest.update(source)
    return digest.hexdigest()[:12]


def _sources(place: Traversable) -> Iterator[bytes]:
    if place.name.endswith(".py") and place.is_file():
        yield place.read_bytes()
    elif place.name != "__pycache__" and place.is_dir():
        for child in sorted(place.iterdir(), key=lambda child: child.name):
            yield from _sources(child)


class _Compiled:
    _options: ClassVar[dict[str, Any]] = {"boundscheck": True}

    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function)
        self._function = function

    def __reduce__(self) -> str:
        """Pickled by name, as a function is: a recipe's policy takes it to the engine's process."""
        return self._function.__name__

    @cached_property
    def _dispatcher(self) -> Any:
        from halolib.batching.jit_cache import cached_njit

        return cached_njit(self._function, **self._options)

    @cached_property
    def _inner_dispatcher(self) -> Any:
        from halolib.batching.jit_compiler import inner_njit

        return inner_njit(self._function, **self._options)

    @property
    def _numba_type_(self) -> Any:
        """How numba asks for an object's type; it lets one compiled function call another."""
        return self._inner_dispatcher._numba_type_

    def __call__(self, *args: Any) -> Any:
        return self._dispatcher(*args)


class _Inner(_Compiled):
    _options: ClassVar[dict[str, Any]] = {"error_model": "numpy"}

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)


class _Unchecked(_Compiled):
    _options: ClassVar[dict[str, Any]] = {"boundscheck": False}


class _Pinned(_Unchecked):
    _entry_point: Callable[..., Any] | None = None

    def __call__(self, *args: Any) -> Any:
        if self._entry_point is None:
            import numba

            if numba.config.DISABLE_JIT:
                return self._function(*args)
            self._entry_point = self._dispatcher.compile(tuple(map(numba.typeof, args)))
        return self._entry_point(*args)


class _InPlace(_Pinned):
    _options: ClassVar[dict[str, Any]] = {"boundscheck": False, "_nrt": False}


def unchecked(function: Function) -> Function:
    """`compiled`, without the checks on indices. Only a constant index may be negative."""
    return cast(Function, _Unchecked(stamped(function)))


def pinned(function: Function) -> Function:
    """`compiled`, for a function whose every call has the types and array layouts of its first.

    Neither they nor its indices are checked: typing a few named tuples takes longer than the work.
    So does returning a few arrays, which is why these functions fill arrays that they are given.
    Another layout is misread, so a caller's arrays go through `table.packed_view` first.
    """
    return cast(Function, _Pinned(stamped(function)))


def in_place(function: Function) -> Function:
    """`pinned`, for a function that makes no array, and whose `inner` functions make none.

    It counts no references: for a tuple of arrays, that costs more than a small call's work.
    """
    return cast(Function, _InPlace(stamped(function)))


def inner(function: Function) -> Function:
    """A part of a `compiled` function, which must have checked the indices that it passes.

    Only a constant index may be negative. It compiles faster for having no way in from Python.
    Called from Python, it runs as Python.
    """
    return cast(Function, _Inner(function))


def compiled(function: Function) -> Function:
    """`numba.njit`, cached and with indices checked. Pass arguments by position."""
    return cast(Function, _Compiled(stamped(function)))
