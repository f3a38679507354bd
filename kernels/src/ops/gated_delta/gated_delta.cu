// The gated delta rule in chunks of 64 tokens (arXiv 2412.06464). With G the running sum of g inside a chunk and S the
// state before it, the chunk's updates U, outputs O and next state are
//   U = T (V - exp(G) K S),   T = (I + A)^-1 diag(beta),   A[i][j] = beta[i] exp(G[i] - G[j]) k[i].k[j] for j < i
//   O = exp(G) Q S + P U,     P[i][j] = exp(G[i] - G[j]) q[i].k[j] for j <= i
//   S = exp(G[last]) S + KT (exp(G[last] - G) U)
// T and P do not depend on S, so `prepare` makes them for all chunks at once, and `scan` is left with products.

constexpr int CHUNK = 64;
using Keys = Tile<CHUNK, KEY_DIM>;
using Square = Tile<CHUNK, CHUNK>;

// A block of 128 threads per chunk and value head. Per token and head, `mixers` gets a row of T and a row of P, and
// `decays` gets exp(G) and exp(G[last] - G).
extern "C" __global__ void __launch_bounds__(128)
prepare(Rows<const bf16> q, Rows<const bf16> k, Rows<const bf16> a, Rows<const bf16> b, Rows<const float> a_log,
        Rows<const float> dt_bias, Rows<const uint2> chunks, i64 group, Rows<bf16> mixers, Rows<float> decays) {
    constexpr int PITCH = CHUNK + 4;
    const int head = blockIdx.y, first = chunks.first[blockIdx.x].x, count = chunks.first[blockIdx.x].y;
    const Keys q_tile{0}, k_tile{Keys::BYTES};
    float* const sums = (float*)(shared_memory + 2 * Keys::BYTES);
    float* const beta = sums + CHUNK;
    float* const lower = beta + CHUNK;
    q_tile.fetch<128>(count, q[first] + head / group * KEY_DIM, q.stride);
    k_tile.fetch<128>(count, k[first] + head / group * KEY_DIM, k.stride);
    commit_copies();

    if (threadIdx.x < 32) {
        float g[2];
        UNROLL for (int e = 0; e < 2; e++) {
            const int i = 2 * threadIdx.x + e, token = first + min(i, count - 1);
            const float x = to_f32(a[token][head]) + dt_bias.first[head];
            g[e] = i < count ? -LOG2_E * expf(a_log.first[head]) * (x > 20.f ? x : log1pf(expf(x))) : 0.f;
            beta[i] = i < count ? sigmoid(to_f32(b[token][head])) : 0.f;
        }
        float running = g[0] + g[1];
        UNROLL for (int step = 1; step < 32; step *= 2) {
            const float before = __shfl_up_sync(ALL_LANES, running, step);
            if (threadIdx.x >= step) running += before;
        }
        const float total = __shfl_sync(ALL_LANES, running, 31), earlier = __shfl_up_sync(ALL_LANES, running, 1);
        UNROLL for (int e = 0; e < 2; e++) {
            const int i = 2 * threadIdx.x + e;
            const float sum = e ? running : g[0] + (threadIdx.x ? earlier : 0.f);
            sums[i] = sum;
            if (i < count) ((float2*)decays[head])[first + i] = make_float2(fast_exp2(sum), fast_exp2(total - sum));
        }
    }
    await_copies<0>();

    float keys[CHUNK / 2], queries[CHUNK / 2];
    times_transposed(keys, k_tile, k_tile);
    times_transposed(queries, q_tile, k_tile);
    await_products<0>(keys);
    await_products<0>(queries);
    UNROLL for (int n = 0; n < CHUNK / 2; n += 2) {
        const int i = threadIdx.x / 32 * 16 + lane_id() / 4 + 8 * half_of(n), j = column_of(n);
        const float left = j <= i ? fast_exp2(sums[i] - sums[j]) : 0.f, right = j < i ? fast_exp2(sums[i] - sums[j + 1]) : 0.f;
        *(float2*)(lower + i * PITCH + j) = make_float2(beta[i] * left * keys[n], beta[i] * right * keys[n + 1]);
        if (i < count) *(u32*)(mixers[first + i] + (2 * head + 1) * CHUNK + j) = pack(left * queries[n], right * queries[n + 1]);
    }
    __syncthreads();

    // Forward substitution in f32, a column of the inverse per thread. It reads only below the diagonal of `lower`.
    if (threadIdx.x >= CHUNK) return;
    float column[CHUNK];
    const float own_beta = beta[threadIdx.x];
    UNROLL for (int i = 0; i < CHUNK; i++) {
        float parts[4] = {i == threadIdx.x ? 1.f : 0.f, 0.f, 0.f, 0.f};
        UNROLL for (int j = 0; j < CHUNK; j += 4) {
            if (j >= i) break;
            const float4 row = *(const float4*)(lower + i * PITCH + j);
            parts[0] -= row.x * column[j];
            if (j + 1 < i) parts[1] -= row.y * column[j + 1];
            if (j + 2 < i) parts[2] -= row.z * column[j + 2];
            if (j + 3 < i) parts[3] -= row.w * column[j + 3];
        }
        column[i] = (parts[0] + parts[1]) + (parts[2] + parts[3]);
        if (i < count) mixers[first + i][2 * head * CHUNK + threadIdx.x] = to_bf16(column[i] * own_beta);
    }
}

// A block per row, value head and slice of SLICE value dimensions. Everything is transposed, so that a warp owns 16
// value dimensions of the state and keeps them in registers from chunk to chunk.
constexpr int THREADS = WARPS * 32, SLICE = WARPS * 16;
using Values = Tile<CHUNK, SLICE>;

struct Stage {
    static constexpr int BYTES = Keys::BYTES + 2 * Square::BYTES + Values::BYTES;
    Keys k;
    Square t, p;
    Values v;
    int decays;
    INLINE Stage(int chunk)
        : k{Keys::BYTES + chunk % 2 * BYTES}, t{k.start + Keys::BYTES}, p{t.start + Square::BYTES},
          v{p.start + Square::BYTES}, decays(Keys::BYTES + 2 * BYTES + chunk % 2 * CHUNK * 8) {}
};

extern "C" __global__ void __launch_bounds__(THREADS)
scan(Rows<const bf16> q, Rows<const bf16> k, Rows<const bf16> v, Rows<const uint2> rows, i64 group,
     Rows<const bf16> mixers, Rows<const float> decays, Rows<bf16> out, MAP k_map, MAP v_map, MAP mixer_map,
     Rows<const int> runs, Rows<float> states) {
    Bulk bulk;
    const int start = rows.first[blockIdx.x].x, length = rows.first[blockIdx.x].y, lane = lane_id();
    const int value_col = blockIdx.y * SLICE, head = value_col / VALUE_DIM, key_col = head / group * KEY_DIM;
    const Keys q_tile{0};
    auto prefetch = [&](int chunk) {
        const int first = start + chunk * CHUNK, count = length - chunk * CHUNK;
        if (count > 0) {
            const Stage stage(chunk);
            // Tokens past the row's end have decays of zero and come after all others, so what they hold is of no account.
            bulk.fetch<THREADS>(stage.k, k, k_map, first, key_col, count);
            bulk.fetch<THREADS>(stage.t, mixers, mixer_map, first, 2 * head * CHUNK, count);
            bulk.fetch<THREADS>(stage.p, mixers, mixer_map, first, (2 * head + 1) * CHUNK, count);
            bulk.fetch<THREADS>(stage.v, v, v_map, first, value_col, count);
            const int i = threadIdx.x;
            if (i < CHUNK)
                copy_async<8>(shared_address(stage.decays + 8 * i), decays[head] + 2 * (first + min(i, count - 1)), i < count);
        }
        commit_copies(), bulk.commit();
    };
    prefetch(0);

    float state[KEY_DIM / 2] = {}, acc[CHUNK / 2];
    u32 rounded_state[KEY_DIM / 4], operand[CHUNK / 4], decayed[CHUNK / 4];
    for (int chunk = 0; chunk * CHUNK < length; chunk++) {
        const int first = start + chunk * CHUNK, count = length - chunk * CHUNK;
        const Stage stage(chunk);
        // For a lane's two tokens of each eight: exp(G) and exp(G[last] - G) of the first, then of the second.
        const float4* decay = (const float4*)(shared_memory + stage.decays) + lane % 4;
        pack_all(rounded_state, state);
        bulk.await(), await_copies<0>();
        times_transposed(acc, rounded_state, stage.k, false);
        // The queries are needed last, so one buffer is enough for them.
        q_tile.fetch<THREADS>(count, q[first] + key_col, q.stride);
        commit_copies();
        prefetch(chunk + 1);
        await_products<0>(acc);

        UNROLL for (int n = 0; n < CHUNK / 16; n++) {
            u32 values[4];
            load_matrices<true>(values, stage.v.offset(16 * n + lane % 8 + lane / 16 * 8, threadIdx.x / 32 * 2 + lane / 8 % 2));
            UNROLL for (int m = 0; m < 4; m++) {
                const int i = 4 * n + m;
                const float4 d = decay[i / 2 * 4];
                operand[i] = pack(low_half(values[m]) - d.x * acc[2 * i], high_half(values[m]) - d.z * acc[2 * i + 1]);
            }
        }
        times_transposed(acc, operand, stage.t, false);
        const float whole_decay = ((const float2*)(shared_memory + stage.decays))[min(count, CHUNK) - 1].x;
        UNROLL for (int i = 0; i < KEY_DIM / 2; i++) state[i] *= whole_decay;
        await_products<0>(acc);
        pack_all(operand, acc);
        UNROLL for (int i = 0; i < CHUNK / 4; i++) {
            const float4 d = decay[i / 2 * 4];
            decayed[i] = pack(d.y * acc[2 * i], d.w * acc[2 * i + 1]);
        }

        await_copies<1>();
        times_transposed(acc, rounded_state, q_tile, false);
        add_times(state, decayed, stage.k);
        await_products<0>(acc);
        await_products<0>(state);
        UNROLL for (int i = 0; i < CHUNK / 2; i++) acc[i] *= i % 2 ? decay[i / 4 * 4].z : decay[i / 4 * 4].x;
        times_transposed(acc, operand, stage.p, true);
        await_products<0>(acc);
        UNROLL for (int i = 0; i < CHUNK / 4; i++) {
            u32 pair = pack(acc[2 * i], acc[2 * i + 1]);
            asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
            const int token = i / 2 * 8 + lane / 4, col = value_col + threadIdx.x / 32 * 16 + i % 2 * 8 + lane % 4 * 2;
            if (token < count) *(u32*)(out[first + token] + col) = pair;
        }
    }
    if (!states) return;
    float* last = states[(i64)run_at(runs, blockIdx.x).slot * (gridDim.y * SLICE / VALUE_DIM) + head];
    UNROLL for (int i = 0; i < KEY_DIM / 2; i++)
        last[column_of(i) * VALUE_DIM + value_col % VALUE_DIM + threadIdx.x / 32 * 16 + lane / 4 + 8 * half_of(i)] = state[i];
}
