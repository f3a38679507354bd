// A block stays on its processor and takes every gridDim.x-th job. Two warpgroups multiply 64 slots each. The third fills a
// ring of STAGES buffers, and so runs on into the next job while they store the last.
constexpr int STAGING = STAGES * STAGE_BYTES, COLUMNS = STAGING + Left::BYTES, BARRIERS = COLUMNS + 8 * COLUMN_BYTES;

// A place in the ring. Each stage has a barrier that says it is full, and one that says it is free.
struct Ring {
    int stage = 0;
    u32 lap = 0;
    INLINE static u32 full(int stage) { return shared_address(BARRIERS + 16 * stage); }
    INLINE static u32 free(int stage) { return full(stage) + 8; }
    INLINE void advance() { if (++stage == STAGES) stage = 0, lap ^= 1; }
};

INLINE void release(int stage) {
    if (lane_id() == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(Ring::free(stage)) : "memory");
}

#define FP8_PRODUCT(n, sums, a_b, add) \
    "{ .reg .pred p; setp.ne.b32 p, " add ", 0; wgmma.mma_async.sync.aligned.m64n" n "k32.f32.e4m3.e4m3 {" sums "}, " a_b ", p, 1, 1; }"

// A product of 64 rows by JOB_COLS columns over 32 bytes.
INLINE void multiply(float (&d)[JOB_COLS / 2], u64 a, u64 b, int add) {
#if !FP8
    wgmma<JOB_COLS>(d, a, b, add);
#elif JOB_COLS == 256
    asm volatile(FP8_PRODUCT("256", LIST128, "%128, %129", "%130") : ACC32(0), ACC32(32), ACC32(64), ACC32(96) : "l"(a), "l"(b), "r"(add));
#else
    asm volatile(FP8_PRODUCT("128", LIST64, "%64, %65", "%66") : ACC32(0), ACC32(32) : "l"(a), "l"(b), "r"(add));
#endif
}

extern "C" __global__ void __launch_bounds__(384, 1)
grouped(Rows<const Element> x, Rows<const float> x_scales, Rows<const u32> tokens, Rows<const Element> weights,
        Rows<const float> weight_scales, Rows<const float> bias, Rows<const int4> tiles, i64 most_tiles, i64 inputs, i64 width,
        float limit, Rows<bf16> out, MAP weight_map) {
    if (threadIdx.x < STAGES)
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 129; mbarrier.init.shared::cta.b64 [%1], 8; fence.proxy.async.shared::cta;"
                     ::"r"(Ring::full(threadIdx.x)), "r"(Ring::free(threadIdx.x)) : "memory");
    __syncthreads();
    const int steps = (inputs + STEP - 1) / STEP, warp = warp_id();
    int number = blockIdx.x - gridDim.x;
    auto take_job = [&] { return Job(tiles, most_tiles, width, number += gridDim.x); };
    Job job = take_job();
    Ring ring;

    if (warp >= 8) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
        // Jobs and their rows are read a job ahead of their use.
        Job next = take_job();
        LeftRows<128> rows(job, tokens);
        while (job.count > 0) {
            const LeftRows<128> next_rows(next, tokens);
            const Job after = take_job();
            for (int step = 0; step < steps; step++, ring.advance()) {
                const u32 full = Ring::full(ring.stage);
                await_barrier(Ring::free(ring.stage), ring.lap ^ 1);
                if (threadIdx.x == 256) {
                    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full), "n"(Right::BYTES) : "memory");
                    UNROLL for (int n = 0; n < JOB_COLS; n += JOB_COLS / 2)
                        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                                     ::"r"(shared_address(right_of(ring.stage).start + 128 * n)), "l"(&weight_map), "r"(step * STEP),
                                     "r"(job.weight_row(n)), "r"(full) : "memory");
                }
                rows.fetch(left_of(ring.stage), x, step, inputs);
                asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full) : "memory");
            }
            job = next, next = after, rows = next_rows;
        }
        asm volatile("cp.async.wait_all;" ::: "memory");
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
        const int columns = COLUMNS + warp * COLUMN_BYTES;
        float acc[JOB_COLS / 2];
        while (job.count > 0) {
            const Job next = take_job();
            if (warp / 4 * 64 >= job.count) {
                for (int step = 0; step < steps; step++, ring.advance()) {
                    await_barrier(Ring::full(ring.stage), ring.lap);
                    release(ring.stage);
                }
            } else {
                job.fetch_columns(columns, weight_scales, bias);
                const float2 row_scales = job.row_scales(x_scales, tokens, 16 * warp);
                int last = 0;
                for (int step = 0; step < steps; step++, ring.advance()) {
                    const u64 left = descriptor(left_of(ring.stage).start + warp / 4 * 64 * 128, 16);
                    const u64 right = descriptor(right_of(ring.stage).start, 16);
                    await_barrier(Ring::full(ring.stage), ring.lap);
                    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
                    begin_product();
                    UNROLL for (int k = 0; k < 4; k++) multiply(acc, left + 2 * k, right + 2 * k, step > 0 || k > 0);
                    commit_product();
                    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
                    if (step > 0) release(last);
                    last = ring.stage;
                }
                await_products<0>(acc);
                release(last);
                asm volatile("cp.async.wait_all;" ::: "memory");
                __syncwarp();
                if (16 * warp < job.count) job.finish(acc, 16 * warp, row_scales, columns, Left{STAGING}, limit, out);
            }
            job = next;
        }
    }
}
