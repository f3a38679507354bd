// out = a bT on Hopper, or with ADDS out += a bT. With GATED the rows of `b` are a gate's and then those of `up`, and `out`
// is their SwiGLU. FP8 factors are summed in FP16, so that a block's tile can have two bands of 128 rows.
//
// Two blocks stay on neighbouring processors and take every so many jobs. Each has half of a job's rows, and fetches half
// of its COLS columns for both. The first band's results wait in registers and are stored during the next job, and the
// second band's are stored while the first starts that job.
constexpr int BANDS = FP8 ? 2 : 1, ROWS = 128 * BANDS, COLS = 256, OUT_COLS = GATED ? COLS / 2 : COLS, STEP = FP8 ? 128 : 64;
constexpr int STAGES = FP8 ? 3 : 4, LEFT_BYTES = 128 * ROWS, STAGE_BYTES = LEFT_BYTES + 128 * COLS, PANELS = OUT_COLS / 64;
// Each warp stores through two panels, and the columns' scales of two jobs are kept.
using Panel = Tile<16, 64>;
constexpr int PANELS_AT = STAGES * STAGE_BYTES, SCALES_AT = PANELS_AT + 16 * Panel::BYTES;
using Stages = Ring<SCALES_AT + 8 * COLS, STAGES>;
// The jobs that run together are this many high, so that they read the least between them.
constexpr int SWEEP = FP8 ? 6 : 8;

#if FP8
using Sums = u32[COLS / 4];
#define PAIRS8(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3]), "+r"(d[i + 4]), "+r"(d[i + 5]), "+r"(d[i + 6]), "+r"(d[i + 7])

INLINE void multiply(Sums& d, u64 a, u64 b, int add) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n256k32.f16.e4m3.e4m3 {" LIST64 "}, %64, %65, p, 1, 1; }"
                 : PAIRS8(0), PAIRS8(8), PAIRS8(16), PAIRS8(24), PAIRS8(32), PAIRS8(40), PAIRS8(48), PAIRS8(56) : "l"(a), "l"(b), "r"(add));
}
INLINE u32 pair_of(const Sums& sums, int i) { return sums[i]; }
INLINE float2 unpack_pair(u32 pair) {
    float2 both;
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }" : "=f"(both.x), "=f"(both.y) : "r"(pair));
    return both;
}
#else
using Sums = float[COLS / 2];
INLINE void multiply(Sums& d, u64 a, u64 b, int add) { wgmma<COLS>(d, a, b, add); }
INLINE u32 pair_of(const Sums& sums, int i) { return pack(sums[2 * i], sums[2 * i + 1]); }
INLINE float2 unpack_pair(u32 pair) { return {low_half(pair), high_half(pair)}; }
#endif

struct Jobs {
    int down, across;

    INLINE Jobs(int rows, int cols) : down((rows + 2 * ROWS - 1) / (2 * ROWS)), across((cols + OUT_COLS - 1) / OUT_COLS) {}
    INLINE int count() const { return down * across; }

    // This block's first row and column. Sweeps go to and fro.
    INLINE int2 corner(u32 job) const {
        const u32 sweep = job / (SWEEP * across), top = sweep * SWEEP, height = min(SWEEP, down - (int)top), at = job - top * across;
        return make_int2(((top + at % height) * 2 + blockIdx.x % 2) * ROWS, (sweep % 2 ? across - 1 - at / height : at / height) * OUT_COLS);
    }
};

// Where a warp's 16 rows of one band go, and what scales them.
struct Destination {
    int row, col, scales_at;
    float of_rows[2];

    // Stores 64 columns of the result.
    INLINE void store(const u32 (&pairs)[COLS / 4], int panel, const Map& out) const {
        auto value = [&](int i) {
            const float2 sums = unpack_pair(pairs[i]);
            if (!FP8) return sums;
            const float2 of_cols = *(const float2*)(shared_memory + scales_at + 4 * column_of(2 * i));
            return make_float2(sums.x * of_cols.x * of_rows[i % 2], sums.y * of_cols.y * of_rows[i % 2]);
        };
        auto result = [&](int i) {
            const float2 x = value(i), up = value((i + COLS / 8) % (COLS / 4));
            return GATED ? pack(x.x * sigmoid(x.x) * up.x, x.y * sigmoid(x.y) * up.y) : pack(x.x, x.y);
        };
        const Panel staging{PANELS_AT + (2 * (int)(threadIdx.x / 32) + panel % 2) * Panel::BYTES};
        if (lane_id() == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
        __syncwarp();
        UNROLL for (int piece = 0; piece < 8; piece += 2) {
            const int i = 16 * panel + 2 * piece;
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                         ::"r"(shared_address(staging.offset(lane_id() % 16, piece + lane_id() / 16))),
                         "r"(result(i)), "r"(result(i + 1)), "r"(result(i + 2)), "r"(result(i + 3)));
        }
        fence_for_products(), __syncwarp();
        if (lane_id() == 0)
            asm volatile(
#if ADDS
                "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add"
#else
                "cp.async.bulk.tensor.2d.global.shared::cta"
#endif
                ".bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;"
                ::"l"(&out), "r"(col + 64 * panel), "r"(row), "r"(shared_address(staging.start)) : "memory");
    }
};

INLINE void cluster_barrier() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// A warp tells both blocks that it has done with a stage.
INLINE void release(int stage) {
    if (lane_id() < 2)
        asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [at]; }"
                     ::"r"(Stages{stage}.full() + 8), "r"(lane_id()) : "memory");
}

INLINE void fetch_jobs(const Map& a, const Map& b, const float* of_cols, Jobs jobs, int cols, int steps) {
    Stages ring;
    for (int job = blockIdx.x / 2, turn = 0; job < jobs.count(); job += gridDim.x / 2, turn ^= 1) {
        const auto [row, col] = jobs.corner(job);
        const int half = blockIdx.x % 2, scale_bytes = 4 * min(OUT_COLS, cols - col);
        for (int step = 0; step < steps; step++, ring.advance()) {
            const bool has_scales = FP8 && step == 0;
            ring.await_free(), ring.expect(STAGE_BYTES + (has_scales ? COLS / OUT_COLS * scale_bytes : 0));
            ring.fetch(Tile<ROWS, 64>{ring.stage * STAGE_BYTES}, a, row, step * STEP);
            asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                         ::"r"(shared_address(ring.stage * STAGE_BYTES + LEFT_BYTES + half * 64 * COLS)), "l"(&b), "r"(step * STEP),
                         "r"(col + half * (GATED ? cols : COLS / 2)), "r"(ring.full()), "h"((unsigned short)3) : "memory");
            if (has_scales) UNROLL for (int part = 0; part < COLS / OUT_COLS; part++)
                ring.fetch(SCALES_AT + 4 * (turn * COLS + part * OUT_COLS), of_cols + part * cols + col, scale_bytes);
        }
    }
}

// Needs eight steps or more, or a job's scales would be overwritten before its last results are stored.
extern "C" __cluster_dims__(2) __global__ void __launch_bounds__(384, 1)
multiply_jobs(MAP a, MAP b, MAP out, Rows<const float> of_rows, Rows<const float> of_cols, i64 rows, i64 cols, i64 depth) {
    Stages::init(1, 16);
    cluster_barrier();
    const Jobs jobs(rows, cols);
    const int steps = (depth + STEP - 1) / STEP, warp = warp_id();
    if (warp >= 8) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x == 256) fetch_jobs(a, b, of_cols.first, jobs, cols, steps);
        return;
    }
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Sums sums[BANDS];
    u32 waiting[COLS / 4];
    Destination to[BANDS], of_waiting;
    Stages ring;
    int opening[2];
    auto start = [&](int band, int stage, bool adds) {
        const u64 left = descriptor(stage * STAGE_BYTES + (2 * band + warp / 4) * 64 * 128, 16);
        const u64 right = descriptor(stage * STAGE_BYTES + LEFT_BYTES, 16);
        begin_product();
        UNROLL for (int k = 0; k < 4; k++) multiply(sums[band], left + 2 * k, right + 2 * k, adds || k > 0);
        commit_product();
    };
    // Starts one of a job's first two steps for the first band. After the last job its results are dropped.
    auto open = [&](int step, bool has_job) {
        if (has_job) ring.await_full();
        start(0, opening[step] = ring.stage, step > 0);
        ring.advance();
    };
    auto await_all_but_one = [] { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); };

    open(0, true), open(1, true);
    bool is_waiting = false;
    for (int job = blockIdx.x / 2, turn = 0; job < jobs.count(); turn ^= 1, is_waiting = true) {
        if (FP8) start(BANDS - 1, opening[0], false), start(BANDS - 1, opening[1], true);
        await_all_but_one();
        release(opening[0]);
        const int2 corner = jobs.corner(job);
        UNROLL for (int band = 0; band < BANDS; band++) {
            to[band] = {corner.x + 128 * band + 16 * warp, corner.y, SCALES_AT + 4 * turn * COLS};
            if (FP8) UNROLL for (int h = 0; h < 2; h++)
                to[band].of_rows[h] = __ldg(of_rows.first + min(to[band].row + lane_id() / 4 + 8 * h, (int)rows - 1));
        }
        int last = opening[1];
        auto take_step = [&] {
            ring.await_full();
            start(0, ring.stage, true);
            await_all_but_one();
            release(last);
            if (FP8) start(BANDS - 1, ring.stage, true);
            last = ring.stage, ring.advance();
        };
        UNROLL for (int panel = 0; panel < PANELS; panel++) {
            take_step();
            if (is_waiting) of_waiting.store(waiting, panel, out);
        }
        _Pragma("unroll 1") for (int step = 2 + PANELS; step < steps; step++) take_step();

        asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(BANDS - 1) : "memory");
        pin(sums[0]);
        if (!FP8) release(last);
        UNROLL for (int i = 0; i < COLS / 4; i++) waiting[i] = pair_of(sums[0], i);
        pin(waiting);
        of_waiting = to[0];
        job += gridDim.x / 2;
        open(0, job < jobs.count());
        if (FP8) await_all_but_one(), release(last);
        open(1, job < jobs.count());
#if FP8
        pin(sums[1]);
        UNROLL for (int panel = 0; panel < PANELS; panel++) to[1].store(sums[1], panel, out);
#endif
    }
    UNROLL for (int panel = 0; panel < PANELS; panel++) of_waiting.store(waiting, panel, out);
    asm volatile("wgmma.wait_group.sync.aligned 0; cp.async.bulk.wait_group 0;" ::: "memory");
    // The other block may still release stages here.
    cluster_barrier();
}
