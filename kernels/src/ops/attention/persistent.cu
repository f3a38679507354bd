// The forward pass on Hopper. A block stays on its processor and takes jobs of OWNED packed rows, the longest first. One
// warp fetches jobs and their queries, one their keys and values, and two warpgroups multiply, each while the other does its
// exponentials. A job's first scores are computed beside the last values of the job before.
using Values = Tile<STEP, VALUE>;
constexpr int KEYS_AT = Q_STAGES * Owned::BYTES, VALUES_AT = KEYS_AT + 2 * Walked::BYTES, JOB_AT = VALUES_AT + 2 * Values::BYTES;
using JobRing = Ring<JOB_AT + 32, 1>;
using QueryRing = Ring<JobRing::END, Q_STAGES>;
using KeyRing = Ring<QueryRing::END, 2>;
using ValueRing = Ring<KeyRing::END, 2>;

// One with no rounds says that there are no more.
struct Job {
    int head, first;
    KeyRounds keys;
};

INLINE Job take_job(JobRing& ring) {
    ring.await_full();
    const Job job = *(const Job*)(shared_memory + JOB_AT);
    __syncwarp();
    ring.release();
    return job;
}

// Every job is followed by one draw from the counter, so the last draw of a launch wraps it to zero for the next.
INLINE void fetch_jobs(Rows<const bf16> q, Rows<const int4> spans, int rows, int kv_heads, u32* counter) {
    const int tiles = (rows + OWNED - 1) / OWNED, count = tiles * kv_heads;
    JobRing jobs;
    QueryRing queries;
    for (int number = blockIdx.x;; queries.advance()) {
        Job job = {number % kv_heads, (tiles - 1 - number / kv_heads) * OWNED, {}};
        if (number < count) job.keys = KeyRounds::of(spans, job.first, rows);
        if (lane_id() == 0) *(Job*)(shared_memory + JOB_AT) = job, arrive(jobs.full());
        if (number >= count) break;
        queries.await_free();
        const Owned tile{queries.stage * Owned::BYTES};
        _Pragma("unroll 4") for (int i = lane_id(); i < OWNED * tile.PIECES; i += 32) {
            const int row = i / tile.PIECES, piece = i % tile.PIECES;
            const bf16* from = packed_row(q, min(job.first + row, rows - 1), job.head);
            copy_async<16>(shared_address(tile.offset(row, piece)), from + piece * 8, true);
        }
        queries.arrive_with_copies();
        jobs.advance();
        jobs.await_free();
        number = gridDim.x + __shfl_sync(ALL_LANES, lane_id() == 0 ? atomicInc(counter, count - 1) : 0, 0);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

INLINE void fetch_keys(const Map& k_map, const Map& v_map) {
    JobRing jobs;
    KeyRing keys;
    ValueRing values;
    // Values are wanted a round after their keys.
    for (int row = -1, col = 0;;) {
        const Job job = take_job(jobs);
        for (int round = 0; round < max(job.keys.rounds, 1); round++) {
            const int key = job.keys.first_key(round);
            if (lane_id() == 0 && job.keys.rounds > 0) {
                keys.await_free(), keys.expect(Walked::BYTES);
                keys.fetch(Walked{KEYS_AT + keys.stage * Walked::BYTES}, k_map, key, job.head * HEAD);
                keys.advance();
            }
            if (lane_id() == 0 && row >= 0) {
                values.await_free(), values.expect(Values::BYTES);
                values.fetch(Values{VALUES_AT + values.stage * Values::BYTES}, v_map, row, col);
                values.advance();
            }
            row = key, col = job.head * VALUE;
        }
        __syncwarp();
        if (job.keys.rounds == 0) return;
    }
}

extern "C" __global__ void __launch_bounds__(384, 1)
attend_jobs(Rows<const bf16> q, Rows<const bf16> k, Rows<const bf16> v, Rows<const int4> spans, i64 queries, float scale,
       MAP k_map, MAP v_map, Rows<const bf16> gate, Rows<const float> sinks, Rows<bf16> out, Rows<float> logsumexps,
       i64 kv_heads, Rows<u32> counter) {
    JobRing::init(1, WARPS + 1), QueryRing::init(32, WARPS), KeyRing::init(1, WARPS), ValueRing::init(1, WARPS);
    __syncthreads();
    const int rows = queries * GROUP, warp = warp_id();
    if (warp >= WARPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (warp == WARPS) fetch_jobs(q, spans, rows, kv_heads, counter.first);
        if (warp == WARPS + 1) fetch_keys(k_map, v_map);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        JobRing jobs;
        QueryRing q_ring;
        KeyRing k_ring;
        ValueRing v_ring;

        float result[VALUE / 2] = {}, scores[STEP / 2], top[2], sum[2], shrink[2];
        u32 probabilities[STEP / 4];
        bool has_risen;
        scale *= LOG2_E;
        Job job = take_job(jobs);
        int4 own[2];
        auto begin_job = [&] {
            read_spans(own, spans, job.first, rows);
            top[0] = top[1] = -1e30f, sum[0] = sum[1] = 0.f;
            q_ring.await_full(), fence_for_products();
        };
        auto start_scores = [&] {
            k_ring.await_full();
            times_transposed(scores, Owned{q_ring.stage * Owned::BYTES}, Walked{KEYS_AT + k_ring.stage * Walked::BYTES});
        };
        auto start_values = [&] {
            v_ring.await_full();
            add_times(result, probabilities, Values{VALUES_AT + v_ring.stage * Values::BYTES});
        };
        auto softmax = [&](int round) {
            k_ring.release();
            if (round + 1 == job.keys.rounds) q_ring.release();
            job.keys.mask(scores, own, round);
            has_risen = softmax_round(scores, scale, top, sum, shrink);
        };
        auto overlapped = [&](int round) {
            start_scores(), start_values();
            await_products<1>(scores);
            softmax(round);
            await_products<0>(result);
            v_ring.release();
            pack_all(probabilities, scores);
        };

        begin_job();
        start_scores();
        await_products<0>(scores);
        softmax(0);
        pack_all(probabilities, scores);
        while (job.keys.rounds > 0) {
            for (int round = 1; round < job.keys.rounds; round++) {
                overlapped(round);
                if (has_risen) UNROLL for (int i = 0; i < VALUE / 2; i++) result[i] *= shrink[half_of(i)];
            }
            const int head = job.head, first = job.first + warp * 16 + lane_id() / 4;
            float inverse[2];
            UNROLL for (int h = 0; h < 2; h++)
                inverse[h] = end_softmax(top[h], sum[h], first + 8 * h, rows, head, sinks, logsumexps);
            job = take_job(jobs);
            if (job.keys.rounds > 0) {
                begin_job();
                overlapped(0);
            } else {
                start_values();
                await_products<0>(result);
            }
            emit_rows(result, inverse, [&](int h, int col, uint4 raw) {
                if (first + 8 * h < rows) store_gated(out, gate, first + 8 * h, head, col, raw);
            });
            UNROLL for (int i = 0; i < VALUE / 2; i++) result[i] = 0.f;
        }
    }
}
