// One block per slot, which visits its row for the logsumexp, with TEACHER again for the overlap, and last to turn it
// into its gradient. Each visit starts where the one before ended, which is the part most likely to be in the cache.
extern "C" __global__ void __launch_bounds__(THREADS)
blended_loss(Rows<bf16> logits, i64 vocabulary, Rows<const u32> labels, Rows<const float> weights, Rows<float> outcomes,
             Rows<const bf16> teacher, Rows<const float> summaries, Rows<const u32> of_slots, float ce, float kl, float tv,
             float eta, Rows<const float> d_logsumexps, Rows<float> overlaps) {
    bf16* row = logits[blockIdx.x];
    const u32 label = *labels[blockIdx.x], position = TEACHER ? *of_slots[blockIdx.x] : 0;
    const float weight = *weights[blockIdx.x], of_label = to_f32(row[min(label, (u32)vocabulary - 1)]);
    const float teachers_logsumexp = TEACHER ? summaries[position][1] : 0.f;
    auto wanted = [&](int col) { return probabilities(logits_at(teacher[position], col, vocabulary), teachers_logsumexp); };
    const Visited seen = visit(row, vocabulary, [](int, const Eight&) {});
    float loss = ce * (seen.logsumexp - of_label), overlap = __expf(of_label - seen.logsumexp), short_of = 0.f;
    if (TEACHER) {
        float cross = 0.f;
        overlap = 0.f;
        _Pragma("unroll 2") for (int col = (vocabulary - 1) / 8 * 8 - threadIdx.x * 8; col >= 0; col -= THREADS * 8) {
            const Eight x = logits_at(row, col, vocabulary), p = wanted(col), q = probabilities(x, seen.logsumexp);
            cross += expected(p, x);
            EACH(i) overlap += fminf(p[i], q[i]), short_of += q[i] < p[i] ? q[i] : 0.f;
        }
        cross = block_sum(cross), overlap = block_sum(overlap), short_of = block_sum(short_of);
        const float moved = kl * (1.f - __expf(-eta * overlap));
        kl -= moved, tv += moved;
        loss += kl * (seen.logsumexp - cross - summaries[position][2]) + tv * (1.f - overlap);
    }
    if (threadIdx.x == 0) {
        *(float4*)outcomes[blockIdx.x] = make_float4(loss, seen.best == (float)label, of_label, seen.logsumexp);
        *overlaps[blockIdx.x] = overlap;
    }
    const float of_all = weight * (ce + kl + tv * short_of) + (d_logsumexps ? *d_logsumexps[blockIdx.x] : 0.f);
    const int last = (vocabulary - 1) / 8 * 8;
    _Pragma("unroll 2") for (int step = threadIdx.x * 8; step <= last; step += THREADS * 8) {
        const int col = TEACHER ? step : last - step;
        const Eight q = probabilities(logits_at(row, col, vocabulary), seen.logsumexp);
        Eight gradient;
        EACH(i) gradient[i] = of_all * q[i] - (col + i == label ? weight * ce : 0.f);
        if (TEACHER) {
            const Eight p = wanted(col);
            EACH(i) gradient[i] -= weight * (kl * p[i] + (q[i] < p[i] ? tv * q[i] : 0.f));
        }
        store(row + col, gradient);
    }
}

// One block per slot.
extern "C" __global__ void __launch_bounds__(THREADS)
score_labels(Rows<const bf16> logits, i64 vocabulary, Rows<const u32> labels, Rows<float> outcomes) {
    const bf16* row = logits[blockIdx.x];
    const u32 label = labels ? *labels[blockIdx.x] : 0;
    const float of_label = to_f32(row[min(label, (u32)vocabulary - 1)]);
    const Visited seen = visit(row, vocabulary, [](int, const Eight&) {});
    if (threadIdx.x == 0)
        *(float4*)outcomes[blockIdx.x] = make_float4(seen.logsumexp - of_label, seen.best == (float)label, of_label, seen.logsumexp);
}
