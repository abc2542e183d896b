"""The Triton kernels. docs/codecs.md defines the bytes, and every result has the bits of the CPU's decoder.

Floats travel as unsigned integers wherever they aren't computed with: hardware and Triton's interpreter each
treat NaN, and rounding to bf16, in ways of their own. `_layout.py` builds the tables that these read.
"""

import triton
import triton.language as tl

# CacheQuantType's numbers.
F32, F16, BF16, Q8_0, Q5_1, Q5_0, Q4_1, Q4_0, IQ4_NL = (tl.constexpr(number) for number in range(9))
PACKED = tl.constexpr(9)  # exact bf16
RAW = tl.constexpr(-1)  # integers and f64, which are only copied
CENTERED = tl.constexpr(2)
SEGMENT_FIELDS = tl.constexpr(8)
PLACEMENT_FIELDS = tl.constexpr(10)
ROTATION_SCALE = tl.constexpr(0.17677669)


@triton.jit
def _elements(address, BYTES: tl.constexpr):
    if BYTES == 1:
        pointer = address.to(tl.pointer_type(tl.uint8))
    elif BYTES == 2:
        pointer = address.to(tl.pointer_type(tl.uint16))
    elif BYTES == 4:
        pointer = address.to(tl.pointer_type(tl.uint32))
    else:
        pointer = address.to(tl.pointer_type(tl.uint64))
    return pointer


@triton.jit
def _in_cache(tables, tensor, row, value, has_row, BYTES: tl.constexpr):
    """The addresses of those values of those rows of the prefix."""
    fields = tables + tensor * PLACEMENT_FIELDS
    page_rows, inner = tl.load(fields + 2).to(tl.int32), tl.load(fields + 5).to(tl.int32)
    row = row - tl.load(fields + 1).to(tl.int32)
    page = tl.load(tables + tl.load(fields + 8) + row // page_rows, mask=has_row, other=0)
    start = page * tl.load(fields + 3) + (row % page_rows) * tl.load(fields + 4)
    within = (value // inner) * tl.load(fields + 6) + (value % inner) * tl.load(fields + 7)
    return _elements(tl.load(fields), BYTES) + (start + within)


@triton.jit
def _widen_f16(half):
    bits = half.to(tl.uint32)
    nan = ((bits & 0x8000) << 16) | 0x7FC00000 | ((bits & 0x3FF) << 13)
    number = half.to(tl.float16, bitcast=True).to(tl.float32).to(tl.uint32, bitcast=True)
    return tl.where((bits & 0x7FFF) > 0x7C00, nan, number)


@triton.jit
def _narrow(bits, TARGET: tl.constexpr):
    """From an f32's bits, to nearest with ties to even."""
    is_nan = (bits & 0x7FFFFFFF) > 0x7F800000
    if TARGET == F16:
        nan = ((bits >> 16) & 0x8000) | 0x7E00 | ((bits >> 13) & 0x3FF)
        number = bits.to(tl.float32, bitcast=True).to(tl.float16).to(tl.uint16, bitcast=True)
        narrow = tl.where(is_nan, nan.to(tl.uint16), number)
    elif TARGET == BF16:
        narrow = tl.where(is_nan, (bits >> 16) | 0x40, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(
            tl.uint16
        )
    else:
        narrow = bits
    return narrow


@triton.jit
def _floats(start, index, mask, kind):
    """As the bits of f32."""
    if kind == F32:
        bits = tl.load(_elements(start, 4) + index, mask=mask, other=0)
    else:
        half = tl.load(_elements(start, 2) + index, mask=mask, other=0)
        bits = tl.where(kind == F16, _widen_f16(half), half.to(tl.uint32) << 16)
    return bits


@triton.jit
def _f16_at(address, mask):
    return tl.load(address.to(tl.pointer_type(tl.float16)), mask=mask, other=0).to(tl.float32)


@triton.jit
def _iq4_nl_level(code):
    """The table's 16 signed bytes, four to a word."""
    word = tl.where(
        code < 8, tl.where(code < 4, -0x4052677F, -0x9152231), tl.where(code < 12, 0x26190D01, 0x71594535)
    )
    return (word >> ((code & 3) * 8)).to(tl.int8).to(tl.int32)


@triton.jit
def _dequantize(start, group, lane, has_group, kind):
    has_minimum, has_fifth_bits = (kind == Q5_1) | (kind == Q4_1), (kind == Q5_1) | (kind == Q5_0)
    fifth_bits_at = tl.where(has_minimum, 4, 2)
    codes_at = fifth_bits_at + tl.where(has_fifth_bits, 4, 0)
    stored = _elements(start, 1) + group * (codes_at + tl.where(kind == Q8_0, 32, 16))
    if kind == Q8_0:
        level = tl.load(stored + 2 + lane, mask=has_group, other=0).to(tl.int8, bitcast=True).to(tl.int32)
    else:
        byte = tl.load(stored + codes_at + lane % 16, mask=has_group, other=0).to(tl.int32)
        level = (byte >> (lane // 16 * 4)) & 15
        if has_fifth_bits:
            byte = tl.load(stored + fifth_bits_at + lane // 8, mask=has_group, other=0).to(tl.int32)
            level = level | (((byte >> (lane % 8)) & 1) << 4)
        if kind == IQ4_NL:
            level = _iq4_nl_level(level)
        level = level - tl.where(kind == Q5_0, 16, tl.where(kind == Q4_0, 8, 0))
    values = _f16_at(stored, has_group) * level.to(tl.float32)
    if has_minimum:
        values = values + _f16_at(stored + 2, has_group)
    return values


@triton.jit
def _unpack(start, count, index, mask):
    """The bits of bf16, widened. Each value whose code is 0 looks for itself among the escapes, by halves."""
    header, groups = tl.load(_elements(start, 4)), tl.cdiv(count, 32)
    base, escapes = header & 255, (header >> 8).to(tl.int32)
    fraction = tl.load(_elements(start, 1) + 4 + index, mask=mask, other=0).to(tl.uint32)
    pair = tl.load(_elements(start, 1) + 4 + groups * 32 + index // 32 * 16 + index % 16, mask=mask, other=0)
    code = (pair.to(tl.uint32) >> (index // 16 % 2 * 4).to(tl.uint32)) & 15
    exponent, may_escape = tl.where(code > 0, base + code, 0), mask & (code == 0)
    listed = _elements(start, 4) + 1 + groups * 12
    place, left = tl.zeros_like(index), escapes
    while left > 1:
        later = place + left // 2
        is_before = (tl.load(listed + later, mask=may_escape, other=0) >> 8).to(tl.int32) <= index
        place = tl.where(is_before, later, place)
        left -= left // 2
    escape = tl.load(listed + place, mask=may_escape & (place < escapes), other=0)
    exponent = exponent | tl.where((escape >> 8).to(tl.int32) == index, escape & 255, 0)
    return ((fraction & 1) << 15) | (exponent << 7) | (fraction >> 1)


@triton.jit
def _butterfly(values, GROUPS: tl.constexpr, DISTANCE: tl.constexpr):
    pairs = tl.permute(tl.reshape(values, (GROUPS, 16 // DISTANCE, 2, DISTANCE)), (0, 1, 3, 2))
    low, high = tl.split(pairs)
    return tl.reshape(tl.permute(tl.join(low + high, low - high), (0, 1, 3, 2)), (GROUPS, 32))


@triton.jit
def _rotate(values, GROUPS: tl.constexpr):
    values = _butterfly(_butterfly(_butterfly(values, GROUPS, 1), GROUPS, 2), GROUPS, 4)
    return _butterfly(_butterfly(values, GROUPS, 8), GROUPS, 16) * ROTATION_SCALE


@triton.jit
def _tile(segment, tile, GROUPS: tl.constexpr):
    """A tile is that many groups of 32 values, counted through the segment's rows."""
    rows, values = tl.load(segment + 2).to(tl.int32), tl.load(segment + 4).to(tl.int32)
    row_groups = tl.cdiv(values, 32)
    group = tile * GROUPS + tl.arange(0, GROUPS)[:, None]
    row = group // row_groups
    value = (group % row_groups) * 32 + tl.arange(0, 32)[None, :]
    return group, row, value, row < rows, (row < rows) & (value < values), row * values + value


@triton.jit
def _tiles_of(segment, GROUPS: tl.constexpr):
    return tl.cdiv(tl.load(segment + 2) * tl.cdiv(tl.load(segment + 4), 32), GROUPS).to(tl.int32)


@triton.jit(do_not_specialize=["buffer", "segments_at", "count", "first_tensor"])
def decode(
    buffer: tl.int64,
    segments_at: tl.int64,
    count: tl.int32,
    tables,
    first_tensor: tl.int32,
    TARGET: tl.constexpr,
    BYTES: tl.constexpr,
    GROUPS: tl.constexpr,
):
    """Decodes the `count` segments of the table at `segments_at`, and scatters them into their caches.

    A few programs take the tiles in turn, so that the rest of the GPU stays with the model.
    """
    tile, number = tl.program_id(0), 0
    while number < count:
        segment = segments_at.to(tl.pointer_type(tl.int64)) + number * SEGMENT_FIELDS
        tensor, start = first_tensor + tl.load(segment), buffer + tl.load(segment + 7)
        kind, transform, tiles = tl.load(segment + 5), tl.load(segment + 6), _tiles_of(segment, GROUPS)
        kind = tl.where(kind < 0, tl.load(tables + tensor * PLACEMENT_FIELDS + 9), kind)
        first_row, first_value = tl.load(segment + 1).to(tl.int32), tl.load(segment + 3).to(tl.int32)
        while tile < tiles:
            group, row, value, has_row, mask, index = _tile(segment, tile, GROUPS)
            target = _in_cache(tables, tensor, first_row + row, first_value + value, has_row, BYTES)
            if TARGET == RAW or kind == TARGET:
                tl.store(target, tl.load(_elements(start, BYTES) + index, mask=mask), mask=mask)
            elif kind == PACKED:
                half = _unpack(start, (tl.load(segment + 2) * tl.load(segment + 4)).to(tl.int32), index, mask)
                if TARGET == BF16:
                    tl.store(target, half.to(tl.uint16), mask=mask)
                else:
                    tl.store(target, _narrow(half << 16, TARGET), mask=mask)
            elif kind <= BF16:
                tl.store(target, _narrow(_floats(start, index, mask, kind), TARGET), mask=mask)
            else:
                floats = _dequantize(start, group, tl.arange(0, 32)[None, :], has_row, kind)
                if transform > 0:
                    mean_count = tl.where(transform == CENTERED, tl.load(segment + 4), 0)
                    means = _elements(start, 2) - mean_count + value
                    mean = tl.load(means, mask=value < mean_count, other=0).to(tl.uint32) << 16
                    floats = _rotate(floats, GROUPS) + mean.to(tl.float32, bitcast=True)
                tl.store(target, _narrow(floats.to(tl.uint32, bitcast=True), TARGET), mask=mask)
            tile += tl.num_programs(0)
        tile -= tiles
        number += 1


@triton.jit(do_not_specialize=["buffer", "segments_at", "count"])
def gather(
    buffer: tl.int64,
    segments_at: tl.int64,
    count: tl.int32,
    tables,
    BYTES: tl.constexpr,
    GROUPS: tl.constexpr,
):
    """The other way, for segments that are whole rows in the caches' own dtype."""
    tile, number = tl.program_id(0), 0
    while number < count:
        segment = segments_at.to(tl.pointer_type(tl.int64)) + number * SEGMENT_FIELDS
        start, tiles = buffer + tl.load(segment + 7), _tiles_of(segment, GROUPS)
        while tile < tiles:
            _, row, value, has_row, mask, index = _tile(segment, tile, GROUPS)
            source = _in_cache(
                tables, tl.load(segment), tl.load(segment + 1).to(tl.int32) + row, value, has_row, BYTES
            )
            tl.store(_elements(start, BYTES) + index, tl.load(source, mask=mask), mask=mask)
            tile += tl.num_programs(0)
        tile -= tiles
        number += 1
