"""A Triton kernel: attention for chains of tokens whose ancestors lie anywhere in one pool.

A tile is (first row, rows, path, depth): some consecutive tokens of one chain, where its list of
pool slots starts in `slots` (root first, the tile's own tokens last), and its first token's depth.
A step of generation is a tile of one row. Nothing is gathered, and there is no mask in memory.
"""

import torch
import triton
import triton.language as tl

NO_WINDOW = 2**30

_QUERY_BYTES = 32 << 10
"""For a tile's queries: half of the shared memory of the smallest card."""

_TOO_LARGE: set[tuple[object, ...]] = set()
"""The cards and sizes whose shared memory holds only one stage of 16 keys."""


@triton.jit
def _attend(  # type: ignore[no-untyped-def]
    queries, keys, values, out, slots, tiles, sinks, scale, window, cap, q_row, q_head,
    KV_HEADS: tl.constexpr, SHARE: tl.constexpr, D: tl.constexpr, DV: tl.constexpr,
    PAD: tl.constexpr, PAD_V: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    CAPPED: tl.constexpr, SINKS: tl.constexpr,
):  # fmt: skip
    tile, kv_head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    first, count = tl.load(tile), tl.load(tile + 1)
    path, depth = tl.load(tile + 2), tl.load(tile + 3)
    # The heads that share keys become extra rows, so each key is loaded once.
    token, head = tl.arange(0, ROWS) // SHARE, kv_head * SHARE + tl.arange(0, ROWS) % SHARE
    live, row, at = (token < count)[:, None], (first + token).to(tl.int64), (depth + token)[:, None]
    d, dv = tl.arange(0, PAD)[None, :], tl.arange(0, PAD_V)[None, :]
    q = tl.load(queries + (row * q_row + head * q_head)[:, None] + d, live & (d < D), 0.0)

    top, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if SINKS:
        top, total = tl.load(sinks + head).to(tl.float32), total + 1
    mixed = tl.zeros([ROWS, PAD_V], tl.float32)
    for start in range(tl.maximum(depth - window + 1, 0) // KEYS * KEYS, depth + count, KEYS):
        j = start + tl.arange(0, KEYS)
        real = j < depth + count
        place = (tl.load(slots + path + j, real, 0).to(tl.int64) * KV_HEADS + kv_head)[:, None]
        k = tl.load(keys + place * D + d, real[:, None] & (d < D), 0.0)
        v = tl.load(values + place * DV + dv, real[:, None] & (dv < DV), 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if CAPPED:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
        back = at - j[None, :]
        scores = tl.where((back >= 0) & (back < window), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * kept + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * kept[:, None], input_precision="ieee")
        top = new_top
    where = out + ((row * KV_HEADS * SHARE + head) * DV)[:, None] + dv
    tl.store(where, (mixed / total[:, None]).to(out.dtype.element_ty), live & (dv < DV))


def attend(
    q: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: torch.Tensor,
    tiles: torch.Tensor,
    rows: int,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """`q` is (token, head, d) and the pools are (slot, kv head, d). `rows` is a power of two, at
    least 16, and a tile has at most `rows // (heads // kv heads)` tokens."""
    (tokens, heads, d), (_, kv_heads, dv) = q.shape, values.shape
    out = q.new_empty(tokens, heads, dv)
    pad, pad_v = (max(16, triton.next_power_of_2(n)) for n in (d, dv))
    usual = (32 if pad * q.element_size() > 256 else 64), 2

    def launch(keys_at_once: int, stages: int) -> None:
        _attend[len(tiles), kv_heads](
            q, keys, values, out, slots, tiles, q if sinks is None else sinks,
            scale, window or NO_WINDOW, cap or 1.0, q.stride(0), q.stride(1),
            KV_HEADS=kv_heads, SHARE=heads // kv_heads, D=d, DV=dv, PAD=pad, PAD_V=pad_v,
            ROWS=rows, KEYS=keys_at_once, CAPPED=cap is not None, SINKS=sinks is not None,
            num_warps=8 if rows > 64 else 4, num_stages=stages,
        )  # fmt: skip

    case = q.device, q.dtype, pad, pad_v, rows
    if case not in _TOO_LARGE:
        try:
            launch(*usual)
        except triton.OutOfResources:
            _TOO_LARGE.add(case)
    if case in _TOO_LARGE:
        launch(16, 1)
    return out


def tile_rows(q: torch.Tensor, share: int, prefill: bool) -> int:
    """Queries in a tile: many for a prompt, unless wide heads would overflow shared memory."""
    head_bytes = triton.next_power_of_2(q.shape[2]) * q.element_size()
    usual = min(64, _QUERY_BYTES // head_bytes) if prefill else 16
    return max(16, usual, triton.next_power_of_2(share))
