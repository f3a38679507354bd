// The forward pass for a HEAD of any multiple of 8, and a ROTARY part of any multiple of 16. A warp takes a head.
constexpr int PER_LANE = (HEAD + 255) / 256, HALF = ROTARY / 2;
#define EACH_PIECE(p, col) UNROLL for (int p = 0; p < PER_LANE; p++) if (const int col = (p * 32 + threadIdx.x % 32) * 8; col < HEAD)

extern "C" __global__ void __launch_bounds__(THREADS)
forward(Rows<const bf16> x, Rows<const float> weight, Rows<const float> angles, Rows<bf16> out, i64 heads, float eps,
        Rows<const float> of_rows, Rows<const float> of_cols) {
    for (int head = threadIdx.x / 32; head < heads; head += THREADS / 32) {
        auto read = [&](int col) {
            Eight v = load(x[blockIdx.x] + head * HEAD + col);
            const Eight of_col = SCALED ? load(of_cols.first + head * HEAD + col) : Eight{};
            if (SCALED) EACH(i) v[i] *= of_rows.first[blockIdx.x] * of_col[i];
            return v;
        };
        Eight values[PER_LANE];
        float squares = 0.f;
        EACH_PIECE(p, col) values[p] = read(col), squares += dot(values[p], values[p]);
        const float scale = rsqrtf(lanes_sum<32>(squares) / HEAD + eps);
        auto normed = [&](Eight v, int col) {
            const Eight w = weight ? load(weight.first + col) : Eight{};
            if (weight) EACH(i) v[i] *= scale * w[i];
            return v;
        };
        EACH_PIECE(p, col) {
            values[p] = normed(values[p], col);
            if (col >= ROTARY) continue;
            const int pair = col < HALF ? col : col - HALF, other = col < HALF ? col + HALF : pair;
            const Eight partner = normed(read(other), other);
            const Eight cosine = load(angles[blockIdx.x] + pair), sine = load(angles[blockIdx.x] + HALF + pair);
            EACH(i) values[p][i] = values[p][i] * cosine[i] + partner[i] * (col < HALF ? -sine[i] : sine[i]);
        }
        // In place, all partners must have been read.
        __syncwarp();
        EACH_PIECE(p, col) store(out[blockIdx.x] + head * HEAD + col, values[p]);
    }
}
