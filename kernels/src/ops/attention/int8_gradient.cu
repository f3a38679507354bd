// All three gradients by mma.sync, with the scores and their gradient from products in INT8. A pair's first warp has its
// keys and values in INT8, and computes the scores' gradient too. From that the second, a round behind, computes the keys'
// gradient, and with all keys a quarter of the queries'.

// A stage has a round's queries and its `d_out`, then both in INT8. Their terms are minus the logsumexp and `-d_out . out`.
constexpr int STAGES_AT = Keys::BYTES + Scores::BYTES, ROUNDED = STEP * sizeof(Int8Head), STAGE = 2 * (Queries::BYTES + ROUNDED);

// A block per head and tile clears its sums, and rounds it. Past the last query every probability is zero.
extern "C" __global__ void __launch_bounds__(128)
prepare_int8(Rows<const bf16> out, Rows<const bf16> d_out, Rows<const float> logsumexps, i64 queries, Rows<Int8Head> rounded,
             Rows<float> q_sums, Rows<const bf16> q, float scale) {
    const int head = blockIdx.x, wanted = blockIdx.y * QUERY_TILE + own_row(), row = own_row() % STEP;
    const i64 place = (i64)blockIdx.y * gridDim.x + head;
    Int8Head* to = rounded.first + (2 * place + own_row() / STEP) * 2 * STEP + row;
    auto band = [&](Rows<const bf16> x) { return Transformed([&](int h) { return Pieces::read(x[min(wanted + 8 * h, (int)queries - 1)] + head * HEAD); }); };
    const Transformed of_q = band(q), gradient = band(d_out), results = band(out);
    Int8Band own;
    UNROLL for (int h = 0; h < 2; h++) {
        const int query = wanted + 8 * h;
        const float logsumexp = query < queries ? logsumexps[head / GROUP][query * GROUP + head % GROUP] : 1e30f;
        own.store(h, to[8 * h], own.round(of_q, h) * (scale * LOG2_E), -logsumexp);
        // With `d_out` as it is rounded, so that what all values share cancels.
        const float factor = own.round(gradient, h);
        float along = 0.f;
        UNROLL for (int s = 0; s < SQUARES; s++) UNROLL for (int i = 0; i < 4; i++) along += (signed char)(own.words[s][h] >> 8 * i) * results.at(h, s, i);
        own.store(h, to[STEP + 8 * h], factor, -lanes_sum<4>(along) * factor * rsqrtf(HEAD));
    }
    UNROLL for (int i = 0; i < QUERY_TILE * HEAD / 4; i += 128) ((float4*)(q_sums.first + place * QUERY_TILE * HEAD))[i + threadIdx.x] = {};
}

// `reach` has for each 64 keys the range of queries that see some of them, then a range that sees all.
extern "C" __global__ void __launch_bounds__(256, 1)
attend(Rows<const bf16> q, Rows<const bf16> k, Rows<const bf16> v, Rows<const bf16> d_out, Rows<const int4> spans,
       Rows<const int4> reach, Rows<const int4> jobs, i64 leading, i64 queries, i64 keys, float scale, Rows<const Int8Head> rounded,
       Rows<float> q_sums, Rows<float> kv_sums, Rows<bf16> d_k, Rows<bf16> d_v) {
    const Job job(jobs, leading);
    const int first_key = job.first_key, rounds = job.turns * 2, last_query = queries - 1;
    const int warp = warp_id(), pair = warp % 4, lane = lane_id(), my_key = first_key + pair * 32 + lane / 4;
    const Keys k_tile{0};
    const Scores scores_tile{Keys::BYTES};
    auto q_tile = [](u32 round) { return Queries{STAGES_AT + (int)(round % 2) * STAGE}; };
    auto d_tile = [](u32 round) { return Queries{STAGES_AT + (int)(round % 2) * STAGE + Queries::BYTES}; };
    auto rounded_at = [&](int round) { return d_tile(round).start + Queries::BYTES; };
    auto first_of = [&](u32 round) { return job.tile_of(round / 2) * QUERY_TILE + (int)(round % 2) * STEP; };
    const Squares down = Squares::down_first();
    float result[2][HEAD / 2] = {};
    // Adds 16 queries' share of a product with a tile.
    auto add_to_result = [&](const u32 (&left)[2][4], Queries tile, int step, auto meanwhile) {
        constexpr int AHEAD = 2;
        u32 right[AHEAD + 1][4];
        UNROLL for (int n = -AHEAD; n < SQUARES; n++) {
            if (n + AHEAD < SQUARES) down.load<true>(right[(n + AHEAD) % (AHEAD + 1)], tile, step, n + AHEAD);
            if (n < 0) continue;
            EACH_BAND(b) mma(result[b] + 8 * n, left[b], right[n % (AHEAD + 1)]);
            meanwhile(n);
        }
    };

    if (rounds > 0 && warp < 4) {
        Int8Band own[2][2];
        float scales[2];
        UNROLL for (int which = 0; which < 2; which++)
            scales[which] = round_group(own[which], first_key + pair * KEY_GROUP, keys, [&](int key) { return Pieces::read((which ? v : k)[key] + job.head * HEAD); });
        const int4 seen = first_key + pair / 2 * 64 < keys ? reach.first[first_key / 64 + pair / 2] : int4{};
        const Int8Columns<Int8Head> columns;
        const int own_numbers = kept(lane % 4 * 2 * sizeof(Int8Head) + HEAD);
        const int own_scores = kept(scores_tile.offset(pair * 32 + lane / 4, 0) + lane % 4 * 4);
        // 16 queries' scores, or with `which` 1 the gradient of their probabilities, with the columns' terms.
        auto multiply = [&](float (&out)[2][8], int round, int step, int which) {
            const int offset = rounded_at(round) + (which * STEP + 16 * step) * sizeof(Int8Head);
            UNROLL for (int part = 0; part < LOADS; part++) {
                u32 right[2][4];
                columns.load(right, offset, part), add_int8(out, own[which], right, part);
            }
            EACH(i) {
                const float2 numbers = *(const float2*)(shared_memory + own_numbers + offset + (i / 4 * 8 + i % 2) * sizeof(Int8Head));
                EACH_BAND(b) out[b][i] = Conversion(numbers.x * scales[which], numbers.y)(out[b][i]);
            }
        };
        await_block();
        _Pragma("unroll 1") for (int round = 0; round < rounds; round++) {
            const bool has_mask = first_of(round) < seen.z || first_of(round) + STEP > seen.w;
            UNROLL for (int step = 0; step < 2; step++) {
                float scores[2][8], d_scores[2][8];
                u32 probabilities[2][4], d[2][4];
                multiply(scores, round, step, 0);
                if (has_mask) EACH(i) {
                    const int4 span = __ldg(spans.first + min(first_of(round) + 16 * step + column_of(i), last_query));
                    EACH_BAND(b) if (!sees(span, my_key + 16 * b + 8 * half_of(i))) scores[b][i] = MINUS_INFINITY;
                }
                multiply(d_scores, round, step, 1);
                EACH_BAND(b) EACH(i) scores[b][i] = fast_exp2(scores[b][i]);
                pack_columns(probabilities, scores, 0);
                pack_columns(d, d_scores, 0);
                EACH_BAND(b) UNROLL for (int i = 0; i < 4; i++) {
                    const int piece = (round & 1) * 4 + 2 * step + i / 2;
                    *(u32*)(shared_memory + (own_scores ^ 16 * piece) + (16 * b + i % 2 * 8) * 128) = times_pairs(d[b][i], probabilities[b][i]);
                }
                add_to_result(probabilities, d_tile(round), step, [](int) {});
                if (step == 0) keep_order();
            }
            await_block();
        }
    } else if (rounds > 0) {
        const Copier<128> copier;
        // Where a round's queries start, and its place among the rounded ones and the sums. Past the last it is that again.
        struct Place { u32 query, col, index; };
        auto place_of = [&](u32 round) {
            const u32 own = min(round, rounds - 1u), tile = job.tile_of(own / 2), head = job.head_of(own / 2);
            return Place{tile * QUERY_TILE + own % 2 * STEP, head * HEAD, (tile * gridDim.x * GROUP + head) * 2 + own % 2};
        };
        auto fetch_queries = [&](int round, Place at) { copier.fetch(q_tile(round), q, at.query, last_query, at.col); };
        auto fetch_for_first = [&](int round, Place at) {
            copier.fetch(d_tile(round), d_out, at.query, last_query, at.col);
            fetch_heads<2 * STEP, 128>(rounded_at(round), rounded.first + at.index * (u64)(2 * STEP));
        };
        Place now = place_of(0), next = place_of(1);
        copier.fetch(k_tile, k, first_key, keys - 1, job.head * HEAD);
        fetch_for_first(0, now), await_block();
        fetch_queries(0, now), fetch_for_first(1, next);
        const Squares own_columns(lane % 16, pair * OWN_COLS % 64 / 8 + lane / 16, pair * OWN_COLS / 64 * Keys::PANEL);
        u32 all_keys[KEYS / 16][OWN_COLS / 16][4];
        UNROLL for (int step = 0; step < KEYS / 16; step++)
            UNROLL for (int n = 0; n < OWN_COLS / 16; n++) own_columns.load<true>(all_keys[step][n], k_tile, step, n);
        float* own_sums = q_sums.first + pair * OWN_COLS * QUERY_TILE + lane;
        const Squares along = Squares::along_first();
        _Pragma("unroll 1") for (int round = 0; round < rounds; round++) {
            await_block();
            const Place later = place_of(round + 2);
            float* sums = own_sums + now.index / 2 * (u64)(HEAD * QUERY_TILE) + now.index % 2 * 64;
            UNROLL for (int step = 0; step < 2; step++) {
                float d_q[OWN_COLS / 2] = {};
                u32 left[2][4];
                UNROLL for (int at = 0; at < KEYS / 16; at++) {
                    along.load<true>(left[at % 2], scores_tile, at, (round & 1) * 2 + step);
                    UNROLL for (int n = 0; n < OWN_COLS / 16; n++) mma(d_q + 8 * n, left[at % 2], all_keys[at][n]);
                }
                if (step == 0) fetch_for_first(round + 2, later);
                else fetch_queries(round + 1, next);
                EACH_BAND(b) down.load<false>(left[b], Scores{scores_tile.start + pair * 32 * 128}, b, (round & 1) * 2 + step);
                keep_order();
                // Atomics would hold up the loads behind them, so they are spread over a product.
                add_to_result(left, q_tile(round), step, [&](int n) {
                    UNROLL for (int i = 2 * n; i < 2 * n + 2; i++) add_to_sums<128, 1>(sums + i * 128, 32 * step, {d_q[i]});
                    if (n == SQUARES / 2 - 1) keep_order();
                });
                if (step == 0) keep_order();
            }
            now = next, next = later;
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
    }
    EACH_BAND(b) {
        const bool are_values = warp < 4;
        if (job.shared >= 0) add_to_sums<256>(job.sums_in(kv_sums) + are_values * KEYS * HEAD, (2 * pair + b) * 32 + lane, result[b]);
        else store_rows(are_values ? d_v : d_k, my_key + 16 * b, job.head * HEAD, keys, result[b], are_values ? 1.f : scale);
    }
}
