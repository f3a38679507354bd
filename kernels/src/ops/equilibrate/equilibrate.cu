// A block per 32 columns, whose warps share out the rows. So the sums have a fixed order.
extern "C" __global__ void __launch_bounds__(1024)
column_norms(Rows<const float> x, i64 rows, i64 cols, Rows<float> norms) {
    __shared__ float sums[32][33];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first = blockIdx.x * 32;
    float sum = 0.f;
    if (first + lane < cols)
        _Pragma("unroll 8") for (int row = warp; row < rows; row += 32) sum += x[row][first + lane] * x[row][first + lane];
    sums[warp][lane] = sum;
    __syncthreads();
    sum = lanes_sum<32>(sums[lane][warp]);
    if (lane == 0 && first + warp < cols) norms.first[first + warp] = sqrtf(sum);
}

// A thread per column of ROWS rows.
extern "C" __global__ void __launch_bounds__(256)
equilibrate(Rows<float> x, i64 rows, i64 cols, Rows<const float> norms, Rows<const float> partials, float floor) {
    float squares = 0.f;
    for (int i = threadIdx.x; i < PARTIALS; i += blockDim.x) squares += partials.first[i];
    const float typical = sqrtf(block_sum(squares) / cols);
    const int col = blockIdx.x * blockDim.x + threadIdx.x, first = blockIdx.y * ROWS;
    if (col >= cols || typical == 0.f) return;
    const float factor = 1.f / (norms.first[col] / typical + floor);
    _Pragma("unroll 8") for (int row = first; row < min(first + ROWS, (int)rows); row++) x[row][col] *= factor;
}
