// A thread per eight columns.
extern "C" __global__ void silu(Rows<const bf16> x, Rows<const float> bias, Rows<bf16> out, i64 cols, i64 is_backward) {
    const int col = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
    if (col >= cols) return;
    Eight values = load(x[blockIdx.x] + col), d_out = {};
    if (is_backward) d_out = load(out[blockIdx.x] + col);
    EACH(i) {
        const float input = values[i] + bias.first[col + i], gate = sigmoid(input);
        values[i] = is_backward ? d_out[i] * gate * (1.f + input * (1.f - gate)) : input * gate;
    }
    store(out[blockIdx.x] + col, values);
}
