extern "C" __global__ void forward(Rows<const bf16> gate_up, Rows<bf16> out, i64 width) {
    const int col = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
    if (col >= width) return;
    const Eight gate = load(gate_up[blockIdx.x] + col);
    Eight up = load(gate_up[blockIdx.x] + width + col);
    EACH(i) up[i] *= gate[i] * sigmoid(gate[i]);
    store(out[blockIdx.x] + col, up);
}

extern "C" __global__ void backward(Rows<bf16> gate_up, Rows<const bf16> d_out, i64 width) {
    const int col = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
    if (col >= width) return;
    const Eight gate = load(gate_up[blockIdx.x] + col), up = load(gate_up[blockIdx.x] + width + col);
    const Eight d = load(d_out[blockIdx.x] + col);
    Eight d_gate, d_up;
    EACH(i) {
        const float s = sigmoid(gate[i]);
        d_gate[i] = d[i] * up[i] * s * (1.f + gate[i] * (1.f - s));
        d_up[i] = d[i] * gate[i] * s;
    }
    store(gate_up[blockIdx.x] + col, d_gate);
    store(gate_up[blockIdx.x] + width + col, d_up);
}
