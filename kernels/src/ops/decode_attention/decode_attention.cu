// One warp takes 16 packed rows of a run (row r is its token r / GROUP with the group's head r % GROUP) through every
// `splits`-th round of STEP keys. Rounds count from the row's position 0, and one that a query does not see adds
// exactly nothing, so a token's result is the same bits whatever else is in its run.
// Keys have HEAD dimensions and values VALUE, of which a warp takes SLICE.
constexpr int SLICES = VALUE / SLICE;
using Keys = Tile<STEP, HEAD>;
using Values = Tile<STEP, SLICE>;

extern "C" __global__ void __launch_bounds__(32)
attend(Rows<const bf16> q, Rows<const bf16> k, Rows<const bf16> v, Rows<const int> runs, i64 tiles, i64 splits, i64 window,
       i64 causal, float scale, Rows<float> partials, Rows<const bf16> gate, Rows<const float> sinks, Rows<bf16> out) {
    const Run run = run_at(runs, blockIdx.y / tiles);
    const int first = blockIdx.y % tiles * 16, rows = run.count * GROUP, slice = blockIdx.x % SLICES * SLICE;
    const int head = blockIdx.x / SLICES / splits, split = blockIdx.x / SLICES % splits;
    if (first >= rows) return;
    auto start_of = [&](int row) { return max(0, run.position + row / GROUP + 1 - (int)window); };
    auto end_of = [&](int row) { return run.position + (causal ? row / GROUP + 1 : run.count); };
    const int end = end_of(min(first + 15, rows - 1)), lowest = start_of(first) / STEP;
    const Tile<16, HEAD> q_tile{0};
    auto k_tile = [&](int round) { return Keys{q_tile.BYTES + round % 2 * (Keys::BYTES + Values::BYTES)}; };
    auto v_tile = [&](int round) { return Values{k_tile(round).start + Keys::BYTES}; };
    auto prefetch = [&](int round, int key) {
        if (key < end) {
            k_tile(round).fetch<32>(end - key, k[run.base + key] + head * HEAD, k.stride);
            v_tile(round).fetch<32>(end - key, v[run.base + key] + head * VALUE + slice, v.stride);
        }
        commit_copies();
    };
    q_tile.fetch<32>(rows - first, [&](int row) {
        return q[run.first + (first + row) / GROUP] + (head * GROUP + (first + row) % GROUP) * HEAD;
    });
    int key = (lowest + (split + splits - lowest % splits) % splits) * STEP;
    prefetch(0, key);

    float result[SLICE / 2] = {}, scores[STEP / 2], top[2] = {-1e30f, -1e30f}, sum[2] = {};
    int from[2], until[2];
    UNROLL for (int h = 0; h < 2; h++) {
        const int row = min(first + lane_id() / 4 + 8 * h, rows - 1);
        from[h] = start_of(row), until[h] = end_of(row);
    }
    for (int round = 0; key < end; round++, key += splits * STEP) {
        __syncwarp();
        prefetch(round + 1, key + splits * STEP);
        await_copies<1>();
        times_transposed(scores, q_tile, k_tile(round));
        float here[2] = {MINUS_INFINITY, MINUS_INFINITY}, shrink[2];
        UNROLL for (int i = 0; i < STEP / 2; i++) {
            const int seen = key + column_of(i);
            scores[i] = seen >= from[half_of(i)] && seen < until[half_of(i)] ? scores[i] * (scale * LOG2_E) : MINUS_INFINITY;
            here[half_of(i)] = fmaxf(here[half_of(i)], scores[i]);
        }
        UNROLL for (int h = 0; h < 2; h++) {
            const float higher = fmaxf(top[h], lanes_max<4>(here[h]));
            shrink[h] = fast_exp2(top[h] - higher);
            top[h] = higher;
            sum[h] *= shrink[h];
        }
        UNROLL for (int i = 0; i < STEP / 2; i++) sum[half_of(i)] += scores[i] = fast_exp2(scores[i] - top[half_of(i)]);
        UNROLL for (int i = 0; i < SLICE / 2; i++) result[i] *= shrink[half_of(i)];
        u32 probabilities[STEP / 4];
        pack_all(probabilities, scores);
        add_times(result, probabilities, v_tile(round));
    }
    await_copies<0>();

    UNROLL for (int h = 0; h < 2; h++) {
        const int row = first + lane_id() / 4 + 8 * h;
        sum[h] = lanes_sum<4>(sum[h]);
        if (row >= rows) continue;
        const HeadResult to(partials, gate, sinks, out, run.first + row / GROUP, head * GROUP + row % GROUP, split, splits,
                            top[h], sum[h], slice == 0 && lane_id() % 4 == 0);
        UNROLL for (int i = 2 * h; i < SLICE / 2; i += 4) to.put(slice + column_of(i), result[i], result[i + 1]);
    }
}
