// A block takes 64 tokens of one head to 64 outputs. With TRANSPOSED a head's matrix is (outputs, INPUTS), and else
// (INPUTS, outputs).
extern "C" __global__ void __launch_bounds__(128)
multiply(Rows<const bf16> x, Rows<const bf16> weights, i64 heads, i64 tokens, i64 outputs, Rows<bf16> out) {
    const int head = blockIdx.y % heads, col = blockIdx.y / heads * 64, first = blockIdx.x * 64, lane = lane_id();
    float acc[32] = {};
    auto left = [](int step) { return Tile<64, 64>{step % 2 * 16384}; };
    auto right = [](int step) { return Tile<64, 64>{step % 2 * 16384 + 8192}; };
    auto prefetch = [&](int step) {
        if (step < INPUTS / 64) {
            left(step).fetch<128>(tokens - first, x[first * heads + head] + 64 * step, x.stride * heads);
            const bf16* from = TRANSPOSED ? weights[head * outputs + col] + 64 * step : weights[head * INPUTS + 64 * step] + col;
            right(step).fetch<128>(64, from, weights.stride);
        }
        commit_copies();
    };
    prefetch(0);
    for (int step = 0; step < INPUTS / 64; step++) {
        await_copies<0>();
        prefetch(step + 1);
        u32 pairs[16];
        UNROLL for (int k = 0; k < 4; k++)
            load_matrices<false>(*(u32(*)[4])(pairs + 4 * k), left(step).offset(warp_id() * 16 + lane % 16, 2 * k + lane / 16));
        if (TRANSPOSED) times_transposed(acc, pairs, right(step), true);
        else add_times(acc, pairs, right(step));
    }
    left(INPUTS / 64).drain(acc, [&](int row, int at, uint4 raw) {
        if (first + row < tokens) *(uint4*)(out[(first + row) * heads + head] + col + at) = raw;
    });
}
