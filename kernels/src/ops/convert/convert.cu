extern "C" __global__ void convert(Floats x, i64 x_is_bf16, Floats out, i64 out_is_bf16, i64 rows, i64 cols) {
    GRID_LOOP(i, rows * cols) out.set(i / cols, i % cols, out_is_bf16, x.get(i / cols, i % cols, x_is_bf16));
}

extern "C" __global__ void convert_eights(Floats x, i64 x_is_bf16, Floats out, i64 out_is_bf16, i64 rows, i64 cols) {
    GRID_LOOP(i, rows * cols / 8) {
        const i64 row = i / (cols / 8), from = row * (x.stride - cols) + 8 * i, to = row * (out.stride - cols) + 8 * i;
        const Eight values = x_is_bf16 ? load((const bf16*)x.first + from) : load((const float*)x.first + from);
        if (out_is_bf16) store((bf16*)out.first + to, values);
        else EACH(at) ((float*)__builtin_assume_aligned((float*)out.first + to, 16))[at] = values[at];
    }
}
