// What the kernels of the forward pass share. They are compiled for HEAD dimensions, GROUP query heads per key head,
// WARPS warps with BANDS bands of 16 rows each, and STEP keys per round. A head's values have VALUE dimensions, of which
// a block takes SLICE.
//
// The query heads of a group lie side by side in a tile, so they share each tile of keys: packed row r is query
// r / GROUP with the group's head r % GROUP. Scores are kept in units of log 2.

constexpr int THREADS = WARPS * 32, BAND = WARPS * 16, OWNED = BANDS * BAND;
using Owned = Tile<OWNED, HEAD>;
using Walked = Tile<STEP, HEAD>;
// The running maximum follows only once it is this far behind, so most rounds rescale nothing.
constexpr float SLACK = 8.f;
#define EACH_BAND(b) UNROLL for (int b = 0; b < BANDS; b++)

INLINE int key_head() { return blockIdx.x / (VALUE / SLICE); }

template <int WIDTH = HEAD, class T> INLINE T* packed_row(Rows<T> heads, u32 row, int head = key_head()) {
    return heads[row / GROUP] + (head * GROUP + row % GROUP) * WIDTH;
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

// The spans of a lane's two rows, in the band from `first`.
INLINE void read_spans(int4 (&spans)[2], Rows<const int4> all_spans, int first, int rows) {
    UNROLL for (int i = 0; i < 2; i++)
        spans[i] = all_spans.first[min(first + warp_id() * 16 + lane_id() / 4 + 8 * i, rows - 1) / GROUP];
}

// The keys that OWNED packed rows see, in rounds of STEP: all their contexts, then all their blocks.
struct KeyRounds {
    int start[2], end[2], context_rounds, rounds;

    // A warp finds them for the rows from `first`. Rounds start at multiples of ALIGNED.
    template <int ALIGNED = 1> INLINE static KeyRounds of(Rows<const int4> all_spans, int first, int rows) {
        int start[2] = {0x7fffffff, 0x7fffffff}, end[2] = {}, rounds[2];
        for (int query = first / GROUP + lane_id(); query <= (min(first + OWNED, rows) - 1) / GROUP; query += 32) {
            const int4 span = all_spans.first[query];
            if (span.x < span.y) start[0] = min(start[0], span.x), end[0] = max(end[0], span.y);
            if (span.z < span.w) start[1] = min(start[1], span.z), end[1] = max(end[1], span.w);
        }
        UNROLL for (int i = 0; i < 2; i++) {
            end[i] = __reduce_max_sync(ALL_LANES, end[i]);
            start[i] = min(__reduce_min_sync(ALL_LANES, start[i]), end[i]) & -ALIGNED;
            rounds[i] = (end[i] - start[i] + STEP - 1) / STEP;
        }
        return {{start[0], start[1]}, {end[0], end[1]}, rounds[0], rounds[0] + rounds[1]};
    }

    INLINE int first_key(int round) const {
        return round < context_rounds ? start[0] + round * STEP : start[1] + (round - context_rounds) * STEP;
    }

    INLINE int keys_left(int round) const { return (round < context_rounds ? end[0] : end[1]) - first_key(round); }

    // The range of rounds whose keys all of those rows see.
    INLINE int2 unmasked(Rows<const int4> all_spans, int first, int rows) const {
        int from = 0, to = 0x7fffffff;
        for (int query = first / GROUP + lane_id(); query <= (min(first + OWNED, rows) - 1) / GROUP; query += 32)
            from = max(from, all_spans.first[query].x), to = min(to, all_spans.first[query].y);
        from = __reduce_max_sync(ALL_LANES, from), to = __reduce_min_sync(ALL_LANES, to);
        return make_int2((from - start[0] + STEP - 1) / STEP, min((to - start[0]) / STEP, context_rounds));
    }

    // Sets the scores of keys that a row does not see to minus infinity, for a round's keys from `skipped` on.
    template <int N> INLINE void mask(float (&scores)[N], const int4 (&spans)[2], int round, int skipped = 0) const {
        const bool context = round < context_rounds;
        int from[2], count[2];
        bool whole = true;
        UNROLL for (int i = 0; i < 2; i++) {
            from[i] = (context ? spans[i].x : spans[i].z) - first_key(round) - skipped;
            count[i] = context ? spans[i].y - spans[i].x : spans[i].w - spans[i].z;
            whole &= from[i] <= 0 && from[i] + count[i] >= 2 * N;
        }
        if (__all_sync(ALL_LANES, whole)) return;
        UNROLL for (int i = 0; i < N; i++)
            if ((u32)(column_of(i) - from[half_of(i)]) >= (u32)count[half_of(i)]) scores[i] = MINUS_INFINITY;
    }
};

// Finds the greatest of a lane's scores in each of its rows, and says whether the running maximum must follow one.
template <int N> INLINE bool exceeds(const float (&scores)[N], float scale, const float (&top)[2], float (&here)[2]) {
    here[0] = scores[0], here[1] = scores[2];
    UNROLL for (int i = 1; i < N; i++) here[half_of(i)] = fmaxf(here[half_of(i)], scores[i]);
    return here[0] * scale > top[0] + SLACK || here[1] * scale > top[1] + SLACK;
}

// A warp lets it follow. What was summed with earlier exponentials is then to be multiplied by `shrink`.
INLINE void raise(const float (&here)[2], float scale, float (&top)[2], float (&sum)[2], float (&shrink)[2]) {
    UNROLL for (int h = 0; h < 2; h++) {
        const float higher = fmaxf(top[h], lanes_max<4>(here[h]) * scale);
        shrink[h] = fast_exp2(top[h] - higher);
        top[h] = higher;
        sum[h] *= shrink[h];
    }
}

// Replaces scores by their exponentials, and adds those to `sum`.
template <int COUNT> INLINE void exponentiate(float* scores, float scale, const float (&top)[2], float (&sum)[2]) {
    UNROLL for (int i = 0; i < COUNT; i++) {
        scores[i] = fast_exp2(scores[i] * scale - top[half_of(i)]);
        sum[half_of(i)] += scores[i];
    }
}

// All three for a band. Returns whether the running maximum has risen.
INLINE bool softmax_round(float (&scores)[STEP / 2], float scale, float (&top)[2], float (&sum)[2], float (&shrink)[2]) {
    float here[2];
    const bool has_risen = __any_sync(ALL_LANES, exceeds(scores, scale, top, here));
    if (has_risen) raise(here, scale, top, sum, shrink);
    exponentiate<STEP / 2>(scores, scale, top, sum);
    return has_risen;
}

// Ends a packed row's softmax from a lane's share of its sum, and returns what its result is to be multiplied by.
INLINE float end_softmax(float top, float sum, int row, int rows, int head, Rows<const float> sinks, Rows<float> logsumexps) {
    sum = lanes_sum<4>(sum);
    if (sinks) sum += fast_exp2(sinks.first[head * GROUP + row % GROUP] * LOG2_E - top);
    if (logsumexps && row < rows && lane_id() % 4 == 0) logsumexps[head][row] = top + log2f(sum);
    return 1.f / sum;
}

// Stores eight values of a packed row's result, times the sigmoid of their gate if there is one.
INLINE void store_gated(Rows<bf16> out, Rows<const bf16> gate, int row, int head, int col, uint4 raw) {
    bf16* to = packed_row<VALUE>(out, row, head) + col;
    if (gate) {
        Eight gated = unpack(__ldg((const uint4*)(packed_row<VALUE>(gate, row, head) + col))), value = unpack(raw);
        EACH(i) gated[i] = value[i] * sigmoid(gated[i]);
        store(to, gated);
    } else {
        *(uint4*)to = raw;
    }
}

// Ends a block's softmax, and stores its results by way of its tile of queries.
INLINE void finish(float (&result)[BANDS][SLICE / 2], const float (&top)[BANDS][2], float (&sum)[BANDS][2], int first, int rows,
                   Rows<const bf16> gate, Rows<const float> sinks, Rows<bf16> out, Rows<float> logsumexps) {
    EACH_BAND(b) {
        const int band = first + b * BAND, own = band + warp_id() * 16 + lane_id() / 4;
        UNROLL for (int h = 0; h < 2; h++) sum[b][h] = end_softmax(top[b][h], sum[b][h], own + 8 * h, rows, key_head(), sinks, logsumexps);
        UNROLL for (int i = 0; i < SLICE / 2; i++) result[b][i] *= sum[b][half_of(i)];
        Tile<OWNED, SLICE>{b * BAND * 128}.drain(result[b], [&](int row, int col, uint4 raw) {
            if (band + row < rows) store_gated(out, gate, band + row, key_head(), blockIdx.x % (VALUE / SLICE) * SLICE + col, raw);
        });
    }
}

// The first packed row of this block. Late queries see the most keys, so they start first.
INLINE int first_packed_row() { return (gridDim.y - 1 - blockIdx.y) * OWNED; }
