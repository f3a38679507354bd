// Products of bounded E4M3 factors. They are summed in FP16, so that a tile can have two bands of 128 rows. The first
// band's results wait in registers and are stored during the next tile, and the second band's are stored while the first
// starts that tile.
using Sums = u32[COLS / 4];
#define PAIRS8(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3]), "+r"(d[i + 4]), "+r"(d[i + 5]), "+r"(d[i + 6]), "+r"(d[i + 7])

INLINE void multiply(Sums& d, u64 a, u64 b, int add) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n256k32.f16.e4m3.e4m3 {" LIST64 "}, %64, %65, p, 1, 1; }"
                 : PAIRS8(0), PAIRS8(8), PAIRS8(16), PAIRS8(24), PAIRS8(32), PAIRS8(40), PAIRS8(48), PAIRS8(56) : "l"(a), "l"(b), "r"(add));
}

INLINE float2 unpack_pair(u32 pair) {
    float2 both;
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }" : "=f"(both.x), "=f"(both.y) : "r"(pair));
    return both;
}

// Where a warp's 16 rows of one band go, and what scales them.
struct Destination {
    int2 corner;
    int scales_at;
    float of_rows[2];

    INLINE void store(const Sums& pairs, int panel, const Map& out) const {
        store_panel(panel, corner, out, [&](int i) {
            const float2 sums = unpack_pair(pairs[i]), of_cols = *(const float2*)(shared_memory + scales_at + 4 * column_of(2 * i));
            return make_float2(sums.x * of_cols.x * of_rows[i % 2], sums.y * of_cols.y * of_rows[i % 2]);
        });
    }
};

extern "C" __global__ void __launch_bounds__(384, 1)
multiply_jobs(MAP a, MAP b, MAP out, Rows<const float> of_rows, Rows<const float> of_cols, i64 rows, i64 cols, i64 depth,
              Rows<u32> counter, i64 fours) {
    enter_cluster();
    const int steps = (depth + STEP - 1) / STEP, warp = warp_id();
    Jobs jobs(rows, cols);
    if (warp >= WARPS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        Feeder feeder{a, b, of_cols.first, counter.first, (int)fours, (int)cols, steps, jobs};
        if (warp == WARPS) for (feeder.start(); feeder.jobs.has_tile();) feeder.feed();
        return;
    }
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Sums sums[2], waiting;
    Destination to[2], of_waiting;
    Stages ring;
    int opening[2];
    auto start = [&](int band, int stage, bool adds) {
        const u64 left = descriptor(stage * STAGE_BYTES + (2 * band + warp / 4) * 64 * 128, 16);
        const u64 right = descriptor(stage * STAGE_BYTES + LEFT_BYTES, 16);
        begin_product();
        UNROLL for (int k = 0; k < 4; k++) multiply(sums[band], left + 2 * k, right + 2 * k, adds || k > 0);
        commit_product();
    };
    // Starts one of a tile's first two steps for the first band. After the last tile its results are dropped.
    auto open = [&](int step) {
        if (jobs.has_tile()) ring.await_full();
        start(0, opening[step] = ring.stage, step > 0);
        ring.advance();
    };
    auto await_all_but_one = [] { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); };

    jobs.advance();
    open(0), open(1);
    bool is_waiting = false;
    for (; jobs.has_tile(); is_waiting = true) {
        start(1, opening[0], false), start(1, opening[1], true);
        await_all_but_one();
        release(opening[0]);
        const int2 corner = jobs.corner();
        UNROLL for (int band = 0; band < 2; band++) {
            to[band] = {{corner.x + 128 * band + 16 * warp, corner.y}, SCALES_AT + 4 * (int)jobs.lap * COLS};
            UNROLL for (int h = 0; h < 2; h++)
                to[band].of_rows[h] = __ldg(of_rows.first + min(to[band].corner.x + lane_id() / 4 + 8 * h, (int)rows - 1));
        }
        int last = opening[1];
        auto take_step = [&] {
            ring.await_full();
            start(0, ring.stage, true);
            await_all_but_one();
            release(last);
            start(1, ring.stage, true);
            last = ring.stage, ring.advance();
        };
        UNROLL for (int panel = 0; panel < PANELS; panel++) {
            take_step();
            if (is_waiting) of_waiting.store(waiting, panel, out);
        }
        _Pragma("unroll 1") for (int step = 2 + PANELS; step < steps; step++) take_step();

        jobs.advance();
        await_all_but_one();
        pin(sums[0]);
        UNROLL for (int i = 0; i < COLS / 4; i++) waiting[i] = sums[0][i];
        pin(waiting);
        of_waiting = to[0];
        open(0);
        await_all_but_one(), release(last);
        open(1);
        pin(sums[1]);
        UNROLL for (int panel = 0; panel < PANELS; panel++) to[1].store(sums[1], panel, out);
    }
    if (is_waiting) UNROLL for (int panel = 0; panel < PANELS; panel++) of_waiting.store(waiting, panel, out);
    leave_cluster();
}
