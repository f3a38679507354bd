// One block per slot. The first visit to the row scores it; the second, served by the L2 cache, turns it into its
// gradient. With SOFT, what is wanted is the teacher's distribution and not the label alone.
extern "C" __global__ void __launch_bounds__(THREADS)
cross_entropy(Rows<bf16> logits, i64 vocabulary, Rows<const u32> labels, Rows<const float> weights, Rows<float> outcomes,
              Rows<const bf16> teacher, Rows<const float> summaries, Rows<const u32> of_slots) {
    bf16* row = logits[blockIdx.x];
    const u32 label = *labels[blockIdx.x], position = SOFT ? *of_slots[blockIdx.x] : 0;
    const float weight = *weights[blockIdx.x], of_label = to_f32(row[min(label, (u32)vocabulary - 1)]);
    const float teachers_logsumexp = SOFT ? summaries[position][1] : 0.f;
    auto wanted = [&](int col) {
        Eight one_hot;
        EACH(i) one_hot[i] = col + i == label;
        return SOFT ? probabilities(logits_at(teacher[position], col, vocabulary), teachers_logsumexp) : one_hot;
    };
    float cross = 0.f;
    const Visited seen = visit(row, vocabulary, [&](int col, const Eight& x) { if (SOFT) cross += expected(wanted(col), x); });
    const float loss = seen.logsumexp - (SOFT ? block_sum(cross) + summaries[position][2] : of_label);
    if (threadIdx.x == 0) *(float4*)outcomes[blockIdx.x] = make_float4(loss, seen.best == (float)label, of_label, seen.logsumexp);
    // From the end, which is the part most likely to be in the cache still.
    const int last = (vocabulary - 1) / 8 * 8;
    _Pragma("unroll 4") for (int col = last - threadIdx.x * 8; col >= 0; col -= THREADS * 8) {
        Eight x = probabilities(logits_at(row, col, vocabulary), seen.logsumexp);
        const Eight aim = wanted(col);
        EACH(i) x[i] = weight * (x[i] - aim[i]);
        store(row + col, x);
    }
}
