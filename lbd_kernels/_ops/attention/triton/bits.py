"""The dropout's mask, drawn as packed bits so that no loop of products has to run Philox.

``reference.attention_uniforms`` specifies the noise. A head's mask is held twice: as words of 32
keys, ``[keys / 64, queries, 2]``, and then as words of 32 queries, ``[queries / 64, keys, 2]``.
Within a word, the eight entries that one thread holds of a product's result fill one byte.
"""

import triton
import triton.language as tl

from lbd_kernels._ops.attention import form
from lbd_kernels._ops.attention.triton.cells import is_hidden
from lbd_kernels._ops.attention.triton.parts import head_of
from lbd_kernels._runtime.triton.noise import load_keep, load_key, philox_of

_BLOCK = tl.constexpr(form.BLOCK)
# As the plain form in `drop`. LLVM may turn that into vectors of bits, for three more instructions
# on each entry.
_SELECT = tl.constexpr(
    "{ .reg .b32 t; .reg .pred p; and.b32 t, $2, $3; setp.ne.b32 p, t, 0; "
    "selp.f32 $0, $1, 0f00000000, p; }"
)
SIZES = ["first_head", "heads", "group", "queries", "keys", "query_shift", "key_shift"]


@triton.jit
def padded(length: tl.tensor) -> tl.tensor:
    return (length + (_BLOCK - 1)) // _BLOCK * _BLOCK


@triton.jit
def words_of_head(
    bits: tl.tensor, head: tl.tensor, queries: tl.tensor, keys: tl.tensor, SECOND: tl.constexpr
) -> tl.tensor:
    """`head` counts from the launch's first."""
    return bits + (2 * head + SECOND).to(tl.int64) * (padded(queries) * (padded(keys) // 32))


@triton.jit
def drop(
    x: tl.tensor,
    words: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    ASSEMBLY: tl.constexpr,
) -> tl.tensor:
    """Return a tile, whose columns start at `first`, with zeros for the dropped entries.

    Each register's column is known but for the thread's own offset. So the choice among the words
    folds away, and one shift leaves each entry's bit at a fixed place.
    """
    COLUMNS: tl.constexpr = x.shape[1]
    column, at = tl.arange(0, COLUMNS)[None, :], (first >> 6) * padded(rows) + row
    if COLUMNS <= 32:
        word = tl.load(words + (2 * at + (first >> 5 & 1)))[:, None]
        if COLUMNS == 16:
            word >>= first >> 2 & 4
    else:
        word = tl.zeros((1, 1), tl.int32)
        for i in tl.static_range(COLUMNS // 64):
            pair = tl.load(words.to(tl.pointer_type(tl.int64)) + (at + i * padded(rows)))[:, None]
            word = tl.where(column >> 5 == 2 * i, pair.to(tl.int32), word)
            word = tl.where(column >> 5 == 2 * i + 1, (pair >> 32).to(tl.int32), word)
    word, bit = word >> (column % 8 // 2 * 8), 1 << (column % 32 // 8 * 2 + column % 2)
    if ASSEMBLY:
        return tl.inline_asm_elementwise(_SELECT, "=f,f,r,r", [x, word, bit], tl.float32, True, 1)
    else:
        # Given a constant zero, LLVM would select after it has packed the floats, and unpack them.
        return tl.where(word & bit != 0, x, (rows >> 31).to(tl.float32))


@triton.jit
def _compare(below: tl.tensor, word: tl.tensor, level: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Take one more bit of 32 numbers, and return which are below the level so far."""
    if STEP == 0:
        return (((word & 511).to(tl.int32) - (level & 511)) >> 31).to(tl.uint32)
    else:
        is_set = (0 - (level >> (8 + STEP) & 1)).to(tl.uint32)
        clear = word ^ tl.full((), 0xFFFFFFFF, tl.uint32)
        return (below & clear) | (is_set & (below | clear))


@triton.jit
def _exchange(a: tl.tensor, b: tl.tensor, SHIFT: tl.constexpr, LOW: tl.constexpr) -> tl.tuple:
    """A step of a transposition: swap the high bits of each field of a for the low ones of b."""
    low = tl.full((), LOW, tl.uint32)
    return (a & low) | (b << SHIFT & low << SHIFT), (a >> SHIFT & low) | (b & low << SHIFT)


@triton.jit
def _exchange_across(
    x: tl.tensor, DISTANCE: tl.constexpr, SHIFT: tl.constexpr, LOW: tl.constexpr
) -> tl.tensor:
    """The same between threads that are DISTANCE apart."""
    pairs = tl.reshape(x, (_BLOCK // (2 * DISTANCE), 2, DISTANCE))
    other = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, (_BLOCK,))
    low, leads = tl.full((), LOW, tl.uint32), (tl.arange(0, _BLOCK) & DISTANCE) == 0
    stays = tl.where(leads, low, low << SHIFT)
    moved = tl.where(leads, other << SHIFT, other >> SHIFT)
    return moved ^ ((moved ^ x) & stays)


@triton.jit
def _store(
    words: tl.tensor, run: tl.tensor, row: tl.tensor, rows: tl.tensor, four: tl.tuple
) -> None:
    """Write the words of one run of 32 columns, for four rows from `row` on."""
    words += ((run >> 1) * padded(rows) + row) * 2 + (run & 1)
    for i in tl.static_range(4):
        tl.store(words + 2 * i, four[i].to(tl.int32))


@triton.jit(do_not_specialize=["key", "device_key", "rate", *SIZES])
def draw_kernel(
    bits: tl.tensor,
    survey: tl.tensor,
    key: tl.int64,
    device_key: tl.tensor,
    rate: tl.tensor,
    boundaries: tl.tensor,
    survey_strides: tl.tuple,
    first_head: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    query_shift: tl.int32,
    key_shift: tl.int32,
    CAUSAL: tl.constexpr,
) -> None:
    """A program draws one block of one head, unless it is hidden. A thread draws four words."""
    first_key, first_query = tl.program_id(0) * _BLOCK, tl.program_id(1) * _BLOCK
    head = first_head + tl.program_id(2)
    record = None
    if survey is not None:
        record = head_of(survey, survey_strides, head // heads, head % heads, 1)[0]
    if is_hidden(record, first_query, first_key, queries, query_shift, key_shift, CAUSAL):
        return

    thread = tl.arange(0, _BLOCK)
    run, quad = first_query // 32 + thread // 32, first_key // 4 + thread % 32
    counter = ((run * ((keys + 15) >> 4) + (quad >> 2)) * 32 + (quad & 3)).to(tl.uint32)
    seed = load_key(key, device_key)
    level = (load_keep(rate, boundaries, 0, False)[0] * 65536.0).to(tl.int32)
    a, b, c, d = counter, counter, counter, counter
    for STEP in tl.static_range(8):
        w0, w1, w2, w3 = philox_of(seed, counter + 4 * STEP, head.to(tl.uint32))
        a, b = _compare(a, w0, level, STEP), _compare(b, w1, level, STEP)
        c, d = _compare(c, w2, level, STEP), _compare(d, w3, level, STEP)
    by_key = words_of_head(bits, tl.program_id(2), queries, keys, 1)
    _store(by_key, run, quad * 4, keys, (a, b, c, d))

    # Each bit of a key's number changes places with one of a query's.
    a, b = _exchange(a, b, 1, 0x55555555)
    c, d = _exchange(c, d, 1, 0x55555555)
    a, c = _exchange(a, c, 8, 0x00FF00FF)
    b, d = _exchange(b, d, 8, 0x00FF00FF)
    words, turned = (a, b, c, d), ()
    for i in tl.static_range(4):
        word = _exchange_across(words[i], 1, 16, 0x0000FFFF)
        word = _exchange_across(word, 2, 2, 0x33333333)
        turned += (_exchange_across(word, 4, 4, 0x0F0F0F0F),)
    by_query = words_of_head(bits, tl.program_id(2), queries, keys, 0)
    _store(by_query, quad >> 3, run * 32 + thread % 8 * 4, queries, turned)
