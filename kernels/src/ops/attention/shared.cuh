// What the three attention kernels share. They are compiled for HEAD dimensions, GROUP query heads per key head,
// WARPS warps, and STEP rows of the walked operand per round. In the forward pass a head's values have VALUE dimensions,
// of which a block takes SLICE.
//
// The query heads of a group lie side by side in a tile, so they share each tile of keys: packed row r is query
// r / GROUP with the group's head r % GROUP. Scores are kept in units of log 2.

constexpr int THREADS = WARPS * 32, OWNED = WARPS * 16;
using Owned = Tile<OWNED, HEAD>;
using Walked = Tile<STEP, HEAD>;

INLINE int key_head() { return blockIdx.x / (VALUE / SLICE); }

template <int WIDTH = HEAD, class T> INLINE T* packed_row(Rows<T> heads, int row) {
    return heads[row / GROUP] + (key_head() * GROUP + row % GROUP) * WIDTH;
}

// Starts to copy the packed rows from `first` into a tile.
template <int ROWS> INLINE void fetch_packed(Tile<ROWS, HEAD> tile, Rows<const bf16> heads, int first, int rows) {
    constexpr int APART = THREADS % tile.PIECES == 0 ? THREADS / tile.PIECES : 1;
    if constexpr (GROUP <= 8 && 8 % GROUP == 0 && APART % 8 == 0 && ROWS % APART == 0) {
        // A thread stays with one head, so its rows are evenly spaced.
        if (first + ROWS <= rows) {
            const int piece = threadIdx.x % tile.PIECES, row = threadIdx.x / tile.PIECES;
            const bf16* from = packed_row(heads, first + row) + piece * 8;
            const u32 to = shared_address(tile.offset(row, piece));
            UNROLL for (int base = 0; base < ROWS; base += APART, from += APART / GROUP * heads.stride)
                copy_async<16>(to + base * 128, from, true);
            return;
        }
    }
    tile.template fetch<THREADS>(rows - first, [&](int row) { return packed_row(heads, first + row); });
}

// The keys that the OWNED packed rows from `first` see, in rounds of STEP: all their contexts, then all their blocks.
struct KeyWalk {
    int start[2], end[2], context_rounds, rounds;
    int4 spans[2];

    INLINE KeyWalk(Rows<const int4> all_spans, int first, int rows) {
        start[0] = start[1] = 0x7fffffff;
        end[0] = end[1] = 0;
        for (int query = first / GROUP + lane_id(); query <= (min(first + OWNED, rows) - 1) / GROUP; query += 32) {
            const int4 span = all_spans.first[query];
            if (span.x < span.y) start[0] = min(start[0], span.x), end[0] = max(end[0], span.y);
            if (span.z < span.w) start[1] = min(start[1], span.z), end[1] = max(end[1], span.w);
        }
        UNROLL for (int i = 0; i < 2; i++) {
            end[i] = __reduce_max_sync(ALL_LANES, end[i]);
            start[i] = min(__reduce_min_sync(ALL_LANES, start[i]), end[i]);
            spans[i] = all_spans.first[min(first + warp_id() * 16 + lane_id() / 4 + 8 * i, rows - 1) / GROUP];
        }
        context_rounds = (end[0] - start[0] + STEP - 1) / STEP;
        rounds = context_rounds + (end[1] - start[1] + STEP - 1) / STEP;
    }

    INLINE int first_key(int round) const {
        return round < context_rounds ? start[0] + round * STEP : start[1] + (round - context_rounds) * STEP;
    }

    template <int COLS>
    INLINE void fetch(const Bulk& bulk, Tile<STEP, COLS> tile, Rows<const bf16> heads, const Map& map, int round,
                      int col = key_head() * HEAD) const {
        const int key = first_key(round), count = (round < context_rounds ? end[0] : end[1]) - key;
        bulk.fetch<THREADS>(tile, heads, map, key, col, count);
    }

    // Sets the scores of keys that a row does not see to minus infinity. Most rounds have none.
    INLINE void mask(float (&scores)[STEP / 2], int round) const {
        const bool context = round < context_rounds;
        int from[2], count[2];
        bool whole = true;
        UNROLL for (int i = 0; i < 2; i++) {
            from[i] = (context ? spans[i].x : spans[i].z) - first_key(round);
            count[i] = context ? spans[i].y - spans[i].x : spans[i].w - spans[i].z;
            whole &= from[i] <= 0 && from[i] + count[i] >= STEP;
        }
        if (__all_sync(ALL_LANES, whole)) return;
        UNROLL for (int i = 0; i < STEP / 2; i++)
            if ((u32)(column_of(i) - from[half_of(i)]) >= (u32)count[half_of(i)]) scores[i] = MINUS_INFINITY;
    }
};

// The first packed row of this block. Late queries see the most keys, so they start first.
INLINE int first_packed_row() { return (gridDim.y - 1 - blockIdx.y) * OWNED; }
