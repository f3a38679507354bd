// A block of WARPS warps per job. A warp takes every WARPS-th band of 16 slots, so that few slots still spread out.
constexpr int THREADS = WARPS * 32, BANDS = ROWS / 16 / WARPS, COLUMNS = STAGES * STAGE_BYTES;

// Adds a product of 16 rows by 16 columns over 32 bytes. Both types lay their fragments out alike.
INLINE void multiply(float* d, const u32 (&a)[4], const u32 (&b)[4]) {
#if !FP8
    mma(d, a, b);
#elif __CUDA_ARCH__ < 890
    __trap();
#else
    UNROLL for (int n = 0; n < 2; n++)
        asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(d[4 * n]), "+f"(d[4 * n + 1]), "+f"(d[4 * n + 2]), "+f"(d[4 * n + 3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * n]), "r"(b[2 * n + 1]));
#endif
}

extern "C" __global__ void __launch_bounds__(THREADS)
grouped(Rows<const Element> x, Rows<const float> x_scales, Rows<const u32> tokens, Rows<const Element> weights,
        Rows<const float> weight_scales, Rows<const float> bias, Rows<const int4> tiles, i64 most_tiles, i64 inputs, i64 width,
        float limit, Rows<bf16> out, MAP weight_map) {
    const Job job(tiles, most_tiles, width, blockIdx.x);
    if (job.count == 0) return;
    const LeftRows<THREADS> left_rows(job, tokens);
    const int steps = (inputs + STEP - 1) / STEP, lane = lane_id(), warp = warp_id();
    auto prefetch = [&](int step) {
        if (step < steps) {
            left_rows.fetch(left_of(step % STAGES), x, step, inputs);
            const int piece = threadIdx.x % 8, col = step * STEP + piece * PIECE;
            UNROLL for (int base = 0; base < JOB_COLS; base += THREADS / 8) {
                const int n = base + threadIdx.x / 8;
                const bool is_inside = col < inputs && job.has_column(n);
                copy_async<16>(shared_address(right_of(step % STAGES).offset(n, piece)),
                               is_inside ? weights[job.weight_row(n)] + col : weights.first, is_inside);
            }
        }
        commit_copies();
    };
    if (warp == 0) job.fetch_columns(COLUMNS, weight_scales, bias);
    for (int step = 0; step < STAGES - 1; step++) prefetch(step);

    float acc[BANDS][JOB_COLS / 2] = {};
    auto band_of = [&](int b) { return (b * WARPS + warp) * 16; };
    for (int step = 0; step < steps; step++) {
        await_copies<STAGES - 2>();
        prefetch(step + STAGES - 1);
        if (band_of(0) >= job.count) continue;
        UNROLL for (int k = 0; k < 4; k++) {
            u32 left[BANDS][4], right[4];
            UNROLL for (int b = 0; b < BANDS; b++)
                load_matrices<false>(left[b], left_of(step % STAGES).offset(band_of(b) + lane % 16, 2 * k + lane / 16));
            UNROLL for (int n = 0; n < JOB_COLS / 16; n++) {
                load_matrices<false>(right, right_of(step % STAGES).offset(16 * n + lane % 8 + lane / 16 * 8, 2 * k + lane / 8 % 2));
                UNROLL for (int b = 0; b < BANDS; b++) multiply(acc[b] + 8 * n, left[b], right);
            }
        }
    }
    await_copies<0>();
    UNROLL for (int b = 0; b < BANDS; b++)
        if (band_of(b) < job.count)
            job.finish(acc[b], band_of(b), job.row_scales(x_scales, tokens, band_of(b)), COLUMNS, left_of(0), limit, out);
}
