extern "C" __global__ void __launch_bounds__(THREADS)
store_kv(Rows<bf16> q, Rows<bf16> k, Rows<bf16> v, i64 q_heads, i64 kv_heads, Rows<const float> q_weight, float q_eps,
         Rows<const float> k_weight, float k_eps, Rows<const float> angles, Rows<const u32> indices, i64 tokens,
         Rows<Cached> keys, Rows<Cached> values, Rows<float> scales, float least) {
    const NewHeads heads{q, k, v, q_heads, kv_heads, q_weight, q_eps, k_weight, k_eps, tokens, keys, values, scales, least};
    const int token = blockIdx.x, count = q_heads + 2 * kv_heads;
    const u32 index = *indices[token];
    const Rotation rotate(angles[token], angles ? threadIdx.x % LANES * 8 : ROTARY, 1.f);
    for (int first = blockIdx.y * HEADS_AT_ONCE; first < count; first += gridDim.y * HEADS_AT_ONCE) {
        const int wanted = first + threadIdx.x / LANES, number = min(wanted, count - 1);
        heads.finish(token, number, load(heads.at(token, number)), rotate, wanted < count ? index : ~0u);
    }
}
