// All three gradients by mma.sync, from one computation of the scores. With 16 keys to a warp shared memory could not keep
// up, and with 32 its registers hold only one of their gradients, hence the pairs. The first warp has the probabilities. The
// second has the values themselves and the scores' gradient.

// Three tiles of queries and two of `d_out`, the probabilities as they lie in registers, and two rounds' numbers.
constexpr int QUERIES_AT = Keys::BYTES + Scores::BYTES, HANDED_AT = QUERIES_AT + 5 * Queries::BYTES, NUMBERS_AT = HANDED_AT + 2 * KEYS * STEP;

// A round's logsumexps, or with `which` 1 its `-d_out . out`, at the columns of a lane's scores.
INLINE void read_numbers(float (&own)[STEP / 2], int round, int which) {
    const float* all = (const float*)(shared_memory + NUMBERS_AT) + ((round & 1) * 2 + which) * STEP;
    UNROLL for (int i = 0; i < STEP / 2; i += 2) *(float2*)(own + i) = *(const float2*)(all + column_of(i));
}

// `reach` has for each 64 keys the range of queries that see some of them, then a range that sees all.
extern "C" __global__ void __launch_bounds__(256, 1)
attend(Rows<const bf16> q, Rows<const bf16> k, Rows<const bf16> v, Rows<const bf16> d_out, Rows<const int4> spans,
       Rows<const int4> reach, Rows<const int4> jobs, i64 leading, i64 queries, i64 keys, float scale, Rows<const float> numbers,
       Rows<float> q_sums, Rows<float> kv_sums, Rows<bf16> d_k, Rows<bf16> d_v) {
    const Job job(jobs, leading);
    const int first_key = job.first_key, rounds = job.turns * 2, last_query = queries - 1;
    const int warp = warp_id(), pair = warp % 4, lane = lane_id(), my_key = first_key + pair * 32 + lane / 4;
    const Keys k_tile{0};
    const Scores d_scores_tile{Keys::BYTES};
    auto q_tile = [](u32 round) { return Queries{QUERIES_AT + (int)(round % 3) * Queries::BYTES}; };
    auto d_tile = [](u32 round) { return Queries{QUERIES_AT + (int)(3 + round % 2) * Queries::BYTES}; };
    auto first_of = [&](u32 round) { return job.tile_of(round / 2) * QUERY_TILE + (int)(round % 2) * STEP; };
    uint4* handed = (uint4*)(shared_memory + HANDED_AT) + threadIdx.x % 128;
    const Squares down = Squares::down_first(), along = Squares::along_first();
    float result[2][HEAD / 2] = {};

    if (rounds > 0 && warp < 4) {
        Copier<128>().fetch(k_tile, k, first_key, keys - 1, job.head * HEAD);
        const int4 own = first_key + pair / 2 * 64 < keys ? reach.first[first_key / 64 + pair / 2] : int4{};
        const Squares own_keys = Squares::down_first(pair * 32 * 128);
        const Squares own_columns(lane % 16, pair * OWN_COLS % 64 / 8 + lane / 16, pair * OWN_COLS / 64 * Keys::PANEL);
        auto add_to_queries = [&](int round) {
            float acc[2][OWN_COLS / 2] = {};
            UNROLL for (int step = 0; step < KEYS / 16; step++) {
                u32 left[2][4];
                EACH_BAND(b) along.load<true>(left[b], d_scores_tile, step, (round & 1) * 2 + b);
                own_columns.add(acc, left, k_tile, step);
            }
            float* sums = q_sums.first + (job.place_of(round >> 1) * HEAD + pair * OWN_COLS) * QUERY_TILE;
            if (round >= 0) EACH_BAND(b) add_to_sums<128>(sums, ((round & 1) * 2 + b) * 32 + lane, acc[b]);
        };
        await_block();
        _Pragma("unroll 1") for (int round = 0; round < rounds; round++) {
            float scores[2][STEP / 2] = {}, logsumexps[STEP / 2];
            UNROLL for (int step = 0; step < HEAD / 16; step++) {
                u32 left[2][4];
                EACH_BAND(b) own_keys.load<false>(left[b], k_tile, b, step);
                along.add_transposed(scores, left, q_tile(round), step);
            }
            if (first_of(round) < own.z || first_of(round) + STEP > own.w) UNROLL for (int i = 0; i < STEP / 2; i++) {
                const int4 span = __ldg(spans.first + min(first_of(round) + column_of(i), last_query));
                EACH_BAND(b) if (!sees(span, my_key + 16 * b + 8 * half_of(i))) scores[b][i] = MINUS_INFINITY;
            }
            read_numbers(logsumexps, round, 0);
            EACH_BAND(b) UNROLL for (int i = 0; i < STEP / 2; i++) scores[b][i] = fast_exp2(scores[b][i] * (scale * LOG2_E) - logsumexps[i]);
            u32 probabilities[2][2][4];
            UNROLL for (int step = 0; step < 2; step++) pack_columns(probabilities[step], scores, step);
            UNROLL for (int i = 0; i < 4; i++) handed[128 * i] = *(const uint4*)probabilities[i / 2][i % 2];
            asm volatile("bar.arrive %0, 64;" ::"r"(1 + pair) : "memory");
            UNROLL for (int step = 0; step < 2; step++) down.add(result, probabilities[step], d_tile(round), step);
            // The queries' gradient is a round behind. In the first round it is computed from whatever is there, and dropped.
            add_to_queries(round - 1);
            await_block();
        }
        add_to_queries(rounds - 1);
    } else if (rounds > 0) {
        const Copier<128> copier;
        auto fetch = [&](int round) {
            const int col = job.head_of(round >> 1) * HEAD, piece = threadIdx.x % 128;
            copier.fetch(q_tile(round), q, first_of(round), last_query, col), copier.fetch(d_tile(round), d_out, first_of(round), last_query, col);
            if (piece >= 16) return;
            const float* from = numbers.first + (job.place_of(round >> 1) * 2 + piece / 8) * QUERY_TILE + (round & 1) * STEP + piece % 8 * 4;
            copy_async<16>(shared_address(NUMBERS_AT + (round & 1) * 8 * STEP + 16 * piece), from, true);
        };
        fetch(0);
        u32 values[HEAD / 16][2][4], packed[2][2][4] = {};
        EACH_BAND(b) UNROLL for (int h = 0; h < 2; h++) {
            const u32* from = (const u32*)(v[min(my_key + 16 * b + 8 * h, (int)keys - 1)] + job.head * HEAD) + lane % 4;
            UNROLL for (int piece = 0; piece < HEAD / 8; piece++) values[piece / 2][b][piece % 2 * 2 + h] = __ldg(from + 4 * piece);
        }
        const int own_scores = kept(d_scores_tile.offset(pair * 32 + lane / 4, 0) + lane % 4 * 4);
        auto add_to_keys = [&](int round) { UNROLL for (int step = 0; step < 2; step++) down.add(result, packed[step], q_tile(round), step); };
        await_block();
        _Pragma("unroll 1") for (int round = 0; round < rounds; round++) {
            if (round + 1 < rounds) fetch(round + 1);
            // A round behind too, so that there is work while the other warp takes its exponentials.
            add_to_keys(max(round - 1, 0));
            float d_scores[2][STEP / 2];
            EACH_BAND(b) read_numbers(d_scores[b], round, 1);
            UNROLL for (int step = 0; step < HEAD / 16; step++) along.add_transposed(d_scores, values[step], d_tile(round), step);
            UNROLL for (int step = 0; step < 2; step++) pack_columns(packed[step], d_scores, step);
            asm volatile("bar.sync %0, 64;" ::"r"(1 + pair) : "memory");
            UNROLL for (int step = 0; step < 2; step++) EACH_BAND(b) {
                const uint4 probabilities = handed[128 * (2 * step + b)];
                UNROLL for (int i = 0; i < 4; i++) {
                    packed[step][b][i] = times_pairs(packed[step][b][i], ((const u32*)&probabilities)[i]);
                    const int piece = (round & 1) * 4 + 2 * step + i / 2;
                    *(u32*)(shared_memory + (own_scores ^ 16 * piece) + (16 * b + i % 2 * 8) * 128) = packed[step][b][i];
                }
            }
            await_block();
        }
        add_to_keys(rounds - 1);
    }
    EACH_BAND(b) {
        const bool are_values = warp < 4;
        if (job.shared >= 0) add_to_sums<256>(job.sums_in(kv_sums) + are_values * KEYS * HEAD, (2 * pair + b) * 32 + lane, result[b]);
        else store_rows(are_values ? d_v : d_k, my_key + 16 * b, job.head * HEAD, keys, result[b], are_values ? 1.f : scale);
    }
}
