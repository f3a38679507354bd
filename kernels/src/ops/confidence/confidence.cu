// This lane's share of a row's product with the weights.
INLINE float share(const bf16* row, const float* weight, int cols) {
    float sum = 0.f;
    for (int col = threadIdx.x % 32 * 8; col < cols; col += 32 * 8) {
        const Eight x = load(row + col);
        EACH(i) sum += x[i] * weight[col + i];
    }
    return sum;
}

// A warp per slot.
extern "C" __global__ void
confidence(Rows<const bf16> hidden, i64 width, Rows<const bf16> embedded, i64 rank, Rows<const float> weight, Rows<const float> bias,
           Rows<const float> overlaps, Rows<const float> weights, i64 slots, Rows<float> outcomes, Rows<float> d_logits) {
    const i64 slot = (i64)blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    if (slot >= slots) return;
    const float sum = share(hidden[slot], weight.first, width) + share(embedded[slot], weight.first + width, rank);
    const float logit = lanes_sum<32>(sum) + *bias.first, wanted = fminf(*overlaps[slot], 1.f);
    if (threadIdx.x % 32 != 0) return;
    outcomes[slot][0] += fmaxf(logit, 0.f) + log1pf(__expf(-fabsf(logit))) - wanted * logit;
    *d_logits[slot] = *weights[slot] * (sigmoid(logit) - wanted);
}

// A thread per eight columns of ROWS slots. The bias's gradient is the first thread's to add, if it is wanted.
extern "C" __global__ void
backward(Rows<const bf16> x, i64 slots, i64 cols, Rows<const float> weight, Rows<const float> d_logits, Rows<bf16> d_x,
         Rows<float> d_weight, Rows<float> d_bias) {
    const int col = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
    if (col >= cols) return;
    Eight own, sum = {};
    EACH(i) own[i] = weight.first[col + i];
    float total = 0.f;
    for (i64 slot = (i64)blockIdx.x * ROWS; slot < min(slots, ((i64)blockIdx.x + 1) * ROWS); slot++) {
        const float slope = *d_logits[slot];
        const Eight input = load(x[slot] + col);
        Eight gradient = load(d_x[slot] + col);
        EACH(i) gradient[i] += slope * own[i], sum[i] += slope * input[i];
        store(d_x[slot] + col, gradient);
        total += slope;
    }
    EACH(i) atomicAdd(d_weight.first + col + i, sum[i]);
    if (col == 0 && d_bias) atomicAdd(d_bias.first, total);
}
