// The forward pass by wgmma, with a block for each tile of queries. Each round multiplies the round before's
// probabilities by their values while it takes the exponentials of its own scores.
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
    const KeyRounds walk = KeyRounds::of(spans, first, rows);
    int4 own[2];
    read_spans(own, spans, first, rows);
    bulk.fetch(k_tile(0), k_map, walk.first_key(0), key_head() * HEAD);
    commit_copies(), bulk.commit();

    float result[1][SLICE / 2] = {}, scores[STEP / 2], top[1][2] = {-1e30f, -1e30f}, sum[1][2] = {};
    u32 probabilities[STEP / 4];
    auto prefetch = [&](int round) {
        if (round + 1 < walk.rounds) bulk.fetch(k_tile(round + 1), k_map, walk.first_key(round + 1), key_head() * HEAD);
        bulk.fetch(v_tile(round), v_map, walk.first_key(round), blockIdx.x * SLICE);
        bulk.commit();
    };
    auto take_softmax = [&](int round) {
        float shrink[2];
        walk.mask(scores, own, round);
        const bool has_risen = softmax_round(scores, scale * LOG2_E, top[0], sum[0], shrink);
        await_products<0>(result[0]);
        if (has_risen) UNROLL for (int i = 0; i < SLICE / 2; i++) result[0][i] *= shrink[half_of(i)];
        pack_all(probabilities, scores);
    };

    bulk.await(), await_copies<0>();
    times_transposed(scores, q_tile, k_tile(0));
    prefetch(0);
    await_products<0>(scores);
    take_softmax(0);
    for (int round = 1; round < walk.rounds; round++) {
        bulk.await(), await_copies<0>();
        times_transposed(scores, q_tile, k_tile(round));
        add_times(result[0], probabilities, v_tile(round - 1)), prefetch(round);
        await_products<1>(scores);
        take_softmax(round);
    }
    bulk.await(), await_copies<0>();
    add_times(result[0], probabilities, v_tile(walk.rounds - 1));
    await_products<0>(result[0]);
    finish(result, top, sum, first, rows, gate, sinks, out, logsumexps);
}
