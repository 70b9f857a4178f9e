"""Numba's compiler, adapted to a program of many small functions that pass tuples of arrays.

By default numba compiles a function again for each literal argument, and optimizes it and makes
machine code for it both alone and in every caller. Here that happens once, in the function that
Python calls. Numba also counts a reference to each array of a tuple at each call, with atomic
instructions, which costs more than a small function's work. Here borrowed arrays are not counted.
"""

from collections.abc import Callable
from typing import Any

from numba import config, njit, types
from numba.core import ir
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import AnalysisPass, register_pass
from numba.core.ir_utils import get_definition, guard
from numba.core.registry import CPUDispatcher
from numba.core.runtime.context import NRTContext
from numba.core.typed_passes import IRLegalization

_INNER_OPTIONS = {"nopython": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
# The operations whose result can hold only arrays that exist already.
_BORROWING = {"getattr", "getiter", "iternext", "pair_first", "exhaust_iter", "build_tuple", "cast"}


def entry_njit(function: Callable[..., Any], **options: Any) -> Any:
    """`numba.njit`, for a function that only Python calls."""
    return njit(no_cfunc_wrapper=True, pipeline_class=_EntryCompiler, **options)(function)


def inner_njit(function: Callable[..., Any], **options: Any) -> Any:
    """`numba.njit`, for a function that only compiled code calls."""
    if config.DISABLE_JIT:
        return function
    options = _INNER_OPTIONS | options
    return _InnerDispatcher(function, targetoptions=options, pipeline_class=_InnerCompiler)


class _InnerDispatcher(CPUDispatcher):
    def get_call_template(self, args: Any, kws: Any) -> Any:
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)

    def add_overload(self, compiled: Any) -> None:
        """Callers find a function by its entry point. This has none, so a unique key stands in."""
        key = object()
        self.targetctx.insert_user_function(key, compiled.fndesc, [compiled.library])
        self.overloads[tuple(compiled.signature.args)] = compiled._replace(entry_point=key)


class _EntryCompiler(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.library = _WholeProgramLibrary(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        return [_passes(state)]


class _InnerCompiler(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        state = self.state
        state.library = _LinkOnlyLibrary(state.targetctx.codegen(), state.func_id.func_qualname)
        state.flags.no_compile = True
        return [_passes(state)]


def _passes(state: Any) -> Any:
    passes = DefaultPassBuilder.define_nopython_pipeline(state)
    passes.add_pass_after(_SkipReferenceCounts, IRLegalization)
    if not state.flags.boundscheck:
        passes.add_pass_after(_UnsignedIndices, IRLegalization)
    passes.finalize()
    return passes


class _WholeProgramLibrary(JITCodeLibrary):
    """Makes the linked functions private, so that LLVM may drop the arguments they do not read."""

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage.name == "linkonce_odr" and function.name.startswith("_ZN"):
                function.linkage = "internal"
        super()._optimize_final_module()


class _LinkOnlyLibrary(JITCodeLibrary):
    """LLVM code that is optimized, and made into machine code, only where it is linked in."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@register_pass(mutates_CFG=False, analysis_only=True)
class _UnsignedIndices(AnalysisPass):
    """Take every computed index to be 0 or more, as Cython's `wraparound=False` does.

    Allowing for a negative one more than doubles the instructions of an array access.
    """

    _name = "unsigned_indices"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for access, signature in list(state.calltypes.items()):
            computed = isinstance(access, ir.SetItem) or getattr(access, "op", "") == "getitem"
            if computed and isinstance(signature.args[0], types.Array):
                array, index, *value = signature.args
                del state.calltypes[access]
                index = _unsigned(index, access.index, state)
                state.calltypes[access] = signature.replace(args=(array, index, *value))
        return False


def _unsigned(kind: Any, index: Any, state: Any) -> Any:
    """The unsigned type for an index or a tuple of them. A negative constant keeps its type."""
    if isinstance(kind, types.Integer):
        constant = getattr(state.typemap[index.name], "literal_value", 0)
        return kind if constant < 0 else types.uintp
    if isinstance(kind, types.BaseTuple):
        built = guard(get_definition, state.func_ir, index)
        if getattr(built, "op", "") == "build_tuple":
            pairs = zip(kind, built.items, strict=True)
            return types.BaseTuple.from_types([_unsigned(*pair, state) for pair in pairs])
    return kind


@register_pass(mutates_CFG=False, analysis_only=True)
class _SkipReferenceCounts(AnalysisPass):
    """Count no references to arrays that the caller keeps alive until the function returns.

    In a function that neither makes an array nor returns one, that is all of them. In another inner
    function, it is those of the named tuples that come only as arguments. A function that Python
    calls must count those, since its wrapper releases them through the same context.
    """

    _name = "skip_reference_counts"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        context, typemap, blocks = state.targetctx, state.typemap, state.func_ir.blocks.values()
        assignments = [each for block in blocks for each in block.find_insts(ir.Assign)]
        owned, computed = {state.return_type}, {state.return_type}
        for assignment in assignments:
            if not isinstance(assignment.value, (ir.Arg, ir.Var)):
                computed.add(typemap[assignment.target.name])
            if not _borrows(assignment, typemap):
                owned.add(typemap[assignment.target.name])
        if not any(context.data_model_manager[kind].contains_nrt_meminfo() for kind in owned):
            state.targetctx = context.subtarget(enable_nrt=False)
        elif context.enable_nrt and state.flags.no_cpython_wrapper:
            given = {kind for kind in state.args if isinstance(kind, types.BaseNamedTuple)}
            state.targetctx = context.subtarget()
            state.targetctx.nrt = _ReferenceCounts(state.targetctx, given - computed)
        return False


class _ReferenceCounts(NRTContext):
    def __init__(self, context: Any, skipped_types: set[Any]) -> None:
        super().__init__(context, enabled=True)
        self._skipped_types = skipped_types

    def incref(self, builder: Any, kind: Any, value: Any) -> None:
        if kind not in self._skipped_types:
            super().incref(builder, kind, value)

    def decref(self, builder: Any, kind: Any, value: Any) -> None:
        if kind not in self._skipped_types:
            super().decref(builder, kind, value)


def _borrows(assignment: Any, typemap: Any) -> bool:
    """Whether an assignment is sure to allocate nothing."""
    value = assignment.value
    if not isinstance(value, ir.Expr) or value.op in _BORROWING:
        return True
    if value.op == "getitem":
        return isinstance(typemap[value.index.name], (types.Integer, types.SliceType))
    if value.op == "static_getitem":
        return isinstance(value.index, (int, slice))
    return isinstance(typemap[assignment.target.name], types.EnumerateType)
