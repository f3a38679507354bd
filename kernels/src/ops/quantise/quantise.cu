// SOURCE_F32 selects the type read.
#if SOURCE_F32
using Source = float;
#else
using Source = bf16;
#endif

// A block per row. The second visit to the row is served by the caches.
extern "C" __global__ void by_rows(Rows<const Source> x, i64 cols, float least, i64 bounds, Rows<unsigned char> out, Rows<float> scales) {
    const Source* row = x[blockIdx.x];
    Extent<true> extent;
    _Pragma("unroll 4") for (int col = threadIdx.x * 8; col < cols; col += blockDim.x * 8) extent.add(load(row + col));
    extent = extent.of_block();
    const float scale = bounds ? extent.scale(least).value : extent.filling(least), inverse = 1.f / scale;
    if (threadIdx.x == 0) scales.first[blockIdx.x] = scale;
    _Pragma("unroll 4") for (int col = cols - 8 - threadIdx.x * 8; col >= 0; col -= blockDim.x * 8)
        store_rounded(out[blockIdx.x] + col, load(row + col), inverse);
}

// Raises each column's scale to what 256 rows need, and with BOTH each row's to what 256 columns do. Floats above zero
// are ordered as their bits are.
extern "C" __global__ void __launch_bounds__(256)
column_scales(Rows<const Source> x, i64 rows, i64 cols, Rows<const float> weights, Rows<int> scales, Rows<int> row_scales) {
    __shared__ float peaks[8][256];
    const int warp = threadIdx.x / 32, at = threadIdx.x % 32 * 8, first_col = blockIdx.x * 256;
    const i64 first_row = (i64)blockIdx.y * 256;
    Eight peak = {};
    // Lane `n` keeps the peak of the warp's n-th row. Lanes past the last column read that again.
    u32 of_row = 0;
    const int col = min(first_col + at, (int)cols - 8);
    for (int first = 0; first < 32; first += 8) {
        Eight v[8];
        Eight weight;
        EACH(n) {
            const i64 row = min(first_row + warp + 8 * (first + n), rows - 1);
            v[n] = load(x[row] + col), weight[n] = weights ? __ldg(weights.first + row) : 1.f;
        }
        EACH(n) {
            float own = 0.f;
            EACH(i) peak[i] = fmaxf(peak[i], fabsf(v[n][i]) * weight[n]), own = fmaxf(own, fabsf(v[n][i]));
            if (!BOTH) continue;
            const u32 all = __reduce_max_sync(ALL_LANES, __float_as_uint(own));
            if (threadIdx.x % 32 == first + n) of_row = all;
        }
    }
    const i64 row = first_row + warp + threadIdx.x % 32 * 8;
    if (BOTH && row < rows) atomicMax(row_scales.first + row, __float_as_int(__uint_as_float(of_row) / LARGEST));
    EACH(i) peaks[warp][at + i] = peak[i];
    __syncthreads();
    float highest = 0.f;
    EACH(i) highest = fmaxf(highest, peaks[i][threadIdx.x]);
    if (first_col + threadIdx.x < cols) atomicMax(scales.first + first_col + threadIdx.x, __float_as_int(highest / LARGEST));
}

// A block transposes 128 rows of 64 columns into 64 rows of 128 bytes. Past the last row it writes zeros. With BOTH it
// rounds them by rows too.
extern "C" __global__ void __launch_bounds__(256)
by_columns(Rows<const Source> x, i64 rows, i64 cols, Rows<const float> weights, Rows<const float> scales,
           Rows<unsigned char> out, Rows<const float> row_scales, Rows<unsigned char> rounded_rows) {
    __shared__ u32 transposed[64][33];
    const int first_col = blockIdx.x * 64, at = threadIdx.x % 8 * 8, quad = threadIdx.x / 8;
    // From the last rows, which the pass for the scales has left in the cache.
    const i64 first_row = (i64)(gridDim.y - 1 - blockIdx.y) * 128;
    if (first_col + at < cols) {
        Eight v[4];
        UNROLL for (int r = 0; r < 4; r++) {
            const i64 row = first_row + 4 * quad + r;
            v[r] = row < rows ? load(x[row] + first_col + at) : Eight{};
        }
        UNROLL for (int r = 0; r < 4; r++) {
            const i64 row = first_row + 4 * quad + r;
            if (BOTH && row < rows) store_rounded(rounded_rows[row] + first_col + at, v[r], __frcp_rn(__ldg(row_scales.first + row)));
            const float weight = weights && row < rows ? __ldg(weights.first + row) : 1.f;
            EACH(i) v[r][i] *= weight;
        }
        const Eight scale = load(scales.first + first_col + at);
        EACH(i) {
            const float inverse = __frcp_rn(scale[i]);
            transposed[at + i][quad] = round_four(v[0][i] * inverse, v[1][i] * inverse, v[2][i] * inverse, v[3][i] * inverse);
        }
    }
    __syncthreads();
    UNROLL for (int col = quad; col < 64; col += 32) {
        const u32* from = transposed[col] + at / 2;
        if (first_col + col < cols && first_row + 2 * at < rows)
            *(uint4*)(out[first_col + col] + first_row + 2 * at) = make_uint4(from[0], from[1], from[2], from[3]);
    }
}
