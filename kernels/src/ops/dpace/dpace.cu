// A block per block of slots. Every warp works out the weights, with a lane for each slot.
extern "C" __global__ void dpace(Rows<const float> outcomes, i64 counted, Rows<const u32> slot_rows, i64 block_size,
                                 Rows<float> weights, Rows<bf16> gradient, i64 cols) {
    const int slot = threadIdx.x % 32;
    const u32 at = slot < block_size ? *slot_rows[blockIdx.x * block_size + slot] : ~0u;
    const bool counts = at < counted;
    float reach = counts ? 0.5f + 0.5f * __expf(outcomes[at][2] - outcomes[at][3]) : 1.f;
    UNROLL for (int step = 1; step < 32; step *= 2) {
        const float before = __shfl_up_sync(ALL_LANES, reach, step);
        if (slot >= step) reach *= before;
    }
    float weight = counts ? reach : 0.f;
    UNROLL for (int step = 1; step < 32; step *= 2) {
        const float after = __shfl_down_sync(ALL_LANES, weight, step);
        if (slot + step < 32) weight += after;
    }
    if (counts && threadIdx.x < 32) *weights[at] = weight;
    for (int other = 0; other < block_size && gradient; other++) {
        const u32 row = __shfl_sync(ALL_LANES, at, other);
        const float scale = __shfl_sync(ALL_LANES, weight, other);
        for (int col = threadIdx.x * 8; col < cols && row < counted; col += blockDim.x * 8) {
            Eight values = load(gradient[row] + col);
            EACH(i) values[i] *= scale;
            store(gradient[row] + col, values);
        }
    }
}
