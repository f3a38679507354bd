// One block, so that the sums have a fixed order. The totals are in the order of `Totals`.
extern "C" __global__ void tally(Rows<const float> outcomes, i64 counted, Rows<const float> weights, Rows<const u32> slot_rows,
                                 i64 blocks, i64 block_size, float rows, float tokens, i64 per_row, Rows<float> totals) {
    float loss = 0.f, weight = 0.f, correct = 0.f, accepted = 0.f;
    GRID_LOOP(slot, counted) {
        loss += *weights[slot] * outcomes[slot][0];
        weight += *weights[slot];
        correct += outcomes[slot][1];
    }
    GRID_LOOP(block, blocks) {
        for (int slot = 1; slot < block_size; slot++) {
            const u32 at = *slot_rows[block * block_size + slot];
            if (at >= counted || outcomes[at][1] == 0.f) break;
            accepted += 1.f;
        }
    }
    loss = block_sum(loss);
    const float sums[8] = {loss, (per_row ? rows : block_sum(weight)) + 0.f * loss, block_sum(correct), (float)counted,
                           block_sum(accepted), (float)blocks, rows, tokens};
    if (threadIdx.x == 0) EACH(i) totals.first[i] += sums[i];
    // A warp for each slot.
    const int slot = threadIdx.x / 32;
    float seen = 0.f, right = 0.f;
    for (i64 block = threadIdx.x % 32; block < blocks && slot < block_size; block += 32) {
        const u32 at = *slot_rows[block * block_size + slot];
        if (at < counted) seen += 1.f, right += outcomes[at][1];
    }
    seen = lanes_sum<32>(seen), right = lanes_sum<32>(right);
    if (threadIdx.x % 32 == 0) totals.first[8 + slot] += seen, totals.first[40 + slot] += right;
}
