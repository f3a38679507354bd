extern "C" __global__ void glu(Rows<const bf16> gate, Rows<const bf16> up, float limit, Rows<bf16> out, i64 width) {
    const int col = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
    if (col >= width) return;
    const Eight g = load(gate[blockIdx.x] + col);
    Eight values = load(up[blockIdx.x] + col);
    EACH(i) values[i] = activate(g[i], values[i], limit);
    store(out[blockIdx.x] + col, values);
}
