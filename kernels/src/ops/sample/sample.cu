// Orders bf16 values as whole numbers.
INLINE int rank_of(bf16 value) { return value.bits & 0x8000 ? 0xffff - value.bits : 0x8000 + value.bits; }

// Calls `visit(token, logit)` for this thread's share of a row.
template <class Visit> INLINE void each_logit(const bf16* row, int count, Visit visit) {
    _Pragma("unroll 4") for (int col = threadIdx.x * 8; col < count; col += blockDim.x * 8) {
        const uint4 raw = *(const uint4*)(row + col);
        EACH(i) if (col + i < count) visit(col + i, ((const bf16*)&raw)[i]);
    }
}

// The highest rank from `low` on such that the tokens of that rank or more have `enough` of `weigh(logit)` between them.
template <class Weigh> INLINE int cut(const bf16* row, int count, int low, float enough, Weigh weigh) {
    for (int high = 0x10000; high - low > 1;) {
        const int middle = (low + high) / 2;
        float sum = 0.f;
        each_logit(row, count, [&](int, bf16 logit) { if (rank_of(logit) >= middle) sum += weigh(to_f32(logit)); });
        (block_sum(sum) >= enough ? low : high) = middle;
    }
    return low;
}

// A block per row.
extern "C" __global__ void __launch_bounds__(1024)
sample(Rows<const bf16> logits, i64 count, float temperature, i64 top_k, float top_p, Rows<const u32> seeds, Rows<u32> out) {
    const bf16* row = logits[blockIdx.x];
    const u64 seed = seeds[blockIdx.x][0] | (u64)seeds[blockIdx.x][1] << 32;
    int least = 0;
    if (temperature > 0.f && top_k < count) least = cut(row, count, 0, top_k, [](float) { return 1.f; });
    if (temperature > 0.f && top_p < 1.f) {
        float top = MINUS_INFINITY, sum = 0.f;
        each_logit(row, count, [&](int, bf16 logit) { top = fmaxf(top, to_f32(logit)); });
        top = block_max(top);
        auto weigh = [&](float logit) { return __expf((logit - top) / temperature); };
        each_logit(row, count, [&](int, bf16 logit) { if (rank_of(logit) >= least) sum += weigh(to_f32(logit)); });
        least = cut(row, count, least, top_p * block_sum(sum), weigh);
    }
    float best = MINUS_INFINITY, chosen = 0.f;
    each_logit(row, count, [&](int token, bf16 logit) {
        float score = to_f32(logit);
        if (temperature > 0.f) {
            u64 bits = seed + token * 0x9e3779b97f4a7c15ull;
            bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
            bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
            const float uniform = fminf(((u32)((bits ^ bits >> 31) >> 32) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f);
            score = rank_of(logit) >= least ? score / temperature - logf(-log1pf(-uniform)) : MINUS_INFINITY;
        }
        if (score > best) best = score, chosen = token;
    });
    // Ids are under 2^24, so a float holds them. The first of equals wins.
    const float top = block_max(best), first = -block_max(best == top ? -chosen : MINUS_INFINITY);
    if (threadIdx.x == 0) *out[blockIdx.x] = isfinite(top) ? (u32)first : 0xffffffffu;
}
