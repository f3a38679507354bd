// Compiled for EXPERTS experts, of which a token takes TOP_K, from KEPT_GROUPS of GROUPS groups. SIGMOID selects the
// scores, and TILE is the most slots in a tile.
constexpr int PER_LANE = (EXPERTS + 31) / 32, GROUP_SIZE = EXPERTS / GROUPS;
#define EACH_EXPERT(i, expert) \
    UNROLL for (int i = 0; i < PER_LANE; i++) if (const int expert = 32 * i + lane; expert < EXPERTS)

// Keys are ordered as the floats are. They are above 0 even for NaN, so a token always gets TOP_K different experts.
INLINE u32 key_of(float x) {
    const u32 bits = __float_as_uint(x);
    return max(bits >> 31 ? ~bits : bits | 0x80000000u, 1u);
}

// Removes the greatest key of the warp, the first among equals, and returns its index.
template <int N> INLINE int take_greatest(u32 (&keys)[N], int lane) {
    u32 best = 0, at = 0;
    UNROLL for (int i = 0; i < N; i++) if (keys[i] > best) best = keys[i], at = 32 * i + lane;
    const u32 greatest = __reduce_max_sync(ALL_LANES, best);
    at = __reduce_min_sync(ALL_LANES, best == greatest ? at : ~0u);
    UNROLL for (int i = 0; i < N; i++) if (at == 32 * i + lane) keys[i] = 0;
    return at;
}

INLINE float score_of(float logit) { return SIGMOID ? 1.f / (1.f + expf(-logit)) : logit; }

// A warp per token. `ranks` numbers each expert's tokens in no fixed order, on which no result depends.
extern "C" __global__ void __launch_bounds__(1024)
choose(Rows<const float> logits, Rows<const float> bias, Rows<const float> expert_scales, i64 tokens, i64 normalises,
       float scale, Rows<u32> chosen, Rows<float> weights, Rows<u32> ranks, Rows<u32> counts) {
    __shared__ u32 own_counts[EXPERTS];
    const int lane = threadIdx.x % 32;
    const i64 token = (i64)blockIdx.x * 32 + threadIdx.x / 32;
    const bool has_choice = token < tokens && lane < TOP_K;
    if (threadIdx.x < EXPERTS) own_counts[threadIdx.x] = 0;
    __syncthreads();
    u32 own = 0, rank = 0;
    if (token < tokens) {
        const float* row = logits[token];
        auto merit = [&](int expert) { return score_of(row[expert]) + (bias ? bias.first[expert] : 0.f); };
        u32 kept = GROUPS == 1;
        if constexpr (GROUPS > 1) {
            float first = MINUS_INFINITY, second = MINUS_INFINITY;
            for (int i = 0; lane < GROUPS && i < GROUP_SIZE; i++) {
                const float value = merit(lane * GROUP_SIZE + i);
                second = fmaxf(second, fminf(first, value)), first = fmaxf(first, value);
            }
            u32 keys[1] = {lane < GROUPS ? key_of(first + second) : 0};
            for (int i = 0; i < KEPT_GROUPS; i++) kept |= 1u << take_greatest(keys, lane);
        }
        u32 keys[PER_LANE] = {};
        EACH_EXPERT(i, expert) keys[i] = kept >> expert / GROUP_SIZE & 1 ? key_of(merit(expert)) : 0;
        for (int choice = 0; choice < TOP_K; choice++)
            if (const int expert = take_greatest(keys, lane); lane == choice) own = expert;

        float weight = score_of(row[own]), total = 0.f;
        if (!SIGMOID) {
            const float top = __shfl_sync(ALL_LANES, weight, 0);
            weight = expf(weight - top);
            EACH_EXPERT(i, expert) total += expf(row[expert] - top);
        }
        if (normalises) total = has_choice ? weight : 0.f;
        if (normalises || !SIGMOID) weight /= lanes_sum<32>(total) + 1e-20f;
        if (has_choice) {
            chosen[token][lane] = own;
            weights[token][lane] = weight * scale * (expert_scales ? expert_scales.first[own] : 1.f);
            rank = atomicAdd(own_counts + own, 1);
        }
    }
    __syncthreads();
    if (threadIdx.x < EXPERTS && own_counts[threadIdx.x])
        own_counts[threadIdx.x] = atomicAdd(counts.first + threadIdx.x, own_counts[threadIdx.x]);
    __syncthreads();
    if (has_choice) ranks[token][lane] = own_counts[own] + rank;
}

// Turns ranks into slots. The first block lists the tiles too.
extern "C" __global__ void __launch_bounds__(256)
place(Rows<const u32> chosen, Rows<const u32> counts, i64 tokens, i64 most_tiles, Rows<u32> slots, Rows<u32> slot_tokens,
      Rows<int4> tiles) {
    __shared__ u32 first_slot[32 * PER_LANE + 1], first_tile[32 * PER_LANE + 1];
    if (threadIdx.x < 64) {
        const int lane = threadIdx.x % 32;
        u32* sums = threadIdx.x < 32 ? first_slot : first_tile;
        u32 own[PER_LANE] = {}, before = sums[0] = 0;
        EACH_EXPERT(i, expert) own[i] = threadIdx.x < 32 ? counts.first[expert] : (counts.first[expert] + TILE - 1) / TILE;
        UNROLL for (int i = 0; i < PER_LANE; i++) {
            UNROLL for (int step = 1; step < 32; step *= 2)
                if (const u32 lower = __shfl_up_sync(ALL_LANES, own[i], step); lane >= step) own[i] += lower;
            sums[32 * i + lane + 1] = before + own[i];
            before += __shfl_sync(ALL_LANES, own[i], 31);
        }
    }
    __syncthreads();
    GRID_LOOP(i, tokens * TOP_K) {
        const u32 slot = slots[i / TOP_K][i % TOP_K] += first_slot[chosen[i / TOP_K][i % TOP_K]];
        slot_tokens.first[slot] = i / TOP_K;
    }
    if (blockIdx.x > 0) return;
    for (int expert = threadIdx.x; expert < EXPERTS; expert += 256)
        for (int slot = first_slot[expert], end = first_slot[expert + 1], tile = first_tile[expert]; slot < end; slot += TILE)
            tiles.first[tile++] = make_int4(expert, slot, min(end - slot, TILE), 0);
    for (int tile = first_tile[EXPERTS] + threadIdx.x; tile < most_tiles; tile += 256) tiles.first[tile] = make_int4(0, 0, 0, 0);
}
