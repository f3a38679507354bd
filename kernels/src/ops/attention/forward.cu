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

    float result[SLICE / 2] = {}, scores[STEP / 2], top[2] = {-1e30f, -1e30f}, sum[2] = {}, shrink[2];
    u32 probabilities[STEP / 4];
    scale *= LOG2_E;
    auto prefetch = [&](int round) {
        if (round + 1 < walk.rounds) walk.fetch(bulk, k_tile(round + 1), k, k_map, round + 1);
        walk.fetch(bulk, v_tile(round), v, v_map, round, blockIdx.x * SLICE);
        commit_copies(), bulk.commit();
    };
    auto exponentiate = [&](int round) {
        walk.mask(scores, walk.spans, round);
        float here[2] = {MINUS_INFINITY, MINUS_INFINITY};
        UNROLL for (int i = 0; i < STEP / 2; i++) here[half_of(i)] = fmaxf(here[half_of(i)], scores[i]);
        UNROLL for (int h = 0; h < 2; h++) {
            const float higher = fmaxf(top[h], lanes_max<4>(here[h]) * scale);
            shrink[h] = fast_exp2(top[h] - higher);
            top[h] = higher;
            sum[h] *= shrink[h];
        }
        UNROLL for (int i = 0; i < STEP / 2; i++) {
            scores[i] = fast_exp2(scores[i] * scale - top[half_of(i)]);
            sum[half_of(i)] += scores[i];
        }
    };

    bulk.await(), await_copies<0>();
    times_transposed(scores, q_tile, k_tile(0));
    prefetch(0);
    await_products<0>(scores);
    exponentiate(0);
    pack_all(probabilities, scores);
    for (int round = 1; round < walk.rounds; round++) {
        bulk.await(), await_copies<0>();
        if (!WGMMA) prefetch(round);
        times_transposed(scores, q_tile, k_tile(round));
        add_times(result, probabilities, v_tile(round - 1));
        if (WGMMA) prefetch(round);
        await_products<1>(scores);
        exponentiate(round);
        await_products<0>(result);
        UNROLL for (int i = 0; i < SLICE / 2; i++) result[i] *= shrink[half_of(i)];
        pack_all(probabilities, scores);
    }
    bulk.await(), await_copies<0>();
    add_times(result, probabilities, v_tile(walk.rounds - 1));
    await_products<0>(result);

    UNROLL for (int h = 0; h < 2; h++)
        sum[h] = end_softmax(top[h], sum[h], first + warp_id() * 16 + lane_id() / 4 + 8 * h, rows, key_head(), sinks, logsumexps);
    UNROLL for (int i = 0; i < SLICE / 2; i++) result[i] *= sum[half_of(i)];
    Tile<OWNED, SLICE>{0}.drain(result, [&](int row, int col, uint4 raw) {
        if (first + row < rows) store_gated(out, gate, first + row, key_head(), blockIdx.x % (VALUE / SLICE) * SLICE + col, raw);
    });
}
