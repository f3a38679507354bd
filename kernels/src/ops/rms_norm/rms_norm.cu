// A block keeps a whole row of WIDTH values in registers, so each is read once.

extern "C" __global__ void __launch_bounds__(THREADS)
forward(Rows<const bf16> x, Rows<const float> weight, Rows<bf16> out, float eps) {
    Eight values[PER_THREAD];
    float squares = 0.f;
    EACH_PIECE(p, col) values[p] = load(x[blockIdx.x] + col);
    EACH_PIECE(p, col) squares += dot(values[p], values[p]);
    const float scale = rsqrtf(block_sum(squares) / WIDTH + eps);
    EACH_PIECE(p, col) {
        const Eight w = load(weight.first + col);
        EACH(i) values[p][i] *= scale * w[i];
        store(out[blockIdx.x] + col, values[p]);
    }
}

// Asks L2 for a row. The block's threads share its lines.
INLINE void prefetch(const bf16* row) {
    for (int col = threadIdx.x * 64; col < WIDTH; col += THREADS * 64) asm volatile("prefetch.global.L2 [%0];" ::"l"(row + col));
}

// Each block walks many rows and adds its share of the weight's gradient once, at the end. With SCALED, `d_out` is a
// product that still lacks the scales of its rows and columns. With ROUNDS, `d_x` is rounded to FP8 too.
extern "C" __global__ void __launch_bounds__(THREADS, PER_THREAD <= 3 ? 2 : 1)
backward(Rows<const bf16> x, Rows<const float> weight, Rows<const bf16> d_out, Rows<const float> of_rows, Rows<const float> of_cols,
         Rows<bf16> d_x, i64 accumulate, Rows<float> d_weight, i64 rows, float eps, float least,
         Rows<unsigned char> rounded, Rows<float> scales) {
    // Rows take turns at two of these, so that each needs one barrier.
    __shared__ float2 per_warp[2][THREADS / 32];
    Eight w[PER_THREAD], d_w[PER_THREAD] = {};
    // The columns' scales go with the weight, and with its gradient at the end.
    EACH_PIECE(p, col) {
        const Eight of_col = SCALED ? load(of_cols.first + col) : Eight{};
        w[p] = load(weight.first + col);
        if (SCALED) EACH(i) w[p][i] *= of_col[i];
    }
    for (int row = blockIdx.x, turn = 0; row < (int)rows; row += gridDim.x, turn ^= 1) {
        uint4 raw_x[PER_THREAD], raw_d[PER_THREAD], raw_sum[PER_THREAD] = {};
        EACH_PIECE(p, col) {
            raw_x[p] = *(const uint4*)(x[row] + col);
            raw_d[p] = *(const uint4*)(d_out[row] + col);
            if (accumulate) raw_sum[p] = *(const uint4*)(d_x[row] + col);
        }
        if (const int next = row + gridDim.x; next < (int)rows) {
            prefetch(x[next]), prefetch(d_out[next]);
            if (accumulate) prefetch(d_x[next]);
        }
        const float of_row = SCALED ? of_rows.first[row] : 1.f;
        float squares = 0.f, along = 0.f;
        EACH_PIECE(p, col) {
            const Eight v = unpack(raw_x[p]), d = unpack(raw_d[p]);
            squares += dot(v, v);
            EACH(i) along += d[i] * w[p][i] * v[i];
        }
        const float2 own = {lanes_sum<32>(squares), lanes_sum<32>(along)};
        if (threadIdx.x % 32 == 0) per_warp[turn][threadIdx.x / 32] = own;
        __syncthreads();
        squares = along = 0.f;
        UNROLL for (int warp = 0; warp < THREADS / 32; warp++) squares += per_warp[turn][warp].x, along += per_warp[turn][warp].y;
        const float scale = rsqrtf(squares / WIDTH + eps), factor = scale * of_row;
        along *= scale * scale / WIDTH;
        Extent extent;
        EACH_PIECE(p, col) {
            const Eight v = unpack(raw_x[p]), d = unpack(raw_d[p]);
            Eight result = unpack(raw_sum[p]);
            EACH(i) {
                d_w[p][i] += d[i] * v[i] * factor;
                result[i] += factor * (d[i] * w[p][i] - v[i] * along);
            }
            *(uint4*)(d_x[row] + col) = raw_sum[p] = pack(result);
            extent.add(unpack(raw_sum[p]));
        }
        if (!ROUNDS) continue;
        const Scale of_rounded = extent.of_block().scale(least);
        if (threadIdx.x == 0) scales.first[row] = of_rounded.value;
        EACH_PIECE(p, col) store_rounded(rounded[row] + col, unpack(raw_sum[p]), of_rounded.inverse);
    }
    EACH_PIECE(p, col) EACH(i) atomicAdd(d_weight.first + col + i, d_w[p][i] * (SCALED ? of_cols.first[col + i] : 1.f));
}
