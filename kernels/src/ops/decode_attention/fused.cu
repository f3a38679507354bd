// A block takes one row's new token from its projections to the FP8 input of the output projection, with a warp for each
// key head. Between the three steps the heads stay in shared memory.
constexpr int KV_HEADS = THREADS / 32, IN_WARP = 32 / LANES, TURNS = (GROUP + 2 + IN_WARP - 1) / IN_WARP;

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_WARPS / KV_HEADS)
fused(Rows<bf16> q, Rows<bf16> k, Rows<bf16> v, Rows<const float> q_weight, float q_eps, Rows<const float> k_weight,
      float k_eps, Rows<const float> angles, Rows<const u32> indices, i64 tokens, Rows<unsigned char> keys,
      Rows<unsigned char> values, Rows<float> scales, float least_cached, Rows<const int> runs, i64 window, float scale,
      Rows<const bf16> gate, Rows<const float> sinks, float least, Rows<unsigned char> out, Rows<float> out_scales) {
    // A warp's results take the place of its queries.
    __shared__ __align__(16) bf16 queries[WIDTH], new_keys[KV_HEADS * HEAD];
    Run run = run_at(runs, blockIdx.x);
    run.count = 1;
    const int token = run.first, head = threadIdx.x / 32;
    auto store_new_heads = [&] {
        NewHeads heads{q, k, v, KV_HEADS * GROUP, KV_HEADS, q_weight, q_eps, k_weight, k_eps, tokens, keys, values, scales, least_cached};
        // The warp's own are its group's queries, its key and its value.
        auto own = [&](int turn) { return turn * IN_WARP + (int)threadIdx.x % 32 / LANES; };
        auto number = [&](int turn) {
            return own(turn) < GROUP ? head * GROUP + own(turn) : (GROUP + (own(turn) > GROUP)) * KV_HEADS + head;
        };
        uint4 raw[TURNS];
        UNROLL for (int turn = 0; turn < TURNS; turn++) raw[turn] = *(const uint4*)heads.at(token, number(turn));
        const u32 index = *indices[token];
        const Rotation rotate(angles[token], threadIdx.x % LANES * 8, 1.f);
        heads.q = {queries, 0}, heads.k = {new_keys, 0};
        UNROLL for (int turn = 0; turn < TURNS; turn++)
            heads.finish(token, number(turn), unpack(raw[turn]), rotate, own(turn) < GROUP + 2 ? index : ~0u);
        __syncwarp();
        return true;
    };
    const Fp8Attention attention{{queries, 0}, {keys.first, keys.stride}, {scales.first, scales.stride}, tokens, 1, (int)window,
                                 true, scale, {}, gate, sinks, {queries, 0}};
    attention.attend(run, 0, head, 0, store_new_heads);
    __syncthreads();

    Eight result[PER_THREAD];
    Extent extent;
    EACH_PIECE(p, col) extent.add(result[p] = load(queries + col));
    const Scale of_row = extent.of_block().scale(least);
    if (threadIdx.x == 0) out_scales.first[token] = of_row.value;
    EACH_PIECE(p, col) store_rounded(out[token] + col, result[p], of_row.inverse);
}
