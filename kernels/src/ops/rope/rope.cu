// A row of the table holds ROTARY / 2 cosines, then as many sines. The precise sincosf keeps far positions right.
extern "C" __global__ void table(Rows<const u32> positions, Rows<const float> frequencies, float scale, Rows<float> out,
                                 i64 rows) {
    GRID_LOOP(i, rows * (ROTARY / 2)) {
        const i64 row = i / (ROTARY / 2), pair = i % (ROTARY / 2);
        float sine, cosine;
        sincosf(__fmul_rn(*positions[row], frequencies.first[pair]), &sine, &cosine);
        out[row][pair] = cosine * scale;
        out[row][pair + ROTARY / 2] = sine * scale;
    }
}

#ifdef HEAD

// With SCALED, `x` is a product that still lacks the scales of its rows and columns.
INLINE void apply_scales(Eight& x, Rows<const float> of_rows, Rows<const float> of_cols, i64 row, int col) {
    const Eight of_col = SCALED ? load(of_cols.first + col) : Eight{};
    if (SCALED) EACH(i) x[i] *= of_rows.first[row] * of_col[i];
}

extern "C" __global__ void __launch_bounds__(THREADS)
forward(Rows<const bf16> x, Rows<const float> weight, Rows<const float> angles, Rows<bf16> out, i64 heads, float eps,
        Rows<const float> of_rows, Rows<const float> of_cols) {
    const int col = threadIdx.x % LANES * 8;
    const Rotation rotate(angles[blockIdx.x], col, 1.f);
    const Eight w = weight ? load(weight.first + col) : Eight{};
    // The next heads are read before these are stored, since `out` may be `x`.
    auto read = [&](int head) { return head < heads ? *(const uint4*)(x[blockIdx.x] + head * HEAD + col) : uint4{}; };
    uint4 coming[2] = {read(threadIdx.x / LANES), read(threadIdx.x / LANES + HEADS_AT_ONCE)};
    _Pragma("unroll 2") for (int first = 0; first < heads; first += HEADS_AT_ONCE) {
        const int head = first + threadIdx.x / LANES, at = head * HEAD + col;
        Eight v = unpack(coming[0]);
        coming[0] = coming[1], coming[1] = read(head + 2 * HEADS_AT_ONCE);
        apply_scales(v, of_rows, of_cols, blockIdx.x, min(head, (int)heads - 1) * HEAD + col);
        if (weight) {
            const float scale = rsqrtf(lanes_sum<LANES>(dot(v, v)) / HEAD + eps);
            EACH(i) v[i] *= scale * w[i];
        }
        v = rotate(v);
        if (head < heads) store(out[blockIdx.x] + at, v);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
backward(Rows<const bf16> x, Rows<const float> weight, Rows<const float> angles, Rows<bf16> gradient,
         Rows<float> d_weight, i64 rows, i64 heads, float eps, Rows<const float> of_rows, Rows<const float> of_cols) {
    __shared__ float shares[HEADS_AT_ONCE][HEAD];
    const int col = threadIdx.x % LANES * 8;
    const Eight w = load(weight.first + col);
    Eight d_w = {};
    for (i64 row = blockIdx.x; row < rows; row += gridDim.x) {
        const Rotation back(angles[row], col, -1.f);
        for (int first = 0; first < heads; first += HEADS_AT_ONCE) {
            const int head = first + threadIdx.x / LANES, at = head * HEAD + col;
            Eight v = head < heads ? load(x[row] + at) : Eight{};
            Eight d = back(head < heads ? load(gradient[row] + at) : Eight{});
            apply_scales(v, of_rows, of_cols, row, min(head, (int)heads - 1) * HEAD + col);
            const float scale = rsqrtf(lanes_sum<LANES>(dot(v, v)) / HEAD + eps);
            if (head < heads) EACH(i) d_w[i] += d[i] * v[i] * scale;
            EACH(i) d[i] *= w[i];
            const float along = lanes_sum<LANES>(dot(d, v)) * scale * scale / HEAD;
            EACH(i) d[i] = scale * (d[i] - v[i] * along);
            if (head < heads) store(gradient[row] + at, d);
        }
    }
    EACH(i) shares[threadIdx.x / LANES][col + i] = d_w[i];
    __syncthreads();
    for (int dim = threadIdx.x; dim < HEAD; dim += THREADS) {
        float sum = 0.f;
        for (int share = 0; share < HEADS_AT_ONCE; share++) sum += shares[share][dim];
        atomicAdd(d_weight.first + dim, sum);
    }
}

#endif
