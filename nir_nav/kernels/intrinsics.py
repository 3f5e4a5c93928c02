"""The kernels' innermost loops, as Numba intrinsics. Most sum selected rows of a matrix.

In a plain loop, LLVM stores the sum after each row. These keep a tile of it in vector registers
over all the rows, in the narrowest type that holds it, and are several times as fast.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nir_nav.arrays import Array

TILE_WIDTH = 64  # columns; every dense row is padded to a whole number of tiles
CACHE_LINE_BYTES = 64
_HAS_AVX512 = "+avx512f" in binding.get_host_cpu_features().flatten()
# A block of a matrix product, BLOCK_ROW_COUNT by STRIP_WIDTH, fills half of the vector registers.
BLOCK_ROW_COUNT = 4
STRIP_WIDTH = 64 if _HAS_AVX512 else 16
_INDEX = types.uint64
_I16 = ir.IntType(16)
_I32 = ir.IntType(32)
_PREFETCH_OPTIONS = (0, 3, 1)  # for reading, with the highest locality, into the data cache


def copy_aligned(values: Array) -> Array:
    """Return a copy that starts on a cache line, so that each tile spans the fewest lines."""
    buffer = np.empty(values.nbytes + CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % CACHE_LINE_BYTES
    aligned: Array = np.ndarray(values.shape, values.dtype, buffer, offset)
    aligned[...] = values
    return aligned


class _ArrayArgument(NamedTuple):
    numba_type: Any
    llvm_value: Any


def _bind_arguments(signature: Any, arguments: Any) -> list[Any]:
    """Return an intrinsic's LLVM arguments, with each array wrapped in an _ArrayArgument."""
    return [
        _ArrayArgument(numba_type, value) if isinstance(numba_type, types.Array) else value
        for numba_type, value in zip(signature.args, arguments, strict=True)
    ]


class _Emitter:
    """Emits an intrinsic's LLVM instructions. `width` is a vector's element count; 0 is scalar."""

    def __init__(self, context: Any, builder: Any) -> None:
        self.context = context
        self.builder = builder

    def get_pointer(self, array: _ArrayArgument, index: Any, width: int = 0) -> Any:
        """Return a pointer to `array[index]` or, with `width`, to the vector that starts there."""
        array_class = self.context.make_array(array.numba_type)
        data = array_class(self.context, self.builder, array.llvm_value).data
        pointer = self.builder.gep(data, [index])
        vector_type = ir.VectorType(self.context.get_data_type(array.numba_type.dtype), width)
        return self.builder.bitcast(pointer, vector_type.as_pointer()) if width else pointer

    def load_value(self, array: _ArrayArgument, index: Any, width: int = 0) -> Any:
        return self.builder.load(self.get_pointer(array, index, width), align=1)

    def prefetch_line(self, array: _ArrayArgument, index: Any, byte_offset: int = 0) -> None:
        """Prefetch the line at `byte_offset` from `array[index]`; it may lie outside the array."""
        pointer = self.builder.bitcast(self.get_pointer(array, index), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
        function = self.builder.module.declare_intrinsic(
            "llvm.prefetch", [pointer.type], function_type
        )
        address = self.builder.gep(pointer, [_I32(byte_offset)])
        self.builder.call(function, [address, *map(_I32, _PREFETCH_OPTIONS)])

    def widen_vector(self, vector: Any, element_type: Any) -> Any:
        target_type = ir.VectorType(element_type, vector.type.count)
        return vector if vector.type == target_type else self.builder.sext(vector, target_type)

    def select_elements(self, vector: Any, indices: Sequence[int]) -> Any:
        mask = ir.Constant(ir.VectorType(_I32, len(indices)), list(indices))
        return self.builder.shuffle_vector(vector, vector, mask)

    def broadcast_scalar(self, scalar: Any, width: int) -> Any:
        empty = ir.Constant(ir.VectorType(scalar.type, 1), None)
        vector = self.builder.insert_element(empty, scalar, _I32(0))
        return self.select_elements(vector, [0] * width)

    def allocate_accumulator(self, element_type: Any, width: int) -> Any:
        """Return a pointer to a vector variable that is initially zero."""
        zero = ir.Constant(ir.VectorType(element_type, width), None)
        return cgutils.alloca_once_value(self.builder, zero)

    def accumulate_vector(self, pointer: Any, vector: Any) -> None:
        add = self.builder.add if isinstance(vector.type.element, ir.IntType) else self.builder.fadd
        self.builder.store(add(self.builder.load(pointer, align=1), vector), pointer, align=1)

    def flush_accumulator(
        self, accumulator: Any, total: _ArrayArgument, column: Any, shift: Any
    ) -> None:
        """Add `accumulator`, shifted left if it holds integers, to `total` from `column` on."""
        dtype = total.numba_type.dtype
        sums = self.widen_vector(self.builder.load(accumulator), self.context.get_data_type(dtype))
        if isinstance(dtype, types.Integer):
            bit_count = self.context.cast(self.builder, shift, types.int64, dtype)
            sums = self.builder.shl(sums, self.broadcast_scalar(bit_count, sums.type.count))
        self.accumulate_vector(self.get_pointer(total, column, sums.type.count), sums)


def _create_row_sum_signature(total: Any, weights: Any, rows: Any, factors: Any) -> Any:
    return types.void(
        total, _INDEX, weights, _INDEX, _INDEX, rows, _INDEX, _INDEX, factors, _INDEX, types.int64
    )


@intrinsic
def add_rows(
    typing_context: Any, total: Any, column: Any, weights: Any, base: Any, stride: Any,
    rows: Any, start: Any, stop: Any, factors: Any, factor_offset: Any, shift: Any,
) -> Any:  # fmt: skip
    """total[column : column + TILE_WIDTH] += (the sum over r in rows[start:stop] of
    weights[base + r * stride + column :][:TILE_WIDTH] * factors[factor_offset + r]) << shift

    `factors` may be None. Integers are summed in 32 bits with factors, and without them in 16 if
    the weights are no wider; the caller must ensure that the sums fit.
    """
    weight_dtype = weights.dtype
    is_float = isinstance(weight_dtype, types.Float)
    has_factors = not isinstance(factors, types.NoneType)
    integer_sum_type = _I32 if has_factors or weight_dtype.bitwidth > 16 else _I16
    tile_bytes = TILE_WIDTH * weight_dtype.bitwidth // 8

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emitter = _Emitter(context, builder)
        total, column, weights, base, stride, rows, start, stop, factors, factor_offset, shift = (
            _bind_arguments(signature, arguments)
        )
        sum_type = context.get_data_type(weight_dtype) if is_float else integer_sum_type
        accumulator = emitter.allocate_accumulator(sum_type, TILE_WIDTH)
        with cgutils.for_range(builder, stop, start=start) as loop:
            row = builder.zext(emitter.load_value(rows, loop.index), column.type)
            tile_start = builder.add(builder.add(base, column), builder.mul(row, stride))
            # Weights that were not trained quantization-aware often exceed the cache's size.
            if weight_dtype.bitwidth == 16:
                for byte_offset in range(tile_bytes, 2 * tile_bytes, CACHE_LINE_BYTES):
                    emitter.prefetch_line(weights, tile_start, byte_offset)
            tile = emitter.load_value(weights, tile_start, TILE_WIDTH)
            tile = emitter.widen_vector(tile, sum_type)
            if has_factors:
                factor = emitter.load_value(factors, builder.add(factor_offset, row))
                multiply = builder.fmul if is_float else builder.mul
                tile = multiply(tile, emitter.broadcast_scalar(factor, TILE_WIDTH))
            emitter.accumulate_vector(accumulator, tile)
        emitter.flush_accumulator(accumulator, total, column, shift)

    return _create_row_sum_signature(total, weights, rows, factors), generate_code


@intrinsic
def add_row_pairs(
    typing_context: Any, total: Any, column: Any, weights: Any, base: Any, stride: Any,
    rows: Any, start: Any, stop: Any, factors: Any, factor_offset: Any, shift: Any,
) -> Any:  # fmt: skip
    """As `add_rows`, for rows r and r + 1 together, whose 8-bit weights are interleaved in memory.

    Each r is even, and each factor must fit 16 bits: one instruction then computes 16 products.
    Floating point has no such instruction, so for a float `total` this does nothing.
    """
    is_float = isinstance(total.dtype, types.Float)
    width = 8  # columns whose sums fill one register

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if is_float:
            return
        emitter = _Emitter(context, builder)
        total, column, weights, base, stride, rows, start, stop, factors, factor_offset, shift = (
            _bind_arguments(signature, arguments)
        )
        accumulators = {
            column.type(column_offset): emitter.allocate_accumulator(_I32, width)
            for column_offset in range(0, TILE_WIDTH, width)
        }
        with cgutils.for_range(builder, stop, start=start) as loop:
            row = builder.zext(emitter.load_value(rows, loop.index), column.type)
            row_start = builder.add(base, builder.mul(row, stride))
            factor_pair = emitter.load_value(factors, builder.add(factor_offset, row), 2)
            factor_pair = builder.trunc(factor_pair, ir.VectorType(_I16, 2))
            factor_pairs = emitter.select_elements(factor_pair, [0, 1] * width)
            factor_pairs = emitter.widen_vector(factor_pairs, _I32)
            for column_offset, accumulator in accumulators.items():
                offset = builder.shl(builder.add(column, column_offset), column.type(1))
                values = emitter.load_value(weights, builder.add(row_start, offset), 2 * width)
                products = builder.mul(emitter.widen_vector(values, _I32), factor_pairs)
                even_products = emitter.select_elements(products, range(0, 2 * width, 2))
                odd_products = emitter.select_elements(products, range(1, 2 * width, 2))
                emitter.accumulate_vector(accumulator, builder.add(even_products, odd_products))
        for column_offset, accumulator in accumulators.items():
            emitter.flush_accumulator(accumulator, total, builder.add(column, column_offset), shift)

    return _create_row_sum_signature(total, weights, rows, factors), generate_code


@intrinsic
def multiply_block(
    typing_context: Any, output: Any, left: Any, strips: Any,
    first_row: Any, strip_index: Any, depth: Any, width: Any,
) -> Any:  # fmt: skip
    """Compute one block of output = left @ right, from `first_row` on and in one strip's columns.

    left: (rows, depth). output: (rows, width).
    strips: `right`, as (width / STRIP_WIDTH, depth, STRIP_WIDTH). BLAS would pack `right` like
    this in every call, which a small batch does not amortize.
    """
    dtype = output.dtype
    flags = ["contract"]  # allows a fused multiply-add

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emitter = _Emitter(context, builder)
        output, left, strips, first_row, strip_index, depth, width = _bind_arguments(
            signature, arguments
        )
        rows = [builder.add(first_row, first_row.type(i)) for i in range(BLOCK_ROW_COUNT)]
        sum_type = context.get_data_type(dtype)
        accumulators = [emitter.allocate_accumulator(sum_type, STRIP_WIDTH) for _ in rows]
        strip_width = strip_index.type(STRIP_WIDTH)
        column = builder.mul(strip_index, strip_width)
        with cgutils.for_range(builder, depth) as loop:
            offset = builder.add(builder.mul(column, depth), builder.mul(loop.index, strip_width))
            right = emitter.load_value(strips, offset, STRIP_WIDTH)
            for row, accumulator in zip(rows, accumulators, strict=True):
                factor = emitter.load_value(left, builder.add(builder.mul(row, depth), loop.index))
                factors = emitter.broadcast_scalar(factor, STRIP_WIDTH)
                product = builder.fmul(right, factors, flags=flags)
                sums = builder.fadd(builder.load(accumulator), product, flags=flags)
                builder.store(sums, accumulator)
        for row, accumulator in zip(rows, accumulators, strict=True):
            offset = builder.add(builder.mul(row, width), column)
            sums = builder.load(accumulator)
            builder.store(sums, emitter.get_pointer(output, offset, STRIP_WIDTH), align=1)

    return types.void(output, left, strips, *[_INDEX] * 4), generate_code


@intrinsic
def list_set_bits(typing_context: Any, rows: Any, stop: Any, byte: Any, base: Any) -> Any:
    """Write `base` plus the index of each set bit of `byte` to rows[stop:]; return the new stop.

    It is branchless, and so overwrites all of rows[stop : stop + 8].
    """
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    bit_indices = np.argsort(1 - bits, kind="stable").astype(np.uint8)  # set bits first
    packed_indices = bit_indices.view(np.uint64).ravel().tolist()

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        emitter = _Emitter(context, builder)
        rows, stop, byte, base = _bind_arguments(signature, arguments)
        words = ir.Constant(ir.ArrayType(stop.type, 256), packed_indices)
        table = context.insert_unique_const(builder.module, "set_bits", words)
        word = builder.load(builder.gep(table, [_I32(0), byte]))
        indices = emitter.widen_vector(builder.bitcast(word, ir.VectorType(ir.IntType(8), 8)), _I32)
        indices = builder.add(indices, emitter.broadcast_scalar(builder.trunc(base, _I32), 8))
        builder.store(indices, emitter.get_pointer(rows, stop, 8), align=1)
        return builder.add(stop, builder.ctpop(byte))

    return _INDEX(rows, _INDEX, _INDEX, _INDEX), generate_code


@intrinsic
def shift_narrow(typing_context: Any, value: Any, right_shift: Any, left_shift: Any) -> Any:
    """Return (value >> right_shift) << left_shift in value's type, which Numba would widen."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value, right_shift, left_shift = arguments
        return builder.shl(builder.ashr(value, right_shift), left_shift)

    return value(value, value, value), generate_code


@intrinsic
def prefetch_lines(typing_context: Any, array: Any, index: Any) -> Any:
    """Prefetch two cache lines, from `array[index]` on."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array, index = _bind_arguments(signature, arguments)
        for byte_offset in (0, CACHE_LINE_BYTES):
            _Emitter(context, builder).prefetch_line(array, index, byte_offset)

    return types.void(array, _INDEX), generate_code
