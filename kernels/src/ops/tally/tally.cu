// One block, so that the sums have a fixed order. The totals are in the order of `Totals`.
extern "C" __global__ void tally(Rows<const float> outcomes, i64 counted, Rows<const float> weights, Rows<const u32> ranks,
                                 i64 blocks, i64 block_size, float rows, float tokens, Rows<float> totals) {
    float loss = 0.f, weight = 0.f, correct = 0.f, accepted = 0.f;
    GRID_LOOP(slot, counted) {
        loss += *weights[slot] * outcomes[slot][0];
        weight += *weights[slot];
        correct += outcomes[slot][1];
    }
    GRID_LOOP(block, blocks) {
        for (int slot = 1; slot < block_size; slot++) {
            const u32 rank = *ranks[block * block_size + slot];
            if (rank >= counted || outcomes[rank][1] == 0.f) break;
            accepted += 1.f;
        }
    }
    const float sums[8] = {block_sum(loss), block_sum(weight), block_sum(correct), (float)counted,
                           block_sum(accepted), (float)blocks, rows, tokens};
    if (threadIdx.x == 0) EACH(i) totals.first[i] += sums[i];
}
