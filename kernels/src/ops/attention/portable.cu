// The forward pass by mma.sync. A warp has 16 rows in each of its bands, which share the loads of keys and values.
using Values = Tile<STEP, SLICE>;

extern "C" __global__ void __launch_bounds__(THREADS)
attend(Rows<const bf16> q, Rows<const bf16> k, Rows<const bf16> v, Rows<const int4> spans, i64 queries, float scale,
       MAP k_map, MAP v_map, Rows<const bf16> gate, Rows<const float> sinks, Rows<bf16> out, Rows<float> logsumexps) {
    const int rows = queries * GROUP, first = first_packed_row();
    const Owned q_tile{0};
    auto k_tile = [](int round) { return Walked{Owned::BYTES + (round & 1) * Walked::BYTES}; };
    auto v_tile = [](int round) { return Values{Owned::BYTES + 2 * Walked::BYTES + (round & 1) * Values::BYTES}; };
    fetch_packed(q_tile, q, first, rows);
    const KeyRounds walk = KeyRounds::of(spans, first, rows);
    const int2 unmasked = walk.unmasked(spans, first, rows);
    const Copier<THREADS> copier;
    auto fetch = [&](int round) {
        const int key = walk.first_key(round), last = max(walk.end[0], walk.end[1]) - 1;
        copier.fetch(k_tile(round), k, key, last, key_head() * HEAD), copier.fetch(v_tile(round), v, key, last, blockIdx.x * SLICE);
        commit_copies();
    };
    fetch(0);

    const Squares of_q = Squares::down_first(threadIdx.x / 32 * 16 * 128), of_k = Squares::along_first(), of_v = Squares::down_first();
    float result[BANDS][SLICE / 2] = {}, top[BANDS][2], sum[BANDS][2] = {};
    EACH_BAND(b) top[b][0] = top[b][1] = -1e30f;
    scale *= LOG2_E;
    _Pragma("unroll 1") for (int round = 0; round < walk.rounds; round++) {
        float scores[BANDS][STEP / 2] = {};
        u32 left[BANDS][4];
        await_copies<0>();
        UNROLL for (int step = 0; step < HEAD / 16; step++) {
            EACH_BAND(b) of_q.load<false>(left[b], q_tile, b * WARPS, step);
            of_k.add_transposed(scores, left, k_tile(round), step);
        }
        fetch(round + 1);
        if (round < unmasked.x || round >= unmasked.y) EACH_BAND(b) {
            int4 own[2];
            read_spans(own, spans, first + b * BAND, rows);
            walk.mask(scores[b], own, round);
        }
        float here[BANDS][2];
        bool has_risen = false;
        EACH_BAND(b) has_risen |= exceeds(scores[b], scale, top[b], here[b]);
        if (__any_sync(ALL_LANES, has_risen)) EACH_BAND(b) {
            float shrink[2];
            raise(here[b], scale, top[b], sum[b], shrink);
            UNROLL for (int i = 0; i < SLICE / 2; i++) result[b][i] *= shrink[half_of(i)];
        }
        // No branch follows, so the exponentials of one step overlap the product of the step before.
        UNROLL for (int step = 0; step < STEP / 16; step++) {
            EACH_BAND(b) exponentiate<8>(scores[b] + 8 * step, scale, top[b], sum[b]);
            pack_columns(left, scores, step);
            of_v.add(result, left, v_tile(round), step);
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    finish(result, top, sum, first, rows, gate, sinks, out, logsumexps);
}
