// The gradients of keys and values. A block owns OWNED keys and walks the queries that see any of them, or with `jobs`
// those of its job. Its scores are transposed: a row per key.
//
// `reach` has for each 64 keys the range of queries that see some of them, then a range that sees all.
extern "C" __global__ void __launch_bounds__(THREADS)
attend(Rows<const bf16> q, Rows<const bf16> k, Rows<const bf16> v, Rows<const int4> spans, i64 queries, float scale,
       Rows<const int4> reach, i64 keys, Rows<const float> logsumexps, Rows<const bf16> d_out, Rows<const float> offsets,
       Rows<bf16> d_k, Rows<bf16> d_v, Rows<const int4> jobs, Rows<float> kv_sums) {
    constexpr int PARTS = KEYS / OWNED;
    const int part = blockIdx.y % PARTS, last_group = (keys - 1) / 64;
    const int4 job = jobs ? jobs.first[blockIdx.y / PARTS] : make_int4(blockIdx.y / PARTS, 0, queries / QUERY_TILE + 1, -1);
    const int first_key = job.x * KEYS + part * OWNED;
    int first = 0x7fffffff, end = 0;
    for (int group = first_key / 64; group <= min((first_key + OWNED - 1) / 64, last_group); group++) {
        const int4 range = reach.first[group];
        if (range.x < range.y) first = min(first, range.x * GROUP), end = max(end, range.y * GROUP);
    }
    end = min(end, job.z * QUERY_TILE * GROUP), first = min(max(first, job.y * QUERY_TILE * GROUP), end);
    const int rounds = (end - first + STEP - 1) / STEP;
    const int4 own = reach.first[min((first_key + warp_id() * 16) / 64, last_group)];

    const Owned k_tile{0}, v_tile{Owned::BYTES};
    auto q_tile = [](int round) { return Walked{2 * Owned::BYTES + round % 2 * Walked::BYTES}; };
    auto d_tile = [](int round) { return Walked{2 * Owned::BYTES + (2 + round % 2) * Walked::BYTES}; };
    // STEP log sums, then STEP offsets.
    auto numbers = [](int round) { return 2 * Owned::BYTES + 4 * Walked::BYTES + round % 2 * STEP * 8; };
    auto prefetch = [&](int round) {
        if (round >= rounds) return;
        const int row = first + round * STEP;
        fetch_packed(q_tile(round), q, row, end);
        fetch_packed(d_tile(round), d_out, row, end);
        if (threadIdx.x < 2 * STEP) {
            const int wanted = row + threadIdx.x % STEP;
            const float* from = threadIdx.x < STEP ? logsumexps[blockIdx.x] : offsets[blockIdx.x];
            copy_async<4>(shared_address(numbers(round) + threadIdx.x * 4), from + min(wanted, end - 1), wanted < end);
        }
        commit_copies();
    };
    if (rounds > 0) {
        k_tile.fetch<THREADS>(keys - first_key, k[first_key] + blockIdx.x * HEAD, k.stride);
        v_tile.fetch<THREADS>(keys - first_key, v[first_key] + blockIdx.x * HEAD, v.stride);
        prefetch(0);
    }

    float of_keys[HEAD / 2] = {}, of_values[HEAD / 2] = {}, scores[STEP / 2], d_scores[STEP / 2];
    u32 probabilities[STEP / 4], packed[STEP / 4];
    const int my_key = first_key + warp_id() * 16 + lane_id() / 4;
    for (int round = 0; round < rounds; round++) {
        const int row = first + round * STEP;
        await_copies<0>();
        prefetch(round + 1);
        times_transposed(scores, k_tile, q_tile(round));
        times_transposed(d_scores, v_tile, d_tile(round));
        const float2* pairs = (const float2*)(shared_memory + numbers(round)) + lane_id() % 4;
        if (row < own.z * GROUP || row + STEP > own.w * GROUP) {
            UNROLL for (int i = 0; i < STEP / 2; i++) {
                const int4 span = spans.first[min(row + column_of(i), end - 1) / GROUP];
                const int key = my_key + 8 * half_of(i);
                if ((u32)(key - span.x) >= (u32)(span.y - span.x) && (u32)(key - span.z) >= (u32)(span.w - span.z))
                    scores[i] = MINUS_INFINITY;
            }
        }
        UNROLL for (int i = 0; i < STEP / 2; i++) {
            const float2 logsumexp = pairs[i / 4 * 4];
            scores[i] = fast_exp2(scores[i] * (scale * LOG2_E) - (i % 2 ? logsumexp.y : logsumexp.x));
        }
        UNROLL for (int i = 0; i < STEP / 2; i++) {
            const float2 offset = pairs[STEP / 2 + i / 4 * 4];
            d_scores[i] = scores[i] * (d_scores[i] - (i % 2 ? offset.y : offset.x));
        }
        pack_all(probabilities, scores);
        pack_all(packed, d_scores);
        add_times(of_values, probabilities, d_tile(round));
        add_times(of_keys, packed, q_tile(round));
    }

    if (job.w >= 0) {
        float* sums = sums_of(kv_sums, job) + part * THREADS * 4;
        if (rounds > 0) add_to_sums<256>(sums, of_keys), add_to_sums<256>(sums + KEYS * HEAD, of_values);
        return;
    }
    __syncthreads();
    UNROLL for (int i = 0; i < HEAD / 2; i++) of_keys[i] *= scale;
    auto into = [&](Rows<bf16> gradient) {
        return [=](int row, int col, uint4 raw) {
            if (first_key + row < keys) *(uint4*)(gradient[first_key + row] + blockIdx.x * HEAD + col) = raw;
        };
    };
    k_tile.drain(of_keys, into(d_k));
    v_tile.drain(of_values, into(d_v));
}
