// All three gradients on Hopper, from one computation of the scores. A round is STEP queries of one head. Each of two
// warpgroups owns half of the keys, so its scores are transposed: a row per key.
constexpr int STEP = QUERY_TILE, STAGES = 3, PANELS = HEAD / 64;
using Keys = Tile<KEYS, HEAD>;
using Queries = Tile<STEP, HEAD>;
using Scores = Tile<KEYS, STEP>;
// A stage's numbers are STEP logsumexps, STEP of `-d_out . out`, and STEP spans.
constexpr int QUERIES_AT = 2 * Keys::BYTES, SCORES_AT = QUERIES_AT + 2 * STAGES * Queries::BYTES;
constexpr int NUMBERS_AT = SCORES_AT + 3 * Scores::BYTES, NUMBERS = 24 * STEP;
using KeyRing = Ring<NUMBERS_AT + STAGES * NUMBERS, 1>;
using QueryRing = Ring<KeyRing::END, STAGES>;
// A warpgroup that has seen a round's scores whole knows that nobody reads those of two rounds before any more.
using ScoreRing = Ring<QueryRing::END, 3>;

// Starts to multiply the scores' gradient by the keys. A warpgroup takes half of a wide head's columns, and half of a
// narrow one's keys.
INLINE void start_query_gradient(float (&acc)[32], Scores d_scores, int half) {
    const int first_key = PANELS == 2 ? 0 : half * 64;
    const u64 left = descriptor(d_scores.start + first_key * 128, Scores::PANEL);
    const u64 right = descriptor(half % PANELS * Keys::PANEL + first_key * 128, Keys::PANEL);
    float* d = acc;
    begin_product();
    UNROLL for (int k = 0; k < 4 * PANELS; k++)
        asm volatile(INSTRUCTION("64", "%34", "{" LIST32 "}, %32, %33, p, 1, 1, 1, 1") : ACC32(0)
                     : "l"(left + k * 128), "l"(right + k * 128), "r"((int)(k > 0)));
    commit_product();
}

// `reach` has for each 64 keys the range of queries that see some of them, then a range that sees all.
extern "C" __global__ void __launch_bounds__(384, 1)
attend(MAP q_map, MAP k_map, MAP v_map, MAP d_map, Rows<const int4> spans, Rows<const int4> reach, Rows<const int4> jobs,
       i64 leading, i64 queries, i64 keys, float scale, Rows<const float> numbers, Rows<float> q_sums, Rows<float> kv_sums,
       Rows<bf16> d_k, Rows<bf16> d_v) {
    KeyRing::init(1, 1), QueryRing::init(1, 8), ScoreRing::init(8, 1);
    __syncthreads();
    const Job job(jobs, leading);
    const int first_key = job.first_key, rounds = job.turns, warp = warp_id();
    const Keys k_tile{0}, v_tile{Keys::BYTES};
    QueryRing ring;
    auto q_tile = [&] { return Queries{QUERIES_AT + 2 * ring.stage * Queries::BYTES}; };
    auto d_tile = [&] { return Queries{QUERIES_AT + (2 * ring.stage + 1) * Queries::BYTES}; };

    if (warp >= 8) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (threadIdx.x == 256 && rounds > 0) {
            const KeyRing once;
            once.expect(2 * Keys::BYTES);
            once.fetch(k_tile, k_map, first_key, job.head * HEAD), once.fetch(v_tile, v_map, first_key, job.head * HEAD);
            _Pragma("unroll 1") for (int round = 0; round < rounds; round++, ring.advance()) {
                const int first = job.tile_of(round) * STEP, col = job.head_of(round) * HEAD;
                const int of_spans = 16 * min(STEP, (int)queries - first), at = NUMBERS_AT + ring.stage * NUMBERS;
                ring.await_free(), ring.expect(2 * Queries::BYTES + 8 * STEP + of_spans);
                ring.fetch(q_tile(), q_map, first, col), ring.fetch(d_tile(), d_map, first, col);
                ring.fetch(at, numbers.first + job.place_of(round) * 2 * STEP, 8 * STEP);
                ring.fetch(at + 8 * STEP, spans.first + first, of_spans);
            }
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        const int half = warp / 4, my_key = first_key + warp * 16 + lane_id() / 4;
        const int4 own = first_key + half * 64 < keys ? reach.first[first_key / 64 + half] : int4{};
        float of_keys[HEAD / 2] = {}, of_values[HEAD / 2] = {};
        ScoreRing written;
        auto scores_before = [&] { return Scores{SCORES_AT + (written.stage == 0 ? 2 : written.stage - 1) * Scores::BYTES}; };
        auto await_before = [&] {
            await_barrier(written.stage == 0 ? written.full() + 32 : written.full() - 16, written.lap ^ (written.stage == 0));
        };
        auto add_to_queries = [&](int round, const float (&acc)[32]) {
            add_to_sums<128>(q_sums.first + (job.place_of(round) * PANELS + half % PANELS) * STEP * 64, threadIdx.x % 128, acc);
        };
        if (rounds > 0) KeyRing().await_full();
        _Pragma("unroll 1") for (int round = 0; round < rounds; round++) {
            float scores[STEP / 2], d_scores[STEP / 2], of_queries[32];
            u32 probabilities[STEP / 4], packed[STEP / 4];
            const unsigned char* of_stage = shared_memory + NUMBERS_AT + ring.stage * NUMBERS;
            const float2* pairs = (const float2*)of_stage + lane_id() % 4;
            ring.await_full();
            times_transposed(scores, k_tile, q_tile());
            times_transposed(d_scores, v_tile, d_tile());
            await_products<1>(scores);
            if (job.tile_of(round) * STEP < own.z || (job.tile_of(round) + 1) * STEP > own.w) {
                UNROLL for (int i = 0; i < STEP / 2; i++)
                    if (!sees(((const int4*)(of_stage + 8 * STEP))[column_of(i)], my_key + 8 * half_of(i))) scores[i] = MINUS_INFINITY;
            }
            UNROLL for (int i = 0; i < STEP / 2; i++) {
                const float2 logsumexp = pairs[i / 4 * 4];
                scores[i] = fast_exp2(scores[i] * (scale * LOG2_E) - (i % 2 ? logsumexp.y : logsumexp.x));
            }
            await_products<0>(d_scores);
            UNROLL for (int i = 0; i < STEP / 2; i++) {
                const float2 offset = pairs[STEP / 2 + i / 4 * 4];
                d_scores[i] = scores[i] * (d_scores[i] + (i % 2 ? offset.y : offset.x));
            }
            pack_all(probabilities, scores);
            pack_all(packed, d_scores);

            // The queries' gradient is a round behind, so that a warpgroup seldom waits for the other. In the first round
            // it is computed from whatever is there, and dropped.
            await_before();
            start_query_gradient(of_queries, scores_before(), half);
            add_times(of_values, probabilities, d_tile());
            const Scores mine{SCORES_AT + written.stage * Scores::BYTES};
            UNROLL for (int k = 0; k < STEP / 16; k++)
                asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                             ::"r"(shared_address(mine.offset(warp * 16 + lane_id() % 16, 2 * k + lane_id() / 16))),
                             "r"(packed[4 * k]), "r"(packed[4 * k + 1]), "r"(packed[4 * k + 2]), "r"(packed[4 * k + 3]) : "memory");
            add_times(of_keys, packed, q_tile());
            fence_for_products(), __syncwarp();
            if (lane_id() == 0) arrive(written.full());
            written.advance();
            await_products<2>(of_queries);
            if (round > 0) add_to_queries(round - 1, of_queries);
            await_products<0>(of_values);
            await_products<0>(of_keys);
            ring.release();
        }
        if (rounds > 0) {
            float of_queries[32];
            await_before();
            start_query_gradient(of_queries, scores_before(), half);
            await_products<0>(of_queries);
            add_to_queries(rounds - 1, of_queries);
        }
        if (job.shared < 0) {
            store_rows(d_k, my_key, job.head * HEAD, keys, of_keys, scale);
            store_rows(d_v, my_key, job.head * HEAD, keys, of_values, 1.f);
        } else {
            float* sums = job.sums_in(kv_sums);
            add_to_sums<256>(sums, threadIdx.x, of_keys), add_to_sums<256>(sums + KEYS * HEAD, threadIdx.x, of_values);
        }
    }
}
