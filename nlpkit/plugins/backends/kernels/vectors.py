"""A Numba type for LANES floats held in registers, and the instructions on it.

Arrays are indexed by a tuple, with no bounds check. `count` limits the lanes that touch memory.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, extending, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.core.typing.templates import AbstractTemplate, infer_global

FEATURES = frozenset(
    (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
)
# A tile's six rows of sums must fit in the registers: 4 each of AVX-512's 32, or 2 of AVX2's 16.
_REGISTER, LANES = (16, 64) if "+avx512bw" in FEATURES else (8, 16)

_NEEDED = {
    "fp32": {"+avx2", "+fma"},
    "bf16": {"+avx512bf16"},
    "int8": {"+avx2", "+fma"},
}
HAS_VNNI = ("+avx512vnni" if _REGISTER == 16 else "+avxvnni") in FEATURES


def supports(precision: str) -> bool:
    return not config.DISABLE_JIT and precision in _NEEDED and _NEEDED[precision] <= FEATURES


_FLOAT, _INT, _SHORT, _BYTE = ir.FloatType(), ir.IntType(32), ir.IntType(16), ir.IntType(8)
_FLOATS, _INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)


def _register_of(item: Any) -> Any:
    return ir.VectorType(item, _REGISTER * 32 // getattr(item, "width", 32))


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _VectorType("vector")
extending.register_model(_VectorType)(
    lambda manager, kind: extending.models.PrimitiveModel(manager, kind, _FLOATS)
)


class _Code:
    """Emits one call of an instruction."""

    def __init__(self, context: Any, builder: Any, kinds: Any, values: Any) -> None:
        self.context, self.builder = context, builder
        self.kinds, self.values = kinds, values

    def vector(self, n: int) -> Any:
        """An argument, with a number put in every lane."""
        if self.kinds[n] == _VECTOR:
            return self.values[n]
        return self.spread(self.number(n, types.float32))

    def number(self, n: int, kind: Any) -> Any:
        return self.context.cast(self.builder, self.values[n], self.kinds[n], kind)

    def spread(self, value: Any, lanes: int = LANES) -> Any:
        first = self.builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INT(0))
        return self.pick(first, first, [0] * lanes)

    def pick(self, a: Any, b: Any, lanes: Any) -> Any:
        return self.builder.shuffle_vector(a, b, ir.VectorType(_INT, len(lanes))(list(lanes)))

    def call(self, name: str, result: Any, *values: Any, fastmath: Any = ()) -> Any:
        kind = ir.FunctionType(result, [value.type for value in values])
        function = cgutils.get_or_insert_function(self.builder.module, kind, f"llvm.{name}")
        return self.builder.call(function, values, fastmath=fastmath)

    def by_register(self, emit: Callable[..., Any], *vectors: Any) -> Any:
        """`emit` on each register's worth of the vectors, as an x86 instruction takes no more."""
        parts = []
        for start in range(0, LANES, _REGISTER):
            own = (self.pick(v, v, range(start, start + _REGISTER)) for v in vectors)
            parts.append(self.register(emit(*own), _FLOAT))
        while parts[1:]:
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [self.pick(a, b, range(2 * a.type.count)) for a, b in pairs]
        return parts[0]

    def register(self, value: Any, item: Any) -> Any:
        """One register's bits, as items of another type."""
        return self.builder.bitcast(value, _register_of(item))

    def address(self, kind: Any) -> Any:
        """The address of the first argument, an array, at the index that is the second."""
        array = self.context.make_array(self.kinds[0])(self.context, self.builder, self.values[0])
        places = cgutils.unpack_tuple(self.builder, self.values[1])
        index = [
            self.context.cast(self.builder, place, own, types.intp)
            for place, own in zip(places, self.kinds[1], strict=True)
        ]
        item = cgutils.get_item_pointer(self.context, self.builder, self.kinds[0], array, index)
        return self.builder.bitcast(item, kind.as_pointer())

    @property
    def stored(self) -> Any:
        return ir.VectorType(self.context.get_data_type(self.kinds[0].dtype), LANES)

    def bf16(self, n: int) -> Any:
        """An argument's bits, in the low half of each lane."""
        half_up = self.builder.add(self.builder.bitcast(self.vector(n), _INTS), _INTS(0x8000))
        return self.builder.lshr(half_up, _INTS(16))

    def whole_or_masked(self, whole: Callable[[], Any], masked: Callable[[Any], Any]) -> None:
        count = self.number(2, types.int32)
        is_whole = self.builder.icmp_signed(">=", count, _INT(LANES))
        with self.builder.if_else(is_whole, likely=True) as (then, otherwise):
            with then:
                whole()
            with otherwise:
                masked(self.builder.icmp_signed("<", _INTS(list(range(LANES))), self.spread(count)))


def _instruction(result: Any = _VECTOR) -> Callable[[Callable[[_Code], Any]], Any]:
    def define(emit: Callable[[_Code], Any]) -> Any:
        class Typing(AbstractTemplate):  # type: ignore[misc]
            key = emit

            def generic(self, kinds: Any, _: Any) -> Any:
                return result(*kinds)

        infer_global(emit, types.Function(Typing))
        extending.lower_builtin(emit, types.VarArg(types.Any))(
            lambda context, builder, call, values: emit(_Code(context, builder, call.args, values))
        )
        return emit

    return define


def _define_operator(symbol: Any, name: str) -> None:
    def emit(context: Any, builder: Any, call: Any, values: Any) -> Any:
        code = _Code(context, builder, call.args, values)
        return getattr(builder, name)(code.vector(0), code.vector(1), flags=["contract"])

    extending.type_callable(symbol)(lambda _: lambda a, b: _VECTOR if _VECTOR in (a, b) else None)
    for kinds in ((_VECTOR, _VECTOR), (_VECTOR, types.Number), (types.Number, _VECTOR)):
        extending.lower_builtin(symbol, *kinds)(emit)


for _name in ("add", "sub", "mul", "truediv"):
    _define_operator(getattr(operator, _name), "f" + _name.removeprefix("true"))


@_instruction()
def full(code: _Code) -> Any:
    """full(number)"""
    return code.vector(0)


@_instruction()
def load(code: _Code) -> Any:
    """load(array, index, count), of float32 or uint8, with zeros past the count."""
    builder, kind = code.builder, code.stored
    address, slot = code.address(kind), cgutils.alloca_once(builder, kind)
    name = f"masked.load.v{LANES}{kind.element.intrinsic_name}.p0"
    code.whole_or_masked(
        lambda: builder.store(builder.load(address, align=1), slot),
        lambda mask: builder.store(code.call(name, kind, address, _INT(1), mask, kind(None)), slot),
    )
    value = builder.load(slot)
    return value if kind == _FLOATS else builder.uitofp(value, _FLOATS)


@_instruction(types.none)
def store(code: _Code) -> Any:
    """store(array, index, count, vector)"""
    builder, kind, value = code.builder, code.stored, code.vector(3)
    if kind != _FLOATS:
        is_bf16 = code.kinds[0].dtype == types.uint16
        value = builder.trunc(code.bf16(3) if is_bf16 else builder.fptosi(value, _INTS), kind)
    address, name = code.address(kind), f"masked.store.v{LANES}{kind.element.intrinsic_name}.p0"
    code.whole_or_masked(
        lambda: builder.store(value, address, align=1),
        lambda mask: code.call(name, ir.VoidType(), value, address, _INT(1), mask),
    )
    return code.context.get_dummy_value()


@_instruction()
def with_half(code: _Code) -> Any:
    """with_half(words, vector, n): each pair of bf16, with the vector's lane as its nth."""
    builder, shift = code.builder, code.builder.mul(code.number(2, types.int32), _INT(16))
    other = code.spread(builder.lshr(_INT(0xFFFF0000), shift))
    kept = builder.and_(builder.bitcast(code.vector(0), _INTS), other)
    return builder.bitcast(
        builder.or_(kept, builder.shl(code.bf16(1), code.spread(shift))), _FLOATS
    )


@_instruction()
def half(code: _Code) -> Any:
    """half(words, n): the nth of each pair of bf16."""
    builder, words = code.builder, code.builder.bitcast(code.vector(0), _INTS)
    is_second = code.number(1, types.boolean)
    first, second = builder.shl(words, _INTS(16)), builder.and_(words, _INTS(0xFFFF0000))
    return builder.bitcast(builder.select(is_second, second, first), _FLOATS)


@_instruction(types.intp)
def item_size(code: _Code) -> Any:
    """An array's `itemsize` as a constant, so that branches for other types aren't compiled."""
    return code.context.get_constant(types.intp, code.kinds[0].dtype.bitwidth // 8)


@_instruction(types.none)
def never_inline(code: _Code) -> Any:
    """Keep the function that says this apart from its callers, and so with all the registers."""
    code.builder.function.attributes.discard("alwaysinline")
    code.builder.function.attributes.add("noinline")
    return code.context.get_dummy_value()


@_instruction(types.none)
def prefetch(code: _Code) -> Any:
    """prefetch(array, index), into the second-level cache. The index may be past the end."""
    code.call("prefetch.p0", ir.VoidType(), code.address(_BYTE), *map(_INT, (0, 2, 1)))
    return code.context.get_dummy_value()


@_instruction()
def accumulate(code: _Code) -> Any:
    """accumulate(array, index, n, sums, vector): add the vector times the nth word from there.

    A word is a float32, two bf16 or four uint8, as the array is. The vector's lanes are then words
    of the same kind, but signed. With uint8 the sums are integers, for `from_integers`. Without
    VNNI each is two int16, one for each half of the word, which `widen` must add in time.
    """
    builder, dtype, (n, sums, vector) = code.builder, code.kinds[0].dtype, code.values[2:]
    word = builder.load(builder.gep(code.address(_FLOAT), [n]), align=1)
    if dtype == types.float32:
        return code.call(f"fma.v{LANES}f32", _FLOATS, code.spread(word), vector, sums)
    left, cast = code.spread(word, _REGISTER), code.register

    def add(old: Any, right: Any) -> Any:
        if dtype == types.uint8 and not HAS_VNNI:
            name = "avx512.pmaddubs.w.512" if _REGISTER == 16 else "avx2.pmadd.ub.sw"
            factors = cast(left, _BYTE), cast(right, _BYTE)
            pairs = code.call(f"x86.{name}", _register_of(_SHORT), *factors)
            return builder.add(cast(old, _SHORT), pairs)
        is_bf16 = dtype == types.uint16
        name, item = ("avx512bf16.dpbf16ps", _FLOAT) if is_bf16 else ("avx512.vpdpbusd", _INT)
        operands = cast(old, item), cast(left, _INT), cast(right, _INT)
        return code.call(f"x86.{name}.{32 * _REGISTER}", _register_of(item), *operands)

    return code.by_register(add, sums, vector)


@_instruction()
def widen(code: _Code) -> Any:
    """widen(totals, sums): add each lane's two int16 to its int32."""
    name, cast = "avx512.pmaddw.d.512" if _REGISTER == 16 else "avx2.pmadd.wd", code.register

    def add(totals: Any, sums: Any) -> Any:
        factors = cast(sums, _SHORT), _register_of(_SHORT)(1)
        pairs = code.call(f"x86.{name}", _register_of(_INT), *factors)
        return code.builder.add(cast(totals, _INT), pairs)

    return code.by_register(add, *code.values)


@_instruction()
def from_integers(code: _Code) -> Any:
    return code.builder.sitofp(code.builder.bitcast(code.vector(0), _INTS), _FLOATS)


@_instruction()
def if_above(code: _Code) -> Any:
    """if_above(a, b, then, otherwise), in each lane."""
    a, b, then, otherwise = map(code.vector, range(4))
    return code.builder.select(code.builder.fcmp_ordered(">", a, b), then, otherwise)


@_instruction()
def lane_numbers(code: _Code) -> Any:
    return _FLOATS([float(n) for n in range(LANES)])


@_instruction()
def neighbours(code: _Code) -> Any:
    """The two lanes of each pair change places."""
    return code.pick(code.vector(0), code.vector(0), [n ^ 1 for n in range(LANES)])


@_instruction()
def rounded(code: _Code) -> Any:
    return code.call(f"rint.v{LANES}f32", _FLOATS, code.vector(0))


@_instruction()
def power_of_two(code: _Code) -> Any:
    """Of whole numbers from -126 to 127."""
    exponents = code.builder.add(code.builder.fptosi(code.vector(0), _INTS), _INTS(127))
    return code.builder.bitcast(code.builder.shl(exponents, _INTS(23)), _FLOATS)


@_instruction(types.float32)
def total(code: _Code) -> Any:
    name = f"vector.reduce.fadd.v{LANES}f32"
    return code.call(name, _FLOAT, _FLOAT(-0.0), code.vector(0), fastmath=["reassoc"])


@_instruction(types.float32)
def highest(code: _Code) -> Any:
    return code.call(f"vector.reduce.fmax.v{LANES}f32", _FLOAT, code.vector(0), fastmath=["nnan"])
