"""Split attention into work lists, longest first, so that one CUDA graph fits any lengths."""

import numpy as np
from numpy.typing import NDArray

from halolib.architectures.layers import AttentionKind
from halolib.architectures.shapes import ModelShape
from halolib.batching.jit import unchecked
from halolib.ops.tensors import MAX_DRAFTS

Ints = NDArray[np.int32]

# A piece is one split-KV work item: a decode's query and a range of its context. Its fields are
# token, row, first position, end position, its request's first piece and number of pieces.
PIECE_FIELDS = 6
# A tile is adjacent queries of a prefill chunk: first token, row, first position, token count.
TILE_FIELDS = 4

# Long contexts are split until the GPU has about this many programs, or, since merging more pieces
# costs more, twice as many where they would be longer than `_LONG_PIECE`.
_PROGRAMS, _LONG_PIECE = 512, 2048
_SHORTEST_PIECE = 256  # below this, merging the pieces costs more than splitting saves
_KEY_BLOCK = 64


def extra_pieces(kv_heads: int) -> int:
    """The most by which the pieces can outnumber the requests."""
    return 2 * max(1, _PROGRAMS // kv_heads)


def splits_finely(kind: AttentionKind, itemsize: int) -> bool:
    """Whether pieces may be shorter than usual. Float32 takes so long over one that this pays.

    Not in a window, where a draft could then see no key of its request's first piece.
    """
    return itemsize == 4 and not kind.window


def tile_queries(head_dim: int) -> int:
    """Tokens times the query heads that share a KV head. A tile's sums must fit the registers."""
    return 128 if head_dim <= 256 else 32


def tile_tokens(kind: AttentionKind) -> int:
    return tile_queries(kind.head_dim) // (kind.heads // kind.kv_heads)


def draft_tile_queries(head_dim: int, group: int, itemsize: int) -> int:
    """Likewise for a decode and its drafts. A larger tile leaves room for fewer programs an SM."""
    if itemsize == 4:  # tensor cores take float32 as two terms, both in shared memory
        most = 64 if head_dim <= 64 else 32 if head_dim <= 128 else 16
    else:
        most = 64 if head_dim <= 64 or (head_dim <= 128 and group > 4) else 32
    return min(most, 1 << (group * (MAX_DRAFTS + 1) - 1).bit_length())


def drafts_in_tile(kind: AttentionKind, itemsize: int) -> int:
    """The most drafts that fit a tile beside their row's own token."""
    group = kind.heads // kind.kv_heads
    tokens = draft_tile_queries(kind.head_dim, group, itemsize) // group
    return min(max(tokens - 1, 0), MAX_DRAFTS)


def tile_and_wave(shape: ModelShape, sms: int) -> list[int]:
    """The tokens of a prefill tile, and of a wave: an SM runs one tile of one KV head at a time.

    They are those of the layers that see furthest back, which decide a deep chunk's time.
    """
    kind = max(shape.attention_kinds, key=lambda kind: kind.window or shape.max_context)
    return [tile_tokens(kind), tile_tokens(kind) * max(sms // kind.kv_heads, 1)]


@unchecked
def list_pieces(
    firsts: Ints, rows: Ints, starts: Ints, counts: Ints, extra: int, fine: bool, window: int,
    out: Ints,
) -> int:  # fmt: skip
    """Write the pieces of the requests that have one token in the batch; return their number."""
    decodes = np.flatnonzero(counts == 1)
    contexts = np.minimum(starts[decodes] + 1, window)
    least = -(-contexts.sum() // extra)
    longest = max(least, min(2 * least, _LONG_PIECE))
    shortest = _SHORTEST_PIECE
    if fine:  # A piece then takes about as long as merging them all.
        shortest = min(max(int(4 * contexts.sum() ** 0.5), _KEY_BLOCK), shortest)
    # With no leeway, a few pieces too many would take a second wave, in which most SMs idle.
    longest = max(shortest, longest + longest // 8)
    listed = 0
    for i in decodes[np.argsort(-contexts)]:
        context = min(starts[i] + 1, window)
        begin = starts[i] + 1 - context
        cuts = -(-context // longest)
        length = -(-context // (cuts * _KEY_BLOCK)) * _KEY_BLOCK
        splits = -(-context // length)
        for n in range(splits):
            piece = out[listed + n]
            piece[0], piece[1] = firsts[i], rows[i]
            piece[2], piece[3] = begin + n * length, begin + min(context, (n + 1) * length)
            piece[4], piece[5] = listed, splits
        listed += splits
    return listed


@unchecked
def extend_pieces(pieces: Ints, drafts_after: Ints) -> None:
    """Give each decode's last piece the keys of its drafts; `drafts_after` counts them by token.

    Its pieces then meet at multiples of a block, which they may not in a window. A query's own
    position masks the keys, and that would not hide the rest of a block in which a piece ends.
    """
    for index, piece in enumerate(pieces):
        if index > piece[4]:
            piece[2] -= piece[2] % _KEY_BLOCK
        if index < piece[4] + piece[5] - 1:
            piece[3] -= piece[3] % _KEY_BLOCK
        else:
            piece[3] += drafts_after[piece[0]]


@unchecked
def list_tiles(firsts: Ints, rows: Ints, starts: Ints, counts: Ints, size: int, out: Ints) -> int:
    """Write the tiles of the requests that have more tokens in the batch; return their number."""
    listed = 0
    for i in np.flatnonzero(counts > 1):
        for done in range(0, counts[i], size):
            out[listed, 0] = firsts[i] + done
            out[listed, 1] = rows[i]
            out[listed, 2] = starts[i] + done
            out[listed, 3] = min(size, counts[i] - done)
            listed += 1
    out[:listed] = out[np.argsort(-out[:listed, 2])]
    return listed
