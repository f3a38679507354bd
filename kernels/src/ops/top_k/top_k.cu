// The best tokens lie in the best pieces of eight, and those in the best of the threads' shares. So a block reads its row
// once, and then narrows down in three selections.

// Those that compete in a selection.
extern __shared__ u64 entrants[];

// Orders a row's tokens: by logit, and among equals the lowest first. No token has the key 0.
INLINE u64 key_of(u32 logit, u32 token) {
    const u32 bits = logit == 0x8000 ? 0 : logit;
    return (u64)(bits & 0x8000 ? 0xffff - bits : 0x8000 + bits) << 32 | ~token;
}
INLINE u32 token_of(u64 key) { return ~(u32)key; }

// Of pairs of bf16. NaN comes out as the greatest.
INLINE u32 greater(u32 a, u32 b) {
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// A piece counts as its last token with its greatest logit, which is no more than its best token's key.
INLINE u64 key_of_piece(const bf16* row, int piece, int vocabulary) {
    const uint4 raw = ((const uint4*)row)[piece];
    u32 pairs[4] = {raw.x, raw.y, raw.z, raw.w};
    if (piece * 8 + 8 > vocabulary)
        EACH(i) if (piece * 8 + i >= vocabulary) pairs[i / 2] = __byte_perm(pairs[i / 2], 0xff80, i % 2 ? 0x5410 : 0x3254);
    const u32 pair = greater(greater(pairs[0], pairs[1]), greater(pairs[2], pairs[3]));
    return key_of(greater(pair, pair >> 16) & 0xffff, piece * 8 + 7);
}

struct Selection {
    int entered;
    // From the top down, and 0 where there were too few.
    u64 best[32];

    INLINE void enter(u64 key, u64 least) {
        if (key != 0 && key >= least) entrants[atomicAdd(&entered, 1)] = key;
    }

    // Ranks what the block has entered, and returns the least of the `count` best.
    INLINE u64 decide(int count) {
        __syncthreads();
        for (int own = threadIdx.x; own < entered; own += THREADS) {
            int rank = 0;
            _Pragma("unroll 8") for (int other = 0; other < entered; other++) rank += entrants[other] > entrants[own];
            if (rank < count) best[rank] = entrants[own];
        }
        __syncthreads();
        return best[count - 1];
    }
};

// Two blocks fit a processor of the A100 and of Hopper, and one of the others.
extern "C" __global__ void __launch_bounds__(THREADS, __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 ? 2 : 1)
top_k(Rows<const bf16> logits, i64 vocabulary, Rows<u32> tokens, Rows<float> values, i64 count) {
    __shared__ Selection warps, shares, pieces, winners;
    const bf16* row = logits[blockIdx.x];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, all_pieces = (vocabulary + 7) / 8;
    if (warp == 0) {
        warps.entered = shares.entered = pieces.entered = winners.entered = 0;
        warps.best[lane] = shares.best[lane] = pieces.best[lane] = 0;
    }
    u64 own = 0;
    _Pragma("unroll 4") for (int piece = threadIdx.x; piece < all_pieces; piece += THREADS)
        own = max(own, key_of_piece(row, piece, vocabulary));
    u64 of_warp = own;
    UNROLL for (int step = 16; step > 0; step /= 2) of_warp = max(of_warp, __shfl_xor_sync(ALL_LANES, of_warp, step));
    __syncthreads();

    // The best of each warp give a bound that keeps most shares from entering.
    if (lane == 0) warps.enter(of_warp, 0);
    shares.enter(own, warps.decide(count));
    u64 least = shares.decide(count);
    if (shares.best[warp] != 0)
        for (int piece = token_of(shares.best[warp]) / 8 % THREADS + lane * THREADS; piece < all_pieces; piece += 32 * THREADS)
            pieces.enter(key_of_piece(row, piece, vocabulary), least);
    least = pieces.decide(count);
    if (const u32 token = token_of(pieces.best[warp]) - lane; pieces.best[warp] != 0 && lane < 8 && token < vocabulary)
        winners.enter(key_of(greater(row[token].bits, row[token].bits) & 0xffff, token), least);
    winners.decide(count);
    if (threadIdx.x >= count) return;
    const u32 token = token_of(winners.best[threadIdx.x]);
    tokens[blockIdx.x][threadIdx.x] = token;
    values[blockIdx.x][threadIdx.x] = to_f32(row[token]);
}
