// A block takes one value head of one row a token further. The stored matrix S lags behind by the backlog's updates:
//   state = (all their decays) S + sum over j of (the decays after j) k_j u_jT
// So the key and the query meet S in one streaming read, and S is rewritten only when the backlog is full.
constexpr int THREADS = KEY_DIM > VALUE_DIM ? KEY_DIM : VALUE_DIM, MATRIX = KEY_DIM * VALUE_DIM;
// A thread has four columns, and a group of LANES threads every GROUPS-th row.
constexpr int LANES = VALUE_DIM / 4, GROUPS = THREADS / LANES, IN_WARP = LANES < 32 ? LANES : 32;

struct Backlog {
    // The tokens since the prefill. They also tell where the latest lies in the convolution's history, which is a ring.
    int tokens;
    float decays[31], keys[UPDATES][KEY_DIM], updates[UPDATES][VALUE_DIM];
};

INLINE void add_scaled(float4& sum, float factor, float4 x) {
    sum.x += factor * x.x, sum.y += factor * x.y, sum.z += factor * x.z, sum.w += factor * x.w;
}

extern "C" __global__ void __launch_bounds__(THREADS, 640 / THREADS)
decode(Rows<const bf16> x, Rows<const float> taps, Rows<const bf16> a, Rows<const bf16> b, Rows<const float> a_log,
       Rows<const float> dt_bias, Rows<const int> runs, Rows<float> states, Rows<float> backlogs, i64 key_heads,
       Rows<bf16> out) {
    __shared__ float2 key_and_query[KEY_DIM];
    __shared__ __align__(16) float weighted_keys[KEY_DIM][UPDATES], sums[GROUPS][2][VALUE_DIM];
    const Run run = run_at(runs, blockIdx.y);
    const int head = blockIdx.x, t = threadIdx.x, key_head = head / (gridDim.x / key_heads), group = t / LANES;
    float* state = states[(i64)run.slot * gridDim.x + head];
    Backlog& backlog = *(Backlog*)backlogs[(i64)run.slot * gridDim.x + head];
    asm volatile("prefetch.global.L2 [%0];" ::"l"(state + t * 32));
    const bool is_new = run.position == 0;
    const int tokens = is_new ? 0 : backlog.tokens, pending = tokens % UPDATES;
    const bool folds = tokens > 0 && pending == 0;
    float4* matrix = (float4*)state + t;
    if (is_new) {
        for (int i = t; i < MATRIX + 3 * (2 * KEY_DIM + VALUE_DIM); i += THREADS) state[i] = 0.f;
        __syncthreads();
    }

    // Thread t convolves channel t of the query, the key and the value.
    auto has = [&](int part) { return t < (part < 2 ? KEY_DIM : VALUE_DIM); };
    auto past = [&](int part, int age) -> float& {
        return state[MATRIX + (age + 2 * tokens) % 3 * (2 * KEY_DIM + VALUE_DIM) + part * KEY_DIM + t];
    };
    float y[3] = {}, now[3];
    UNROLL for (int part = 0; part < 3; part++) {
        if (!has(part)) continue;
        const int channel = part * (int)key_heads * KEY_DIM + (part < 2 ? key_head * KEY_DIM : head * VALUE_DIM) + t;
        const float4 w = *(const float4*)taps[channel];
        now[part] = to_f32(x[run.first][channel]);
        y[part] = w.x * past(part, 2) + w.y * past(part, 1) + w.z * past(part, 0) + w.w * now[part];
        y[part] *= sigmoid(y[part]);
    }
    const float gate = to_f32(a[run.first][head]) + dt_bias.first[head], beta = sigmoid(to_f32(b[run.first][head]));
    const float decay = __expf(-__expf(a_log.first[head]) * (gate > 20.f ? gate : log1pf(__expf(gate))));
    // after[j] is the product of the decays that came after update j, and `all` that of all.
    float after[UPDATES], all = 1.f;
    UNROLL for (int j = UPDATES - 1; j >= 0; j--) after[j] = all, all *= folds || j < pending ? backlog.decays[j] : 1.f;
    if (folds && t < KEY_DIM) UNROLL for (int j = 0; j < UPDATES; j++) weighted_keys[t][j] = after[j] * backlog.keys[j][t];
    const float q = y[0] * rsqrtf((block_sum(y[0] * y[0]) + 1e-6f) * KEY_DIM);
    const float k = y[1] * rsqrtf(block_sum(y[1] * y[1]) + 1e-6f);
    if (t < KEY_DIM) key_and_query[t] = make_float2(k, q);
    const float q_dot_k = block_sum(q * k);
    UNROLL for (int part = 0; part < 3; part++) if (has(part)) past(part, 2) = now[part];

    float4 known = {}, result = {};
    auto meet = [&](float2 with, float4 row) { add_scaled(known, with.x, row), add_scaled(result, with.y, row); };
    if (folds) {
        float4 updates[UPDATES];
        UNROLL for (int j = 0; j < UPDATES; j++) updates[j] = ((const float4*)backlog.updates[j])[t % LANES];
        for (int first = 0; first < KEY_DIM / GROUPS; first += 4) {
            float4 old[4];
            UNROLL for (int i = 0; i < 4; i++) old[i] = __ldcs(matrix + (first + i) * THREADS);
            UNROLL for (int i = 0; i < 4; i++) {
                const int row = (first + i) * GROUPS + group;
                float4 next = {};
                add_scaled(next, all, old[i]);
                UNROLL for (int j = 0; j < UPDATES; j++) add_scaled(next, weighted_keys[row][j], updates[j]);
                __stcs(matrix + (first + i) * THREADS, next);
                meet(key_and_query[row], next);
            }
        }
    } else {
        _Pragma("unroll 1") for (int first = 0; first < KEY_DIM / GROUPS; first += 8) {
            float4 rows[8];
            EACH(i) rows[i] = __ldcs(matrix + (first + i) * THREADS);
            EACH(i) meet(key_and_query[(first + i) * GROUPS + group], rows[i]);
        }
        known = {all * known.x, all * known.y, all * known.z, all * known.w};
        result = {all * result.x, all * result.y, all * result.z, all * result.w};
        // Each update is one more row, which the key and the query meet by their dot products with its key.
        UNROLL for (int first = 0; first < UPDATES; first += GROUPS) {
            const int j = first + group;
            float2 with = {};
            float4 update = {};
            float factor = 0.f;
            UNROLL for (int i = 0; i < GROUPS; i++) if (first + i < UPDATES && i == group) factor = after[first + i];
            if (j < pending) {
                update = ((const float4*)backlog.updates[j])[t % LANES];
                UNROLL for (int i = 0; i < KEY_DIM; i += IN_WARP) {
                    const float key = factor * backlog.keys[j][i + t % IN_WARP];
                    with.x += key * key_and_query[i + t % IN_WARP].x, with.y += key * key_and_query[i + t % IN_WARP].y;
                }
            }
            meet(make_float2(lanes_sum<IN_WARP>(with.x), lanes_sum<IN_WARP>(with.y)), update);
        }
    }
    ((float4*)sums[group][0])[t % LANES] = known;
    ((float4*)sums[group][1])[t % LANES] = result;
    __syncthreads();

    if (t < VALUE_DIM) {
        float of_key = 0.f, of_query = 0.f;
        UNROLL for (int i = 0; i < GROUPS; i++) of_key += sums[i][0][t], of_query += sums[i][1][t];
        const float update = beta * (y[2] - decay * of_key);
        out[run.first][head * VALUE_DIM + t] = to_bf16(decay * of_query + q_dot_k * update);
        backlog.updates[pending][t] = update;
    }
    if (t < KEY_DIM) backlog.keys[pending][t] = k;
    if (t == 0) backlog.decays[pending] = decay, backlog.tokens = tokens + 1;
}
