// A block per block of slots and stretch of columns.
extern "C" __global__ void fold(Rows<const bf16> x, i64 block_size, Rows<bf16> out, i64 cols) {
    const int col = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
    if (col >= cols) return;
    const i64 first = blockIdx.x * block_size;
    Eight sum = {};
    _Pragma("unroll 8") for (int slot = 1; slot < block_size; slot++) {
        const Eight values = load(x[first + slot] + col);
        EACH(i) sum[i] += values[i];
    }
    store(out[2 * blockIdx.x] + col, load(x[first] + col));
    store(out[2 * blockIdx.x + 1] + col, sum);
}
