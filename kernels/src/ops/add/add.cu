extern "C" __global__ void add(Rows<const float> x, Floats out, i64 is_bf16, i64 rows, i64 cols) {
    GRID_LOOP(i, rows * cols) {
        const i64 row = i / cols, col = i % cols;
        out.set(row, col, is_bf16, out.get(row, col, is_bf16) + x.first[col]);
    }
}
