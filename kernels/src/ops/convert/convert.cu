extern "C" __global__ void convert(Floats x, i64 x_is_bf16, Floats out, i64 out_is_bf16, i64 rows, i64 cols) {
    GRID_LOOP(i, rows * cols) out.set(i / cols, i % cols, out_is_bf16, x.get(i / cols, i % cols, x_is_bf16));
}

extern "C" __global__ void copy_vectors(Rows<const bf16> x, Rows<bf16> out, i64 rows, i64 vectors) {
    GRID_LOOP(i, rows * vectors) ((uint4*)out[i / vectors])[i % vectors] = ((const uint4*)x[i / vectors])[i % vectors];
}
