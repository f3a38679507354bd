constexpr int BLOCKS = THREADS < 192 ? 8 : 1280 / THREADS;

// A block applies the scales to a row of a product, adds the residual stream, and keeps the sum in registers for its norm.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
into_norm(Rows<const bf16> raw, Rows<const float> of_rows, Rows<const float> of_cols, Rows<const bf16> add, Rows<bf16> sum,
          Rows<const float> weight, float eps, Rows<bf16> normed, float least, Rows<unsigned char> out, Rows<float> scales) {
    const int row = blockIdx.x;
    const float of_row = of_rows.first[row];
    Eight values[PER_THREAD];
    EACH_PIECE(p, col) {
        const Eight product = load(raw[row] + col), of_col = load(of_cols.first + col);
        values[p] = load(add[row] + col);
        EACH(i) values[p][i] += product[i] * of_row * of_col[i];
    }
    float squares = 0.f;
    Extent extent;
    EACH_PIECE(p, col) {
        const Eight w = load(weight.first + col);
        const uint4 stored = pack(values[p]);
        *(uint4*)(sum[row] + col) = stored;
        values[p] = unpack(stored);
        squares += dot(values[p], values[p]);
        EACH(i) values[p][i] *= w[i];
        extent.add(values[p]);
    }
    extent = extent.of_block(&squares);
    const float norm = rsqrtf(squares / WIDTH + eps);
    const Scale scale = extent.scale(least, norm);
    if (threadIdx.x == 0) scales.first[row] = scale.value;
    EACH_PIECE(p, col) store_rounded(out[row] + col, values[p], scale.inverse);
    if (normed) EACH_PIECE(p, col) store(normed[row] + col, values[p] * norm);
}
