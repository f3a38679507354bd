// A block per row, which it keeps in registers.

extern "C" __global__ void __launch_bounds__(THREADS)
post_norm(Rows<const bf16> x, Rows<const float> weight, float eps, Rows<const bf16> residual, Rows<const float> factor,
          Rows<bf16> out) {
    Eight values[PER_THREAD], sums[PER_THREAD];
    float squares = 0.f;
    EACH_PIECE(p, col) values[p] = load(x[blockIdx.x] + col), sums[p] = residual ? load(residual[blockIdx.x] + col) : Eight{};
    EACH_PIECE(p, col) squares += dot(values[p], values[p]);
    const float scale = rsqrtf(block_sum(squares) / WIDTH + eps), last = factor ? *factor.first : 1.f;
    EACH_PIECE(p, col) {
        const Eight w = load(weight.first + col);
        EACH(i) sums[p][i] = (sums[p][i] + values[p][i] * scale * w[i]) * last;
        store(out[blockIdx.x] + col, sums[p]);
    }
}
