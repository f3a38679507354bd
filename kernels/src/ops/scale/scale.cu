extern "C" __global__ void scale(Floats x, i64 is_bf16, i64 rows, i64 cols, float factor) {
    GRID_LOOP(i, rows * cols) x.set(i / cols, i % cols, is_bf16, factor * x.get(i / cols, i % cols, is_bf16));
}
