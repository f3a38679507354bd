constexpr int BLOCKS = THREADS < 192 ? 8 : 1536 / THREADS;

// A block applies the scales to a row of a product, adds the residual stream, and keeps the sum in registers for its norm.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
into_norm(Rows<const bf16> raw, Rows<const float> of_rows, Rows<const float> of_cols, Rows<const bf16> add, Rows<bf16> sum,
          Rows<const float> weight, float eps, Rows<bf16> normed, float least, Rows<unsigned char> out, Rows<float> scales) {
    const int row = blockIdx.x;
    Eight values[PER_THREAD];
    EACH_PIECE(p, col) {
        const Eight product = load(raw[row] + col), of_col = load(of_cols.first + col);
        values[p] = load(add[row] + col);
        EACH(i) values[p][i] = to_f32(to_bf16(values[p][i] + product[i] * of_rows.first[row] * of_col[i]));
    }
    float squares = 0.f;
    Extent extent;
    EACH_PIECE(p, col) store(sum[row] + col, values[p]), squares += dot(values[p], values[p]);
    const float norm = rsqrtf(block_sum(squares) / WIDTH + eps);
    EACH_PIECE(p, col) {
        const Eight w = load(weight.first + col);
        EACH(i) values[p][i] *= norm * w[i];
        extent.add(values[p]);
        if (normed) store(normed[row] + col, values[p]);
    }
    const float scale = extent.of_block().scale(least), inverse = 1.f / scale;
    if (threadIdx.x == 0) scales.first[row] = scale;
    EACH_PIECE(p, col) store_rounded(out[row] + col, values[p], inverse);
}
