extern "C" __global__ void soft_cap(Rows<bf16> x, i64 cols, float cap) {
    const int col = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
    if (col >= cols) return;
    Eight values = load(x[blockIdx.x] + col);
    EACH(i) values[i] = cap * tanhf(values[i] * (1.f / cap));
    store(x[blockIdx.x] + col, values);
}
