// The columns of the terms, which have a row per slot, and of their sums.
constexpr int PLACE = 0, COUNTS = 1, LOSS = 2, CORRECT = 3, SCALE = 0, COUNT = 1, MEAN = 2;

// The cosine of two rows, by a whole warp. A row that is shorter than `eps` is divided by that.
struct Cosine {
    float value, of_query, of_key;
    bool query_is_unit, key_is_unit;

    INLINE Cosine(const bf16* query, const bf16* key, int width, float eps) {
        float both = 0.f, queries = 0.f, keys = 0.f;
        for (int col = threadIdx.x % 32 * 8; col < width; col += 32 * 8) {
            const Eight q = load(query + col), k = load(key + col);
            both += dot(q, k), queries += dot(q, q), keys += dot(k, k);
        }
        queries = sqrtf(lanes_sum<32>(queries)), keys = sqrtf(lanes_sum<32>(keys));
        of_query = 1.f / fmaxf(queries, eps), of_key = 1.f / fmaxf(keys, eps);
        query_is_unit = queries > eps, key_is_unit = keys > eps;
        value = lanes_sum<32>(both) * of_query * of_key;
    }
};

INLINE int first_lane(bool holds) { return __ffs(__ballot_sync(ALL_LANES, holds)) - 1; }

// One block, so that the sums have a fixed order. A warp takes a block of the lattice, with a lane for each slot.
extern "C" __global__ void __launch_bounds__(1024)
find_labels(Rows<const u32> slot_rows, i64 slots, i64 ranks, i64 blocks, Rows<const u32> tokens, Rows<const u32> labels,
            Rows<const float> weights, Rows<float> terms, Rows<float> sums) {
    const int lane = threadIdx.x % 32;
    float weight = 0.f, count = 0.f;
    for (int block = threadIdx.x / 32; block < blocks; block += 32) {
        const int slot = block * slots + lane;
        const u32 row = lane < slots ? row_of(slot_rows, slots, slot) : NO_ROW;
        int place = -1;
        if (row != NO_ROW) {
            weight += *weights[row];
            const u32 label = *labels[row];
            _Pragma("unroll 8") for (int rank = 0; rank < ranks; rank++) if (tokens[row][rank] == label) place = rank;
        }
        const int absent = first_lane(row == NO_ROW), missed = first_lane(place < 0);
        const bool counts = absent == slots && lane < missed;
        count += counts;
        if (lane < slots) terms[slot][PLACE] = place, terms[slot][COUNTS] = counts;
    }
    weight = block_sum(weight), count = fmaxf(block_sum(count), 1.f);
    if (threadIdx.x == 0) sums.first[SCALE] = weight / count, sums.first[COUNT] = count;
}

// A block per slot, and a warp per candidate. It writes the gradient of its own candidates' in vectors, and of the out
// vectors of the slot before.
extern "C" __global__ void __launch_bounds__(1024)
learn(Rows<const u32> slot_rows, i64 slots, i64 ranks, Rows<const bf16> starts, Rows<const bf16> factors, i64 width, float scale,
      float eps, Rows<const u32> tokens, Rows<const bf16> teacher, Rows<const u32> of_slots, float share, Rows<float> terms,
      Rows<const float> sums, Rows<bf16> d_starts, Rows<bf16> d_factors) {
    __shared__ float cosines[32], of_keys[32];
    const int lane = threadIdx.x % 32, rank = threadIdx.x / 32, slot = blockIdx.x, block = slot / (int)slots, at = slot % (int)slots;
    const i64 first = slot * ranks;
    const int place = terms[slot][PLACE], before = at == 0 ? 0 : max((int)terms[slot - 1][PLACE], 0);
    const bool counts = terms[slot][COUNTS] != 0.f;
    const bf16 *query = at == 0 ? starts[block] : factors[first - ranks + before], *key = factors[first + rank] + width;
    const Cosine own(query, key, width, eps);
    if (lane == 0) cosines[rank] = own.value, of_keys[rank] = own.of_key;
    __syncthreads();

    // From here each warp has a lane for each candidate.
    const float cosine = lane < ranks ? cosines[lane] : 0.f, score = lane < ranks ? scale * cosine : MINUS_INFINITY;
    const float top = lanes_max<32>(score), logsumexp = top + logf(lanes_sum<32>(__expf(score - top))), p = __expf(score - logsumexp);
    const u32 row = row_of(slot_rows, slots, slot);
    const float wanted = counts && lane < ranks ? to_f32(teacher[*of_slots[row]][tokens[row][lane]]) : 0.f;
    const float gap = fmaxf(__shfl_sync(ALL_LANES, wanted, max(place, 0)) - wanted, 0.f), penalty = lanes_sum<32>(p * gap);
    const float of_label = __shfl_sync(ALL_LANES, score, max(place, 0));
    const int chosen = first_lane(score == top);
    if (threadIdx.x == 0) {
        terms[slot][LOSS] = counts ? share * (logsumexp - of_label + penalty) : 0.f;
        terms[slot][CORRECT] = place >= 0 && chosen == place;
    }
    if (!d_factors) return;

    const float slope = counts ? sums.first[SCALE] * share * scale * (p * (1.f + gap - penalty) - (lane == place)) : 0.f;
    const float own_slope = __shfl_sync(ALL_LANES, slope, rank), along = own.query_is_unit ? lanes_sum<32>(slope * cosine) : 0.f;
    const float of_each = lane < ranks ? slope * of_keys[lane] : 0.f;
    bf16* d_query = at > 0 ? d_factors[first - ranks + rank] : rank == 0 ? d_starts[block] : nullptr;
    for (int start = 0; start < width; start += 32 * 8) {
        const int col = min(start + lane * 8, (int)width - 8);
        const Eight q = load(query + col);
        Eight d_key = load(key + col), gradient = {};
        EACH(i) d_key[i] = own_slope * own.of_key * (q[i] * own.of_query - (own.key_is_unit ? own.value * own.of_key * d_key[i] : 0.f));
        if (rank == before && counts) {
            for (int other = 0; other < ranks; other++) {
                const float factor = __shfl_sync(ALL_LANES, of_each, other);
                const Eight k = load(factors[first + other] + width + col);
                EACH(i) gradient[i] += factor * k[i];
            }
            EACH(i) gradient[i] = own.of_query * (gradient[i] - along * own.of_query * q[i]);
        }
        if (start + lane * 8 >= width) continue;
        store(d_factors[first + rank] + width + col, d_key);
        if (d_query) store(d_query + col, gradient);
        if (at == slots - 1) store(d_factors[first + rank] + col, Eight{});
    }
}

extern "C" __global__ void __launch_bounds__(1024) average(Rows<const float> terms, i64 count, Rows<float> sums) {
    float sum = 0.f;
    GRID_LOOP(slot, count) sum += terms[slot][LOSS];
    sum = block_sum(sum);
    if (threadIdx.x == 0) sums.first[MEAN] = sum / sums.first[COUNT];
}

// A thread per candidate.
extern "C" __global__ void
merge(Rows<const u32> slot_rows, i64 slots, i64 ranks, i64 candidates, Rows<const u32> tokens, Rows<const float> terms,
      Rows<const float> sums, Rows<const float> d_values, Rows<float> outcomes, Rows<bf16> d_logits) {
    GRID_LOOP(candidate, candidates) {
        const int slot = candidate / ranks, rank = candidate % ranks;
        const u32 row = row_of(slot_rows, slots, slot);
        if (row == NO_ROW) continue;
        if (rank == 0) outcomes[row][0] += sums.first[MEAN], outcomes[row][1] = terms[slot][CORRECT];
        bf16* gradient = d_logits[row] + tokens[row][rank];
        if (d_values) *gradient = to_bf16(to_f32(*gradient) + d_values[row][rank]);
    }
}

// A block for each candidate of the slot before, and a warp for each of this slot's.
extern "C" __global__ void __launch_bounds__(1024)
successors(Rows<const u32> slot_rows, i64 slots, i64 ranks, Rows<const bf16> starts, Rows<const bf16> factors, i64 width,
           float scale, float eps, Rows<u32> next) {
    __shared__ float scores[32];
    const int lane = threadIdx.x % 32, rank = threadIdx.x / 32, slot = blockIdx.x / (int)ranks;
    const bf16* query = slot % (int)slots == 0 ? starts[slot / (int)slots] : factors[blockIdx.x - ranks];
    const Cosine own(query, factors[slot * ranks + rank] + width, width, eps);
    if (lane == 0) scores[rank] = scale * own.value;
    __syncthreads();
    const float score = lane < ranks ? scores[lane] : MINUS_INFINITY, top = lanes_max<32>(score);
    const int chosen = first_lane(score == top);
    if (threadIdx.x == 0) *next[blockIdx.x] = isfinite(top) ? chosen : NO_ROW;
}

// A warp per block of the lattice. Each lane reads one choice of every slot before the walk begins.
extern "C" __global__ void walk(Rows<const u32> slot_rows, i64 slots, i64 ranks, Rows<const u32> next, Rows<const u32> tokens,
                                Rows<const u32> ids, Rows<u32> out) {
    __shared__ u32 choices[32][32];
    const int lane = threadIdx.x, first = blockIdx.x * slots;
    for (int at = 0; at < slots && lane < ranks; at++) choices[at][lane] = *next[(first + at) * ranks + lane];
    const u32 anchor = *slot_rows[first + blockIdx.x];
    if (lane == 0 && anchor != NO_ROW) *out[anchor] = *ids[anchor];
    __syncwarp();
    u32 chosen = 0;
    for (int at = 0; at <= lane && at < slots && chosen != NO_ROW; at++) chosen = choices[at][chosen];
    const u32 row = lane < slots ? row_of(slot_rows, slots, first + lane) : NO_ROW;
    if (row != NO_ROW) *out[row] = chosen == NO_ROW ? NO_ROW : tokens[row][chosen];
}
