// The gradient of the queries, from scores computed again. It also leaves each row's `d_out . out` in `offsets`, for
// the kernel that does the keys and values.
extern "C" __global__ void __launch_bounds__(THREADS)
attend(Rows<const bf16> q, Rows<const bf16> k, Rows<const bf16> v, Rows<const int4> spans, i64 queries, float scale,
       Rows<const bf16> out, Rows<const float> logsumexps, Rows<const bf16> d_out,
       Rows<float> offsets, Rows<bf16> d_q) {
    const int rows = queries * GROUP, first = first_packed_row();
    const Owned q_tile{0}, d_tile{Owned::BYTES};
    auto k_tile = [](int round) { return Walked{2 * Owned::BYTES + round % 2 * Walked::BYTES}; };
    auto v_tile = [](int round) { return Walked{2 * Owned::BYTES + (2 + round % 2) * Walked::BYTES}; };
    fetch_packed(q_tile, q, first, rows);
    fetch_packed(d_tile, d_out, first, rows);
    const KeyWalk walk(spans, first, rows);
    auto prefetch = [&](int round) {
        if (round >= walk.rounds) return;
        walk.fetch(k_tile(round), k, round), walk.fetch(v_tile(round), v, round);
        commit_copies();
    };
    prefetch(0);

    float logsumexp[BANDS][2], offset[BANDS][2];
    EACH_BAND(b) UNROLL for (int h = 0; h < 2; h++) {
        const int wanted = first + b * BAND + warp_id() * 16 + lane_id() / 4 + 8 * h, row = min(wanted, rows - 1);
        float along = 0.f;
        UNROLL for (int col = 0; col < HEAD; col += 32) {
            const int at = col + lane_id() % 4 * 8;
            along += dot(load(packed_row(out, row) + at), load(packed_row(d_out, row) + at));
        }
        offset[b][h] = lanes_sum<4>(along);
        logsumexp[b][h] = logsumexps[blockIdx.x][row];
        if (wanted < rows && lane_id() % 4 == 0) offsets[blockIdx.x][row] = offset[b][h];
    }

    float result[BANDS][HEAD / 2] = {}, scores[BANDS][STEP / 2], d_scores[BANDS][STEP / 2];
    u32 packed[BANDS][STEP / 4];
    for (int round = 0; round < walk.rounds; round++) {
        await_copies<0>();
        prefetch(round + 1);
        times_transposed(scores, q_tile, k_tile(round));
        EACH_BAND(b) walk.mask(scores[b], walk.spans[b], round);
        times_transposed(d_scores, d_tile, v_tile(round));
        EACH_BAND(b) {
            UNROLL for (int i = 0; i < STEP / 2; i++)
                d_scores[b][i] = fast_exp2(scores[b][i] * (scale * LOG2_E) - logsumexp[b][half_of(i)]) * (d_scores[b][i] - offset[b][half_of(i)]);
            pack_all(packed[b], d_scores[b]);
        }
        add_times(result, packed, k_tile(round));
    }

    __syncthreads();
    EACH_BAND(b) UNROLL for (int i = 0; i < HEAD / 2; i++) result[b][i] *= scale;
    drain_bands<HEAD>(result, [&](int row, int col, uint4 raw) {
        if (first + row < rows) *(uint4*)(packed_row(d_q, first + row) + col) = raw;
    });
}
