// A warp works on one slot, with a lane for each of its candidates.
struct Selector {
    Rows<u32> tokens;
    Rows<float> values;
    Rows<const bf16> hidden;
    Rows<const float> predecessors, successors;
    i64 count, rank;

    // The score of this lane's candidate, which has this token and logit. Idle lanes get minus infinity.
    INLINE float score(i64 slot, u32 previous, u32 token, float logit) const {
        float own = MINUS_INFINITY;
        _Pragma("unroll 4") for (int candidate = 0; candidate < count; candidate++) {
            const float* successor = successors[__shfl_sync(ALL_LANES, token, candidate)];
            float sum = 0.f;
            for (int i = threadIdx.x; i < rank; i += 32) sum += predecessors[previous][i] * to_f32(hidden[slot][i]) * successor[i];
            sum = lanes_sum<32>(sum);
            if (threadIdx.x == candidate) own = logit + sum;
        }
        return own;
    }
};

// The first lane where a condition holds, or -1.
INLINE int first_lane(bool holds) { return __ffs(__ballot_sync(ALL_LANES, holds)) - 1; }

extern "C" __global__ void
learn(Rows<u32> tokens, Rows<float> values, Rows<const bf16> hidden, Rows<const float> predecessors,
      Rows<const float> successors, i64 count, i64 rank, Rows<const u32> previous, Rows<const u32> labels,
      Rows<const float> weights, Rows<float> outcomes, Rows<bf16> d_logits, Rows<const u32> shortlist) {
    const Selector selector{tokens, values, hidden, predecessors, successors, count, rank};
    const i64 slot = blockIdx.x;
    const int lane = threadIdx.x, own = min(lane, (int)count - 1);
    const u32 label = *labels[slot];
    const int found = first_lane(tokens[slot][own] == label), place = found < 0 ? count - 1 : found;
    const u32 column = own == place ? label : tokens[slot][own], token = shortlist ? *shortlist[column] : column;
    const float score = selector.score(slot, *previous[slot], token, own == place ? outcomes[slot][2] : values[slot][own]);
    const float top = lanes_max<32>(score), logsumexp = top + logf(lanes_sum<32>(__expf(score - top)));
    const int chosen = first_lane(score == top);
    if (lane >= count) return;
    if (lane == place) outcomes[slot][0] += logsumexp - score, outcomes[slot][1] = found >= 0 && chosen == found;
    const float d_score = __expf(score - logsumexp) - (lane == place);
    tokens[slot][lane] = token, values[slot][lane] = d_score;
    d_logits[slot][column] = to_bf16(to_f32(d_logits[slot][column]) + *weights[slot] * d_score);
}

// A block per slot, and a thread per dimension.
extern "C" __global__ void
backward(Rows<u32> tokens, Rows<float> values, Rows<const bf16> hidden, Rows<const float> predecessors,
         Rows<const float> successors, i64 count, i64 rank, Rows<const u32> previous, Rows<const float> weights,
         Rows<bf16> d_hidden, Rows<float> d_predecessors, Rows<float> d_successors) {
    const i64 slot = blockIdx.x;
    const u32 before = *previous[slot];
    for (int i = threadIdx.x; i < rank; i += blockDim.x) {
        const float h = to_f32(hidden[slot][i]), predecessor = predecessors[before][i];
        float d_query = 0.f;
        for (int candidate = 0; candidate < count; candidate++) {
            const u32 token = tokens[slot][candidate];
            const float d = *weights[slot] * values[slot][candidate];
            d_query += d * successors[token][i];
            atomicAdd(d_successors[token] + i, d * predecessor * h);
        }
        atomicAdd(d_predecessors[before] + i, d_query * h);
        d_hidden[slot][i] = to_bf16(d_query * predecessor);
    }
}

// A thread block per block of slots, and a warp per candidate. Each choice waits for the one before, so all rows of the
// codebooks that it can need are asked for at the start.
extern "C" __global__ void __launch_bounds__(1024)
walk(Rows<u32> tokens, Rows<float> values, Rows<const bf16> hidden, Rows<const float> predecessors,
     Rows<const float> successors, i64 count, i64 rank, Rows<const int> runs, Rows<const u32> ids, Rows<u32> out) {
    __shared__ float scores[2][32];
    const Run run = run_at(runs, blockIdx.x);
    const int lane = threadIdx.x % 32, candidate = threadIdx.x / 32, own = min(lane, (int)count - 1), end = run.first + run.count;
    for (int slot = run.first + 1 + lane; slot < end; slot += 32) {
        const u32 token = tokens[slot][candidate];
        for (int i = 0; i < rank; i += 32)
            asm volatile("prefetch.global.L2 [%0]; prefetch.global.L2 [%1];" ::"l"(successors[token] + i), "l"(predecessors[token] + i));
    }
    u32 previous = *ids[run.first], token = tokens[min(run.first + 1, end - 1)][own];
    if (threadIdx.x == 0) *out[run.first] = previous;
    for (int slot = run.first + 1; slot < end; slot++) {
        const u32 next = tokens[min(slot + 1, end - 1)][own];
        const float logit = values[slot][own], *successor = successors[__shfl_sync(ALL_LANES, token, candidate)];
        float sum = 0.f;
        for (int first = lane; first < rank; first += 256) {
            float terms[8];
            EACH(n) {
                const int i = min(first + 32 * n, (int)rank - 1);
                terms[n] = predecessors[previous][i] * to_f32(hidden[slot][i]) * successor[i];
            }
            EACH(n) sum += first + 32 * n < rank ? terms[n] : 0.f;
        }
        sum = lanes_sum<32>(sum);
        if (lane == 0) scores[slot % 2][candidate] = sum;
        __syncthreads();
        const float score = logit + scores[slot % 2][own], top = lanes_max<32>(score);
        previous = __shfl_sync(ALL_LANES, token, max(first_lane(score == top), 0));
        if (threadIdx.x == 0) *out[slot] = isfinite(top) ? previous : 0xffffffffu;
        token = next;
    }
}
