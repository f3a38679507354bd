// A block computes a row of WIDTH values in registers, by a norm if NORM and else by SwiGLU, and rounds it from there.

extern "C" __global__ void __launch_bounds__(THREADS)
fused_quantise(Rows<const bf16> x, Rows<const float> weight, float eps, Rows<bf16> saved, float least,
               Rows<unsigned char> out, Rows<float> scales) {
    Eight values[PER_THREAD];
    EACH_PIECE(p, col) values[p] = load(x[blockIdx.x] + col);
    if (NORM) {
        float squares = 0.f;
        EACH_PIECE(p, col) squares += dot(values[p], values[p]);
        const float scale = rsqrtf(block_sum(squares) / WIDTH + eps);
        EACH_PIECE(p, col) {
            const Eight w = load(weight.first + col);
            EACH(i) values[p][i] *= scale * w[i];
        }
    } else {
        EACH_PIECE(p, col) {
            const Eight up = load(x[blockIdx.x] + WIDTH + col);
            EACH(i) values[p][i] *= sigmoid(values[p][i]) * up[i];
        }
    }
    float peak = 0.f;
    EACH_PIECE(p, col) {
        if (saved) store(saved[blockIdx.x] + col, values[p]);
        EACH(i) peak = fmaxf(peak, fabsf(values[p][i]));
    }
    const float scale = fmaxf(block_max(peak) / LARGEST, least), inverse = 1.f / scale;
    if (threadIdx.x == 0) scales.first[blockIdx.x] = scale;
    EACH_PIECE(p, col) store_rounded(out[blockIdx.x] + col, values[p], inverse);
}
