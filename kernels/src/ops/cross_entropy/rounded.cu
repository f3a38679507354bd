// The loss against a label, with its gradient rounded to FP8. The logits stay, and with SCALED still lack their scales.
// Their number is a multiple of 16. Instructions limit it as much as memory does, so whatever all logits of a row are
// multiplied by is part of the exponential's multiply-add.
constexpr int AT_ONCE = 2, BLOCKS = SCALED ? 3 : __CUDA_ARCH__ == 900 ? 2 : 1;

// A thread's share of a row's softmax.
struct Softmax {
    // `sum` is that of 2 to the power of `logit * rate - offset`, and `best` is the first piece that has `top`.
    float rate, top = MINUS_INFINITY, offset = -1e30f, sum = 0.f;
    int best = 0;

    // Only the first `count` pieces are new.
    INLINE void add(const Eight* x, const int* cols, int count) {
        UNROLL for (int n = 0; n < AT_ONCE; n++) {
            const float before = top;
            EACH(i) top = fmaxf(top, x[n][i]);
            best = top > before ? cols[n] : best;
        }
        const float raised = fmaxf(offset, top * rate);
        sum *= fast_exp2(offset - raised), offset = raised;
        UNROLL for (int n = 0; n < AT_ONCE; n++) if (n < count) EACH(i) sum += fast_exp2(fmaf(x[n][i], rate, -offset));
    }

    // Makes it the whole block's. Token ids are exact in a float up to 2^24.
    INLINE void join() {
        const float highest = block_max(top), raised = __fmul_rn(highest, rate);
        best = -block_max(top == highest ? -(float)best : MINUS_INFINITY);
        sum = block_sum(sum * fast_exp2(offset - raised)), offset = raised, top = highest;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
rounded_cross_entropy(Rows<const bf16> logits, Rows<const float> of_rows, Rows<const float> of_cols, i64 vocabulary,
                      Rows<const u32> labels, Rows<const float> weights, Rows<float> outcomes, float least,
                      Rows<unsigned char> rounded, Rows<float> scales) {
    const bf16* row = logits[blockIdx.x];
    const int last = vocabulary - 8;
    const float of_row = SCALED ? of_rows.first[blockIdx.x] : 1.f;
    // Calls `use` with AT_ONCE pieces, their columns, and how many of them are new. The second visit starts from the end,
    // which is the part most likely to be in the cache still.
    auto each_piece = [&](bool is_second, auto use) {
        auto take = [&](int first, int count) {
            int cols[AT_ONCE];
            uint4 raw[AT_ONCE];
            UNROLL for (int n = 0; n < AT_ONCE; n++) {
                const int at = first + min(n, count - 1) * THREADS * 8;
                cols[n] = is_second ? last - at : at;
                raw[n] = is_second ? __ldcs((const uint4*)(row + cols[n])) : __ldcg((const uint4*)(row + cols[n]));
            }
            Eight x[AT_ONCE];
            UNROLL for (int n = 0; n < AT_ONCE; n++) {
                const Eight of_col = SCALED ? load(of_cols.first + cols[n]) : Eight{};
                x[n] = unpack(raw[n]);
                if (SCALED) EACH(i) x[n][i] = __fmul_rn(x[n][i], of_col[i]);
            }
            use(x, cols, count);
        };
        int first = threadIdx.x * 8;
        _Pragma("unroll 1") for (; first + (AT_ONCE - 1) * THREADS * 8 <= last; first += AT_ONCE * THREADS * 8) take(first, AT_ONCE);
        if (first <= last) take(first, (last - first) / (THREADS * 8) + 1);
    };
    auto logit = [&](int col) { return __fmul_rn(to_f32(row[col]), SCALED ? of_cols.first[col] : 1.f); };

    Softmax softmax{of_row * LOG2_E};
    each_piece(false, [&](const Eight* x, const int* cols, int count) { softmax.add(x, cols, count); });
    const int label = min(*labels[blockIdx.x], (u32)vocabulary - 1);
    const float weight = *weights[blockIdx.x], of_label = logit(label) * of_row;
    softmax.join();
    const float log2_sum = softmax.offset + log2f(softmax.sum), logsumexp = log2_sum / LOG2_E;
    // No token's probability is above what the label's lacks of 1, so the largest gradient is known already.
    const float lack = 1.f - __expf(of_label - logsumexp);
    const float scale = fmaxf(fabsf(weight) * fmaxf(lack, 1e-5f) / LARGEST, least), factor = weight / scale;
    if (threadIdx.x == 0) {
        // Among equals the lowest token wins.
        int best = -1;
        EACH(i) if (logit(softmax.best + 7 - i) == softmax.top) best = softmax.best + 7 - i;
        *(float4*)outcomes[blockIdx.x] = make_float4(logsumexp - of_label, best == label, of_label, logsumexp);
        scales.first[blockIdx.x] = scale;
    }
    const float term = log2f(fabsf(factor)) - log2_sum, at_label = -lack * factor;
    const u32 signs = factor < 0.f ? 0x80808080 : 0;
    each_piece(true, [&](Eight* x, const int* cols, int) {
        UNROLL for (int n = 0; n < AT_ONCE; n++) {
            Eight& p = x[n];
            EACH(i) p[i] = fast_exp2(fmaf(p[i], softmax.rate, term));
            const uint2 bytes = {round_four(p[0], p[1], p[2], p[3]) ^ signs, round_four(p[4], p[5], p[6], p[7]) ^ signs};
            __stcs((uint2*)(rounded[blockIdx.x] + cols[n]), bytes);
        }
    });
    __syncthreads();
    if (threadIdx.x == 0) rounded[blockIdx.x][label] = round_four(at_label, 0.f, 0.f, 0.f);
}
