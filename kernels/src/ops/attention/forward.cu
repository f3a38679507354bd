// Softmax attention with a running maximum. Each round multiplies the round before's probabilities by their values
// while it takes the exponentials of its own scores.
extern "C" __global__ void __launch_bounds__(THREADS)
attend(Rows<const bf16> q, Rows<const bf16> k, Rows<const bf16> v, Rows<const int4> spans, i64 queries, float scale,
       MAP k_map, MAP v_map, Rows<const bf16> gate, Rows<const float> sinks, Rows<bf16> out, Rows<float> logsumexps) {
    const int rows = queries * GROUP, first = first_packed_row();
    const Owned q_tile{0};
    auto k_tile = [](int round) { return Walked{Owned::BYTES + round % 2 * Walked::BYTES}; };
    using Values = Tile<STEP, SLICE>;
    auto v_tile = [](int round) { return Values{Owned::BYTES + 2 * Walked::BYTES + round % 2 * Values::BYTES}; };
    fetch_packed(q_tile, q, first, rows);
    Bulk bulk;
    const KeyWalk walk(spans, first, rows);
    walk.fetch(bulk, k_tile(0), k, k_map, 0);
    commit_copies(), bulk.commit();

    float result[BANDS][SLICE / 2] = {}, scores[BANDS][STEP / 2], top[BANDS][2], sum[BANDS][2] = {};
    u32 probabilities[BANDS][STEP / 4];
    EACH_BAND(b) top[b][0] = top[b][1] = -1e30f;
    auto prefetch = [&](int round) {
        if (round + 1 < walk.rounds) walk.fetch(bulk, k_tile(round + 1), k, k_map, round + 1);
        walk.fetch(bulk, v_tile(round), v, v_map, round, blockIdx.x * SLICE);
        commit_copies(), bulk.commit();
    };
    auto softmax = [&](int round) {
        EACH_BAND(b) {
            float shrink[2];
            walk.mask(scores[b], walk.spans[b], round);
            const bool has_risen = exponentiate(scores[b], scale * LOG2_E, top[b], sum[b], shrink);
            await_products<0>(result[b]);
            if (has_risen) UNROLL for (int i = 0; i < SLICE / 2; i++) result[b][i] *= shrink[half_of(i)];
            pack_all(probabilities[b], scores[b]);
        }
    };

    bulk.await(), await_copies<0>();
    times_transposed(scores, q_tile, k_tile(0));
    prefetch(0);
    await_products<0>(scores[0]);
    softmax(0);
    for (int round = 1; round < walk.rounds; round++) {
        bulk.await(), await_copies<0>();
        // Products by mma.sync overlap nothing, and in this order take the fewest registers.
        if (!WGMMA) prefetch(round), add_times(result, probabilities, v_tile(round - 1));
        times_transposed(scores, q_tile, k_tile(round));
        if (WGMMA) add_times(result, probabilities, v_tile(round - 1)), prefetch(round);
        await_products<1>(scores[0]);
        softmax(round);
    }
    bulk.await(), await_copies<0>();
    add_times(result, probabilities, v_tile(walk.rounds - 1));
    await_products<0>(result[0]);

    EACH_BAND(b) {
        const int row = first + b * BAND + warp_id() * 16 + lane_id() / 4;
        UNROLL for (int h = 0; h < 2; h++) sum[b][h] = end_softmax(top[b][h], sum[b][h], row + 8 * h, rows, key_head(), sinks, logsumexps);
        UNROLL for (int i = 0; i < SLICE / 2; i++) result[b][i] *= sum[b][half_of(i)];
    }
    drain_bands<SLICE>(result, [&](int row, int col, uint4 raw) {
        if (first + row < rows) store_gated(out, gate, first + row, key_head(), blockIdx.x % (VALUE / SLICE) * SLICE + col, raw);
    });
}
