// The loss against a label, with its gradient rounded to FP8. The logits stay, and with SCALED still lack their scales.
// Their number is a multiple of 16.
constexpr int AT_ONCE = SCALED ? 4 : 2, BLOCKS = SCALED || __CUDA_ARCH__ == 900 ? 2 : 1;

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
rounded_cross_entropy(Rows<const bf16> logits, Rows<const float> of_rows, Rows<const float> of_cols, i64 vocabulary,
                      Rows<const u32> labels, Rows<const float> weights, Rows<float> outcomes, float least,
                      Rows<unsigned char> rounded, Rows<float> scales) {
    const bf16* row = logits[blockIdx.x];
    const int last = vocabulary - 8, label = min(*labels[blockIdx.x], (u32)vocabulary - 1);
    const float weight = *weights[blockIdx.x], of_row = SCALED ? of_rows.first[blockIdx.x] : 1.f;
    const float of_label = __fmul_rn(to_f32(row[label]), SCALED ? of_cols.first[label] * of_row : 1.f);
    // The second visit starts from the end, which is the part most likely to be in the cache still.
    auto each_piece = [&](bool is_second, auto use) {
        auto column = [&](int at) { return is_second ? max(last - at, 0) : min(at, last); };
        for (int first = threadIdx.x * 8; first <= last; first += AT_ONCE * THREADS * 8) {
            uint4 raw[AT_ONCE];
            UNROLL for (int n = 0; n < AT_ONCE; n++) {
                const uint4* from = (const uint4*)(row + column(first + n * THREADS * 8));
                raw[n] = is_second ? __ldcs(from) : __ldcg(from);
            }
            Eight x[AT_ONCE];
            UNROLL for (int n = 0; n < AT_ONCE; n++) {
                const Eight of_col = SCALED ? load(of_cols.first + column(first + n * THREADS * 8)) : Eight{};
                x[n] = unpack(raw[n]);
                if (SCALED) EACH(i) x[n][i] = __fmul_rn(x[n][i], of_col[i] * of_row);
            }
            UNROLL for (int n = 0; n < AT_ONCE; n++)
                if (first + n * THREADS * 8 <= last) use(column(first + n * THREADS * 8), x[n]);
        }
    };
    Visitor visitor;
    each_piece(false, [&](int col, const Eight& x) { visitor.add(col, x); });
    const Visited seen = visitor.of_block();
    if (threadIdx.x == 0) *(float4*)outcomes[blockIdx.x] = make_float4(seen.logsumexp - of_label, seen.best == (float)label, of_label, seen.logsumexp);
    // No token's probability is above what the label's lacks of 1, so the largest gradient is known already.
    const float peak = fabsf(weight) * fmaxf(1.f - __expf(of_label - seen.logsumexp), 1e-5f);
    const float scale = fmaxf(peak / LARGEST, least), factor = weight / scale;
    if (threadIdx.x == 0) scales.first[blockIdx.x] = scale;
    each_piece(true, [&](int col, Eight x) {
        x = probabilities(x, seen.logsumexp);
        if ((u32)(label - col) < 8) EACH(i) x[i] -= col + i == label;
        EACH(i) x[i] *= factor;
        __stcs((uint2*)(rounded[blockIdx.x] + col), make_uint2(round_four(x[0], x[1], x[2], x[3]), round_four(x[4], x[5], x[6], x[7])));
    });
}
