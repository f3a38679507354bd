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

// Each block walks many rows and adds its share of the weight's gradient once, at the end. With SCALED, `d_out` is a
// product that still lacks the scales of its rows and columns.
extern "C" __global__ void __launch_bounds__(THREADS)
backward(Rows<const bf16> x, Rows<const float> weight, Rows<const bf16> d_out, Rows<const float> of_rows, Rows<const float> of_cols,
         Rows<bf16> d_x, i64 accumulate, Rows<float> d_weight, i64 rows, float eps) {
    Eight d_w[PER_THREAD] = {};
    // The columns' scales go with the weight, and with its gradient at the end.
    auto weight_at = [&](int col) {
        Eight w = load(weight.first + col);
        const Eight of_col = SCALED ? load(of_cols.first + col) : Eight{};
        if (SCALED) EACH(i) w[i] *= of_col[i];
        return w;
    };
    for (i64 row = blockIdx.x; row < rows; row += gridDim.x) {
        uint4 raw_x[PER_THREAD], raw_d[PER_THREAD], raw_before[PER_THREAD] = {};
        EACH_PIECE(p, col) {
            raw_x[p] = *(const uint4*)(x[row] + col);
            raw_d[p] = *(const uint4*)(d_out[row] + col);
            if (accumulate) raw_before[p] = *(const uint4*)(d_x[row] + col);
        }
        const float of_row = SCALED ? of_rows.first[row] : 1.f;
        float squares = 0.f, along = 0.f;
        EACH_PIECE(p, col) {
            const Eight v = unpack(raw_x[p]), d = unpack(raw_d[p]), w = weight_at(col);
            squares += dot(v, v);
            EACH(i) along += d[i] * w[i] * v[i];
        }
        const float scale = rsqrtf(block_sum(squares) / WIDTH + eps);
        along = block_sum(along) * scale * scale / WIDTH;
        EACH_PIECE(p, col) {
            const Eight v = unpack(raw_x[p]), d = unpack(raw_d[p]), w = weight_at(col);
            Eight result = unpack(raw_before[p]);
            EACH(i) {
                d_w[p][i] += d[i] * v[i] * (scale * of_row);
                result[i] += scale * of_row * (d[i] * w[i] - v[i] * along);
            }
            store(d_x[row] + col, result);
        }
    }
    EACH_PIECE(p, col) EACH(i) atomicAdd(d_weight.first + col + i, d_w[p][i] * (SCALED ? of_cols.first[col + i] : 1.f));
}
