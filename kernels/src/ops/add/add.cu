extern "C" __global__ void add(Rows<const float> x, Floats out, i64 is_bf16, i64 rows, i64 cols) {
    GRID_LOOP(i, rows * cols) {
        const i64 row = i / cols, col = i % cols;
        out.set(row, col, is_bf16, out.get(row, col, is_bf16) + x.first[col]);
    }
}

extern "C" __global__ void add_vectors(Rows<const float> x, Rows<bf16> out, i64 cols) {
    const int col = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
    if (col >= cols) return;
    Eight sum = load(out[blockIdx.x] + col);
    EACH(i) sum[i] += x.first[col + i];
    store(out[blockIdx.x] + col, sum);
}
