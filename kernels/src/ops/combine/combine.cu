// A thread sums eight columns of a token's TOP_K slots, in the order of its choices.
extern "C" __global__ void __launch_bounds__(128)
combine(Rows<const bf16> x, Rows<const u32> slots, Rows<const float> weights, Rows<const bf16> shared,
        Rows<const float> gate, Rows<const bf16> residual, Rows<bf16> out, i64 width) {
    const int token = blockIdx.x, col = (blockIdx.y * 128 + threadIdx.x) * 8;
    if (col >= width) return;
    uint4 parts[TOP_K];
    UNROLL for (int k = 0; k < TOP_K; k++) parts[k] = __ldcs((const uint4*)(x[slots[token][k]] + col));
    Eight sum = residual ? load(residual[token] + col) : Eight{};
    auto add = [&](float weight, Eight part) { EACH(i) sum[i] += weight * part[i]; };
    if (shared) add(gate ? sigmoid(*gate[token]) : 1.f, load(shared[token] + col));
    UNROLL for (int k = 0; k < TOP_K; k++) add(weights[token][k], unpack(parts[k]));
    store(out[token] + col, sum);
}
