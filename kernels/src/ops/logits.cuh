// Eight logits, with those past the vocabulary at minus infinity. Rows are padded to a multiple of eight.
INLINE Eight logits_at(const bf16* row, int col, int vocabulary) {
    Eight x = load(row + col);
    if (col + 8 > vocabulary) EACH(i) if (col + i >= vocabulary) x[i] = MINUS_INFINITY;
    return x;
}

struct Visited { float logsumexp, best; };

// A block's one visit to a row, which finds its logsumexp and its best token, and calls `also(col, logits)` on the way.
// Among equals the lowest token wins. Token ids are exact in a float up to 2^24.
template <class Also> INLINE Visited visit(const bf16* row, int vocabulary, Also also) {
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
        also(col, x);
    }
    const float row_top = block_max(top);
    const float logsumexp = row_top + logf(block_sum(sum * fast_exp2((top - row_top) * LOG2_E)));
    return {logsumexp, -block_max(top == row_top ? -(float)best : MINUS_INFINITY)};
}

INLINE Eight probabilities(Eight x, float logsumexp) {
    EACH(i) x[i] = fast_exp2((x[i] - logsumexp) * LOG2_E);
    return x;
}

// The sum of probability times logit. The padding has no probability, and a logit of minus infinity.
INLINE float expected(const Eight& probability, const Eight& x) {
    float sum = 0.f;
    EACH(i) sum += probability[i] == 0.f ? 0.f : probability[i] * x[i];
    return sum;
}
