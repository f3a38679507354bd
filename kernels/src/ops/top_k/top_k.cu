// Orders a row's tokens: by logit, and among equals the lowest first. No token has the key 0.
INLINE u64 key_of(bf16 logit, u32 token) {
    const u32 bits = logit.bits == 0x8000 ? 0 : logit.bits;
    return (u64)(bits & 0x8000 ? 0xffff - bits : 0x8000 + bits) << 32 | ~token;
}

INLINE u64 warp_max(u64 key) {
    UNROLL for (int step = 16; step > 0; step /= 2) key = max(key, __shfl_xor_sync(ALL_LANES, key, step));
    return key;
}

// The greatest key under `limit`, among eight tokens at every `stride` from `col` on.
INLINE u64 greatest(const bf16* row, int col, int stride, int vocabulary, u64 limit) {
    u64 best = 0;
    _Pragma("unroll 4") for (; col < vocabulary; col += stride) {
        const uint4 raw = *(const uint4*)(row + col);
        EACH(i) {
            const u64 key = key_of(((const bf16*)&raw)[i], col + i);
            if (col + i < vocabulary && key < limit) best = max(best, key);
        }
    }
    return best;
}

// A block per row. Each thread holds the best of its share. A round takes the best of all, and only that thread's
// share is searched again, by its whole warp.
extern "C" __global__ void __launch_bounds__(THREADS)
top_k(Rows<const bf16> logits, i64 vocabulary, Rows<u32> tokens, Rows<float> values, i64 count) {
    __shared__ u64 per_warp[2][THREADS / 32];
    const bf16* row = logits[blockIdx.x];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    u64 own = greatest(row, threadIdx.x * 8, THREADS * 8, vocabulary, ~0ull);
    for (int round = 0; round < count; round++) {
        const u64 of_warp = warp_max(own);
        if (lane == 0) per_warp[round % 2][warp] = of_warp;
        __syncthreads();
        const u64 best = warp_max(lane < THREADS / 32 ? per_warp[round % 2][lane] : 0);
        if (of_warp != best) continue;
        const u32 token = ~(u32)best, owner = token / 8 % THREADS;
        const u64 next = warp_max(greatest(row, (lane * THREADS + owner) * 8, 32 * THREADS * 8, vocabulary, best));
        if (threadIdx.x != owner) continue;
        own = next;
        tokens[blockIdx.x][round] = token;
        values[blockIdx.x][round] = to_f32(row[token]);
    }
}
