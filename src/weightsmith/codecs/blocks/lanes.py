"""A vector of 16 numbers for numba kernels, so that code written for one block runs on 16 blocks at once.

numba's automatic vectoriser keeps a search's running sums in memory, and gives up on small changes to a loop.
`Lanes` is LLVM's own vector type: it stays in registers, and becomes AVX-512, AVX2, SSE or NEON as the
processor allows. Python's operators work lane by lane, and a plain number stands for itself in every lane.
The functions here exist only inside kernels.
"""

# mypy: allow-untyped-calls

import operator
from collections.abc import Callable
from itertools import product
from typing import Any, TypeAlias

from llvmlite import ir  # type: ignore[import-untyped]
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

WIDTH = 16

Lanes: TypeAlias = Any
Emit: TypeAlias = Callable[..., Any]


class LanesType(types.Type):
    def __init__(self, element: Any, llvm: Any) -> None:
        self.element = element
        self.llvm = ir.VectorType(llvm, WIDTH)
        super().__init__(f"Lanes({element})")


@register_model(LanesType)
class LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: LanesType) -> None:
        super().__init__(manager, kind, kind.llvm)


FLOATS = LanesType(types.float32, ir.FloatType())
INTS = LanesType(types.int32, ir.IntType(32))
MASK = LanesType(types.boolean, ir.IntType(1))
_BY_ELEMENT = {types.float32: FLOATS, types.int32: INTS}


def _shuffle(builder: Any, first: Any, second: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(INTS.llvm, order))


def _spread(context: Any, builder: Any, value: Any, given: Any, wanted: LanesType) -> Any:
    if isinstance(given, LanesType):
        return value
    number = context.cast(builder, value, given, wanted.element)
    vector = builder.insert_element(wanted.llvm(ir.Undefined), number, ir.IntType(32)(0))
    return _shuffle(builder, vector, vector, [0] * WIDTH)


def _define(function: Any, operands: tuple[LanesType, ...], result: LanesType, emit: Emit) -> None:
    """Teach numba `function` on these operands, any of which may be a plain number."""

    class Typing(AbstractTemplate):
        def generic(self, given: tuple[Any, ...], _keywords: Any) -> Any:
            fits = len(given) == len(operands) and all(
                kind == wanted or isinstance(kind, types.Number) for kind, wanted in zip(given, operands, strict=True)
            )
            on_lanes = any(isinstance(kind, LanesType) for kind in given)
            return result(*given) if fits and (on_lanes or function is spread) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        triples = zip(values, signature.args, operands, strict=True)
        return emit(builder, *(_spread(context, builder, *triple) for triple in triples))

    infer_global(function)(Typing)
    for kinds in product(*((kind, types.Number) for kind in operands)):
        if function is spread or any(kind is not types.Number for kind in kinds):
            lower_builtin(function, *kinds)(lower)


def _llvm(name: str) -> Emit:
    def emit(builder: Any, *values: Any) -> Any:
        kind = ir.FunctionType(FLOATS.llvm, [FLOATS.llvm] * len(values))
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f32")
        return builder.call(function, values)

    return emit


def _compare(symbol: str) -> Emit:
    return lambda builder, a, b: builder.fcmp_ordered(symbol, a, b)


def _pick(symbol: str) -> Emit:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(symbol, a, b), a, b)


def spread(number: float) -> Lanes:
    """The same float in every lane."""


def where(mask: Lanes, chosen: Lanes, otherwise: Lanes) -> Lanes:
    """Floats from `chosen` in the lanes where `mask` holds."""


def at_least(a: Lanes, b: Lanes) -> Lanes:
    """The larger of two floats, or `b` if `a` is NaN."""


def at_most(a: Lanes, b: Lanes) -> Lanes:
    """The smaller of two floats, or `b` if `a` is NaN."""


def fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    """a * b + c, in one instruction where there is one."""


def rint(a: Lanes) -> Lanes:
    """The nearest whole number, as a float."""


def to_int(a: Lanes) -> Lanes:
    """Whole floats as integers."""


def to_float(a: Lanes) -> Lanes:
    """Integers as floats."""


def bits_of(a: Lanes) -> Lanes:
    """The bit patterns of floats."""


def from_bits(a: Lanes) -> Lanes:
    """The floats with these bit patterns."""


_Builder = ir.IRBuilder
for _function, _emit in (
    (operator.add, _Builder.fadd),
    (operator.sub, _Builder.fsub),
    (operator.mul, _Builder.fmul),
    (operator.truediv, _Builder.fdiv),
    (at_least, _pick(">")),
    (at_most, _pick("<")),
):
    _define(_function, (FLOATS, FLOATS), FLOATS, _emit)
for _function, _emit in (
    (operator.add, _Builder.add),
    (operator.and_, _Builder.and_),
    (operator.xor, _Builder.xor),
    (operator.lshift, _Builder.shl),
    (operator.rshift, _Builder.lshr),
):
    _define(_function, (INTS, INTS), INTS, _emit)
_define(operator.lt, (FLOATS, FLOATS), MASK, _compare("<"))
_define(operator.gt, (FLOATS, FLOATS), MASK, _compare(">"))
_define(operator.neg, (FLOATS,), FLOATS, _Builder.fneg)
_define(abs, (FLOATS,), FLOATS, _llvm("fabs"))
_define(rint, (FLOATS,), FLOATS, _llvm("rint"))
_define(fma, (FLOATS, FLOATS, FLOATS), FLOATS, _llvm("fmuladd"))
_define(where, (MASK, FLOATS, FLOATS), FLOATS, _Builder.select)
_define(spread, (FLOATS,), FLOATS, lambda builder, a: a)
_define(to_int, (FLOATS,), INTS, lambda builder, a: builder.fptosi(a, INTS.llvm))
_define(to_float, (INTS,), FLOATS, lambda builder, a: builder.sitofp(a, FLOATS.llvm))
_define(bits_of, (FLOATS,), INTS, lambda builder, a: builder.bitcast(a, INTS.llvm))
_define(from_bits, (INTS,), FLOATS, lambda builder, a: builder.bitcast(a, FLOATS.llvm))


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any, lanes: LanesType) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [offset]), lanes.llvm.as_pointer())


def _load(_typing: Any, array: Any, row: Any) -> Any:
    lanes = _BY_ELEMENT[array.dtype]

    def lower(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        offset = builder.mul(values[1], values[1].type(WIDTH))
        return builder.load(_address(context, builder, array, values[0], offset, lanes), align=4)

    return lanes(array, types.intp), lower


def _store(_typing: Any, array: Any, row: Any, value: Any) -> Any:
    lanes = _BY_ELEMENT[array.dtype]

    def lower(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        offset = builder.mul(values[1], values[1].type(WIDTH))
        builder.store(values[2], _address(context, builder, array, values[0], offset, lanes), align=4)

    return types.void(array, types.intp, lanes), lower


def _transpose(
    _typing: Any, source: Any, start: Any, stride: Any, target: Any, target_start: Any, target_stride: Any
) -> Any:
    def lower(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        def rows_of(kind: Any, array: Any, first: Any, step: Any) -> list[Any]:
            offsets = (builder.add(first, builder.mul(step, step.type(row))) for row in range(WIDTH))
            return [_address(context, builder, kind, array, offset, FLOATS) for offset in offsets]

        rows = [builder.load(address, align=1) for address in rows_of(source, *values[:3])]
        for size in (8, 4, 2, 1):  # Swap the off-diagonal quarters of ever smaller squares.
            upper = [WIDTH + i - size if i & size else i for i in range(WIDTH)]
            lower = [WIDTH + i if i & size else i + size for i in range(WIDTH)]
            for row in (row for row in range(WIDTH) if not row & size):
                pair = rows[row], rows[row + size]
                rows[row], rows[row + size] = _shuffle(builder, *pair, upper), _shuffle(builder, *pair, lower)
        for vector, address in zip(rows, rows_of(target, *values[3:]), strict=True):
            builder.store(vector, address, align=1)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), lower


load: Any = intrinsic(_load)
"""load(array, row): one row of a float32 or int32 array that is WIDTH wide."""

store: Any = intrinsic(_store)
"""store(array, row, lanes): the reverse of `load`."""

transpose: Any = intrinsic(_transpose)
"""transpose(source, start, stride, target, start, stride): copy a square of 32-bit words, mirrored.

Starts and strides count each array's own elements. Rows are written first to last, and nothing is checked.
"""
