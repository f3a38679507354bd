// One block per slot. The first visit to the row finds its maximum, its sum and the best token; the second, served
// by the L2 cache, turns it into its gradient.

// Eight logits, with those past the vocabulary at minus infinity. Rows are padded to a multiple of eight.
INLINE Eight logits_at(const bf16* row, int col, int vocabulary) {
    Eight x = load(row + col);
    if (col + 8 > vocabulary) EACH(i) if (col + i >= vocabulary) x[i] = MINUS_INFINITY;
    return x;
}

extern "C" __global__ void __launch_bounds__(THREADS)
cross_entropy(Rows<bf16> logits, i64 vocabulary, Rows<const u32> labels, Rows<const float> weights, Rows<float> outcomes) {
    bf16* row = logits[blockIdx.x];
    const u32 label = *labels[blockIdx.x];
    const float weight = *weights[blockIdx.x], of_label = widen(row[min(label, (u32)vocabulary - 1)]);
    float top = -1e30f, sum = 0.f;
    int best = 0;
    _Pragma("unroll 4") for (int col = threadIdx.x * 8; col < vocabulary; col += THREADS * 8) {
        const Eight x = logits_at(row, col, vocabulary);
        float here = x[0];
        EACH(i) here = fmaxf(here, x[i]);
        if (here > top) {
            EACH(i) if (x[7 - i] == here) best = col + 7 - i;
            sum *= fast_exp2((top - here) * LOG2_E);
            top = here;
        }
        EACH(i) sum += fast_exp2((x[i] - top) * LOG2_E);
    }
    const float row_top = block_max(top);
    const float log_sum = row_top + logf(block_sum(sum * fast_exp2((top - row_top) * LOG2_E)));
    // Among equals the lowest token wins. Token ids are exact in a float up to 2^24.
    const float winner = -block_max(top == row_top ? -(float)best : MINUS_INFINITY);
    if (threadIdx.x == 0) {
        outcomes[blockIdx.x][0] = log_sum - of_label;
        outcomes[blockIdx.x][1] = winner == (float)label;
    }
    // From the end, which is the part most likely to be in the cache still.
    const int last = (vocabulary - 1) / 8 * 8;
    _Pragma("unroll 4") for (int col = last - threadIdx.x * 8; col >= 0; col -= THREADS * 8) {
        Eight x = logits_at(row, col, vocabulary);
        EACH(i) x[i] = weight * (fast_exp2((x[i] - log_sum) * LOG2_E) - (col + i == label));
        store(row + col, x);
    }
}
