extern "C" __global__ void gated_norm(Rows<bf16> x, Rows<const bf16> gate, Rows<const float> weight, i64 width, float eps) {
    const int col = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
    Eight v = {}, z = {};
    if (col < width) v = load(x[blockIdx.x] + col), z = load(gate[blockIdx.x] + col);
    const Eight w = load(weight.first + col % HEAD);
    const float scale = rsqrtf(lanes_sum<HEAD / 8>(dot(v, v)) / HEAD + eps);
    EACH(i) v[i] *= scale * w[i] * z[i] * sigmoid(z[i]);
    if (col < width) store(x[blockIdx.x] + col, v);
}
