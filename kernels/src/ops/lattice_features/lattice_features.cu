constexpr int FEATURES = 5;

// A candidate's features after the layer norm but before its weight and bias. An absent slot's logits count as 0.
struct Features {
    float normed[FEATURES], inverse_deviation, probability;

    INLINE Features(Rows<const float> values, Rows<const float> outcomes, u32 row, int rank, int ranks) {
        const float own = row == NO_ROW ? 0.f : values[row][rank], best = row == NO_ROW ? 0.f : values[row][0];
        const float log_probability = row == NO_ROW ? 0.f : own - outcomes[row][3];
        probability = __expf(log_probability);
        const float raw[FEATURES] = {log_probability, probability, own - best, (float)rank / max(ranks - 1, 1), rank == 0 ? 1.f : 0.f};
        float mean = 0.f, variance = 0.f;
        UNROLL for (int i = 0; i < FEATURES; i++) mean += raw[i] / FEATURES;
        UNROLL for (int i = 0; i < FEATURES; i++) variance += (raw[i] - mean) * (raw[i] - mean) / FEATURES;
        inverse_deviation = rsqrtf(variance + 1e-5f);
        UNROLL for (int i = 0; i < FEATURES; i++) normed[i] = (raw[i] - mean) * inverse_deviation;
    }
};

INLINE float linear(const float* inputs, const float* weight, float bias) {
    UNROLL for (int i = 0; i < FEATURES; i++) bias += weight[i] * inputs[i];
    return bias;
}

INLINE float slope_of_silu(float x) {
    const float gate = sigmoid(x);
    return gate * (1.f + x * (1.f - gate));
}

// A thread per column of ROWS candidates. With `d_weight` it reads `hidden` as a gradient, and adds to the linear layer's.
extern "C" __global__ void
by_columns(Rows<const u32> slot_rows, i64 slots, i64 ranks, Rows<const float> values, Rows<const float> outcomes,
           Rows<const float> norm_weight, Rows<const float> norm_bias, Rows<const float> weight, Rows<const float> bias,
           Rows<bf16> hidden, i64 cols, i64 candidates, Rows<const u32> tokens, Rows<u32> ids, Rows<float> d_weight, Rows<float> d_bias) {
    // The last is 1 for a candidate that is present.
    __shared__ float inputs[ROWS][FEATURES + 1];
    const int first = blockIdx.x * ROWS, count = min(ROWS, (int)candidates - first), col = blockIdx.y * blockDim.x + threadIdx.x;
    if (threadIdx.x < count) {
        const int candidate = first + threadIdx.x, rank = candidate % (int)ranks;
        const u32 row = row_of(slot_rows, slots, candidate / (int)ranks);
        const Features features(values, outcomes, row, rank, ranks);
        UNROLL for (int i = 0; i < FEATURES; i++) inputs[threadIdx.x][i] = features.normed[i] * norm_weight.first[i] + norm_bias.first[i];
        inputs[threadIdx.x][FEATURES] = row != NO_ROW;
        if (ids && blockIdx.y == 0) *ids[candidate] = row == NO_ROW ? NO_ROW : tokens[row][rank];
    }
    __syncthreads();
    if (col >= cols) return;
    float own[FEATURES], sums[FEATURES + 1] = {};
    UNROLL for (int i = 0; i < FEATURES; i++) own[i] = weight[col][i];
    const float own_bias = bias.first[col];
    if (!d_weight) {
        _Pragma("unroll 8") for (int at = 0; at < count; at++) {
            const float x = linear(inputs[at], own, own_bias);
            hidden[first + at][col] = to_bf16(x * sigmoid(x));
        }
        return;
    }
    _Pragma("unroll 8") for (int at = 0; at < count; at++) {
        const float gradient = inputs[at][FEATURES] * to_f32(hidden[first + at][col]) * slope_of_silu(linear(inputs[at], own, own_bias));
        UNROLL for (int i = 0; i < FEATURES; i++) sums[i] += gradient * inputs[at][i];
        sums[FEATURES] += gradient;
    }
    UNROLL for (int i = 0; i < FEATURES; i++) atomicAdd(d_weight[col] + i, sums[i]);
    atomicAdd(d_bias.first + col, sums[FEATURES]);
}

// A block per slot, and a warp per candidate.
extern "C" __global__ void __launch_bounds__(1024)
by_slots(Rows<const u32> slot_rows, i64 slots, i64 ranks, Rows<const float> values, Rows<const float> outcomes,
         Rows<const float> norm_weight, Rows<const float> norm_bias, Rows<const float> weight, Rows<const float> bias,
         Rows<const bf16> d_hidden, i64 cols, Rows<float> d_norm_weight, Rows<float> d_norm_bias, Rows<float> d_values,
         Rows<float> d_logsumexps) {
    // For each candidate: the terms of the norm's weight and bias, and the gradients of its log-probability and its gap.
    __shared__ float terms[32][2 * FEATURES + 2];
    const u32 row = row_of(slot_rows, slots, blockIdx.x);
    if (row == NO_ROW) return;
    const int lane = threadIdx.x % 32, rank = threadIdx.x / 32;
    const Features features(values, outcomes, row, rank, ranks);
    float inputs[FEATURES], d_inputs[FEATURES] = {};
    UNROLL for (int i = 0; i < FEATURES; i++) inputs[i] = features.normed[i] * norm_weight.first[i] + norm_bias.first[i];
    _Pragma("unroll 4") for (int col = lane; col < cols; col += 32) {
        const float slope = slope_of_silu(linear(inputs, weight[col], bias.first[col]));
        const float gradient = to_f32(d_hidden[blockIdx.x * ranks + rank][col]) * slope;
        UNROLL for (int i = 0; i < FEATURES; i++) d_inputs[i] += gradient * weight[col][i];
    }
    float mean = 0.f, along = 0.f, d_raw[FEATURES];
    UNROLL for (int i = 0; i < FEATURES; i++) {
        d_inputs[i] = lanes_sum<32>(d_inputs[i]);
        d_raw[i] = d_inputs[i] * norm_weight.first[i];
        mean += d_raw[i] / FEATURES, along += d_raw[i] * features.normed[i] / FEATURES;
    }
    if (lane == 0) {
        UNROLL for (int i = 0; i < FEATURES; i++) {
            terms[rank][i] = d_inputs[i] * features.normed[i], terms[rank][FEATURES + i] = d_inputs[i];
            d_raw[i] = (d_raw[i] - mean - along * features.normed[i]) * features.inverse_deviation;
        }
        terms[rank][2 * FEATURES] = d_raw[0] + d_raw[1] * features.probability, terms[rank][2 * FEATURES + 1] = d_raw[2];
    }
    __syncthreads();
    if (rank != 0) return;
    float sum = 0.f;
    for (int other = 0; other < ranks && lane < 2 * FEATURES + 2; other++) sum += terms[other][lane];
    if (lane < FEATURES) atomicAdd(d_norm_weight.first + lane, sum);
    else if (lane < 2 * FEATURES) atomicAdd(d_norm_bias.first + lane - FEATURES, sum);
    else if (lane == 2 * FEATURES) *d_logsumexps[row] = -sum;
    const float of_gaps = __shfl_sync(ALL_LANES, sum, 2 * FEATURES + 1);
    if (lane < ranks) d_values[row][lane] = terms[lane][2 * FEATURES] + terms[lane][2 * FEATURES + 1] - (lane == 0 ? of_gaps : 0.f);
}
