// Products of bf16 factors. Three warpgroups multiply 64 rows each. A fourth would leave them too few registers, so the
// last warp fills a stage again whenever it has released one.
extern "C" __global__ void __launch_bounds__(384, 1)
multiply_jobs(MAP a, MAP b, MAP out, Rows<const float> of_rows, Rows<const float> of_cols, i64 rows, i64 cols, i64 depth,
              Rows<u32> counter, i64 fours) {
    enter_cluster();
    const int steps = (depth + STEP - 1) / STEP, warp = warp_id();
    Jobs jobs(rows, cols);
    Feeder feeder{a, b, nullptr, counter.first, (int)fours, (int)cols, steps, jobs};
    auto feed = [&] { if (warp == WARPS - 1 && feeder.jobs.has_tile()) feeder.feed(); };
    if (warp == WARPS - 1) feeder.start();
    _Pragma("unroll 1") for (int stage = 0; stage < STAGES; stage++) feed();

    float sums[COLS / 2];
    Stages ring;
    // Returns the stage that it reads. A transposed factor has a panel for every 64 rows or columns of the tile.
    auto start = [&](bool adds) {
        const int stage = ring.stage;
        const u64 left = descriptor(stage * STAGE_BYTES + warp / 4 * 64 * 128, A_TRANSPOSED ? STEP * 128 : 16);
        const u64 right = descriptor(stage * STAGE_BYTES + LEFT_BYTES, B_TRANSPOSED ? STEP * 128 : 16);
        ring.await_full();
        begin_product();
        UNROLL for (int k = 0; k < 4; k++)
            wgmma<COLS, A_TRANSPOSED, B_TRANSPOSED>(sums, left + (A_TRANSPOSED ? 128 : 2) * k, right + (B_TRANSPOSED ? 128 : 2) * k, adds || k > 0);
        commit_product();
        ring.advance();
        return stage;
    };
    for (jobs.advance(); jobs.has_tile(); jobs.advance()) {
        int last = start(false);
        const int2 corner = jobs.corner();
        _Pragma("unroll 1") for (int step = 1; step < steps; step++) {
            const int stage = start(true);
            asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
            release(last), feed();
            last = stage;
        }
        await_products<0>(sums);
        release(last), feed();
        UNROLL for (int panel = 0; panel < PANELS; panel++)
            store_panel(panel, {corner.x + 16 * warp, corner.y}, out, [&](int i) { return make_float2(sums[2 * i], sums[2 * i + 1]); });
    }
    leave_cluster();
}
