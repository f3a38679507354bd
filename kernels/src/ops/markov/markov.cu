// The block's best of its threads' candidates. The first of equals wins. Ids are under 2^24, so a float holds them.
INLINE float2 block_best(float score, float token) {
    const float top = block_max(score);
    return make_float2(top, -block_max(score == top ? -token : MINUS_INFINITY));
}

// A block per run and part of the vocabulary.
extern "C" __global__ void
search(Rows<const bf16> logits, Rows<const bf16> bias, i64 vocabulary, Rows<const int> runs, i64 place, Rows<float> partials) {
    const Run run = run_at(runs, blockIdx.x);
    if (place >= run.count) return;
    float best = MINUS_INFINITY, chosen = 0.f;
    for (int col = (blockIdx.y * blockDim.x + threadIdx.x) * 8; col < vocabulary; col += gridDim.y * blockDim.x * 8) {
        const Eight x = load(logits[run.first + place] + col), added = load(bias[blockIdx.x] + col);
        EACH(i) if (col + i < vocabulary && x[i] + added[i] > best) best = x[i] + added[i], chosen = col + i;
    }
    const float2 found = block_best(best, chosen);
    if (threadIdx.x == 0) partials[blockIdx.x][2 * blockIdx.y] = found.x, partials[blockIdx.x][2 * blockIdx.y + 1] = found.y;
}

// A block per run, with a thread for each part. With no parts, the token is the anchor.
extern "C" __global__ void
advance(Rows<const float> partials, i64 parts, Rows<const int> runs, i64 place, Rows<const u32> ids, Rows<const float> table,
        i64 rank, Rows<bf16> embedded, Rows<u32> out) {
    const Run run = run_at(runs, blockIdx.x);
    if (place >= run.count) return;
    u32 token = *ids[run.first];
    bool is_finite = true;
    if (parts > 0) {
        const float* own = partials[blockIdx.x] + 2 * min((int)threadIdx.x, (int)parts - 1);
        const float2 found = block_best(own[0], own[1]);
        is_finite = isfinite(found.x);
        token = is_finite ? (u32)found.y : 0;
    }
    if (threadIdx.x == 0) *out[run.first + place] = is_finite ? token : 0xffffffffu;
    for (int i = threadIdx.x; i < rank; i += blockDim.x) embedded[blockIdx.x][i] = to_bf16(table[token][i]);
}
