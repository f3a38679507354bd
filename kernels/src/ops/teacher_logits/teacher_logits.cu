// A block per row of the teacher's logits.
extern "C" __global__ void __launch_bounds__(THREADS)
summarise(Rows<const bf16> logits, i64 vocabulary, Rows<float> summaries) {
    const bf16* row = logits[blockIdx.x];
    const Visited seen = visit(row, vocabulary, [](int, const Eight&) {});
    float mean = 0.f;
    _Pragma("unroll 4") for (int col = (vocabulary - 1) / 8 * 8 - threadIdx.x * 8; col >= 0; col -= THREADS * 8) {
        const Eight x = logits_at(row, col, vocabulary);
        mean += expected(probabilities(x, seen.logsumexp), x);
    }
    mean = block_sum(mean);
    float* summary = summaries[blockIdx.x];
    if (threadIdx.x == 0) summary[0] = seen.best, summary[1] = seen.logsumexp, summary[2] = seen.logsumexp - mean;
}

extern "C" __global__ void label(Rows<const float> summaries, Rows<const u32> of_slots, Rows<u32> labels, i64 slots) {
    GRID_LOOP(slot, slots) *labels[slot] = summaries[*of_slots[slot]][0];
}
