// Attention over a KV cache in E4M3, by one warp, in rounds of 16 keys. As in bf16, a token's result is the same bits
// whatever else is in its run.
//
// Both products are transposed, so that the cache is their wide left operand. A sum may take its terms in any order, so
// each lane loads whole pieces of 16 bytes into the registers that the matrix units read, without shared memory.
// A lane's `line` is its row of a left operand and its column of a right one, and `pair` its two columns of a result.
constexpr int KEY_WORDS = HEAD / 16, VALUE_WORDS = HEAD / 32, VALUE_PIECE = HEAD < 128 ? 8 : 16;
constexpr int RESIDENT_WARPS = HEAD > 128 ? 8 : 16;
// The weights are in f16, whose range is best used with the greatest at this power of two.
constexpr float HEADROOM = 12.f;

// Reads WORDS in pieces that lie APART bytes from each other. Marking them as read once makes that 8% faster.
template <int APART, int WORDS> INLINE void stream_in(u32 (&to)[WORDS], const unsigned char* from) {
    if constexpr (WORDS == 2) asm volatile("ld.global.cs.v2.u32 {%0,%1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(from));
    else UNROLL for (int i = 0; i < WORDS; i += 4)
        asm volatile("ld.global.cs.v4.u32 {%0,%1,%2,%3}, [%4];"
                     : "=r"(to[i]), "=r"(to[i + 1]), "=r"(to[i + 2]), "=r"(to[i + 3]) : "l"(from + i / 4 * APART));
}

// Two values in E4M3 as f16.
INLINE u32 from_e4m3(unsigned short two) {
    u32 pair = 0;
#if __CUDA_ARCH__ < 890
    __trap();
#else
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(two));
#endif
    return pair;
}

INLINE u32 pack_f16(float low, float high) {
    u32 pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Adds a 16 x 16 by 16 x 8 product in f16.
INLINE void mma_f16(float* d, const u32 (&a)[4], const u32 (&b)[2]) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

INLINE u32 transposed(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

template <class Join> INLINE float over_lines(float x, Join join) {
    UNROLL for (int step = 4; step < 32; step *= 2) x = join(x, __shfl_xor_sync(ALL_LANES, x, step));
    return x;
}

struct Fp8Attention {
    Rows<const bf16> q;
    Rows<const unsigned char> cache;
    Rows<const float> scales;
    i64 tokens;
    int splits, window;
    bool causal;
    float scale;
    Rows<float> partials;
    Rows<const bf16> gate;
    Rows<const float> sinks;
    Rows<bf16> out;

    template <class Meanwhile> INLINE void attend(Run run, int first, int head, int split, Meanwhile meanwhile) const;
};

// Takes 8 packed rows from `first` on. `meanwhile` runs while the first keys are on their way and before the queries are
// read, and says whether it has written the run's last token to the cache.
template <class Meanwhile> INLINE void Fp8Attention::attend(Run run, int first, int head, int split, Meanwhile meanwhile) const {
    const int rows = run.count * GROUP, line = threadIdx.x % 32 / 4, pair = threadIdx.x % 4, stride = splits * 16;
    auto start_of = [&](int row) { return max(0, run.position + row / GROUP + 1 - window); };
    auto end_of = [&](int row) { return run.position + (causal ? row / GROUP + 1 : run.count); };
    const int end = end_of(min(first + 7, rows - 1)), lowest = start_of(first) / 16;
    const unsigned char* own = cache[head * tokens + run.base];
    // Past the end the last token is read again, and gets no weight.
    auto token_at = [&](int key) { return own + min(key, end - 1) * (2 * HEAD); };

    u32 keys[2][KEY_WORDS], values[4][VALUE_WORDS];
    float2 factors[2];
    auto fetch_keys = [&](int key) {
        UNROLL for (int h = 0; h < 2; h++) {
            stream_in<64>(keys[h], token_at(key + line + 8 * h) + 16 * pair);
            factors[h] = ((const float2*)scales[head])[run.base + min(key + line + 8 * h, end - 1)];
        }
    };
    auto fetch_values = [&](int key) {
        UNROLL for (int n = 0; n < 4; n++)
            stream_in<128>(values[n], token_at(key + 2 * pair + n % 2 + n / 2 * 8) + HEAD + VALUE_PIECE * line);
    };
    int key = (lowest + (split + splits - lowest % splits) % splits) * 16;
    fetch_keys(key);
    fetch_values(key);
    if (meanwhile() && key + 16 >= end) fetch_keys(key), fetch_values(key);

    u32 queries[KEY_WORDS][2];
    const int q_row = min(first + line, rows - 1);
    UNROLL for (int word = 0; word < KEY_WORDS; word += 2) {
        const int col = word / 4 * 64 + 16 * pair + word % 4 * 4;
        const Eight x = load(q[run.first + q_row / GROUP] + (head * GROUP + q_row % GROUP) * HEAD + col);
        UNROLL for (int i = 0; i < 4; i++) queries[word + i / 2][i % 2] = pack_f16(x[2 * i], x[2 * i + 1]);
    }
    int from[2], until[2];
    UNROLL for (int c = 0; c < 2; c++) {
        const int row = min(first + 2 * pair + c, rows - 1);
        from[c] = start_of(row), until[c] = end_of(row);
    }

    // Index 2n + c is the lane's n-th row of a result, in the packed row 2 pair + c.
    float result[HEAD / 4] = {}, top[2] = {-1e30f, -1e30f}, sum[2] = {};
    for (; key < end; key += stride) {
        float scores[4] = {}, lifted[4], shrink[2];
        UNROLL for (int word = 0; word < KEY_WORDS; word++) {
            const u32 near = keys[0][word], far = keys[1][word];
            mma_f16(scores, {from_e4m3(near), from_e4m3(far), from_e4m3(near >> 16), from_e4m3(far >> 16)}, queries[word]);
        }
        // A value's scale goes into the exponent of its weight, which so stays within f16.
        UNROLL for (int i = 0; i < 4; i++) {
            const int seen = key + line + i / 2 * 8;
            scores[i] = seen >= from[i % 2] && seen < until[i % 2] ? scores[i] * factors[i / 2].x * (scale * LOG2_E) : MINUS_INFINITY;
            lifted[i] = scores[i] + __log2f(factors[i / 2].y);
        }
        const bool goes_on = key + stride < end;
        if (goes_on) fetch_keys(key + stride);
        UNROLL for (int c = 0; c < 2; c++) {
            const float here = over_lines(fmaxf(lifted[c], lifted[2 + c]), [](float a, float b) { return fmaxf(a, b); });
            const float higher = fmaxf(top[c], here - HEADROOM);
            shrink[c] = fast_exp2(top[c] - higher);
            top[c] = higher;
            sum[c] = sum[c] * shrink[c] + fast_exp2(scores[c] - higher) + fast_exp2(scores[2 + c] - higher);
        }
        u32 weights[2];
        UNROLL for (int h = 0; h < 2; h++)
            weights[h] = transposed(pack_f16(fast_exp2(lifted[2 * h] - top[0]), fast_exp2(lifted[2 * h + 1] - top[1])));
        if (__any_sync(ALL_LANES, shrink[0] * shrink[1] != 1.f))
            UNROLL for (int i = 0; i < HEAD / 4; i++) result[i] *= shrink[i % 2];
        UNROLL for (int tile = 0; tile < HEAD / 16; tile++) {
            // Two dimensions, each of two neighbouring tokens.
            const u32 order = tile % 2 ? 0x7362 : 0x5140;
            const u32 near = __byte_perm(values[0][tile / 2], values[1][tile / 2], order);
            const u32 far = __byte_perm(values[2][tile / 2], values[3][tile / 2], order);
            mma_f16(result + 4 * tile, {from_e4m3(near), from_e4m3(near >> 16), from_e4m3(far), from_e4m3(far >> 16)}, weights);
        }
        if (goes_on) fetch_values(key + stride);
    }

    // The results may take the queries' place.
    __syncwarp();
    UNROLL for (int c = 0; c < 2; c++) {
        const int row = first + 2 * pair + c;
        sum[c] = over_lines(sum[c], [](float a, float b) { return a + b; });
        if (row >= rows) continue;
        const HeadResult to(partials, gate, sinks, out, run.first + row / GROUP, head * GROUP + row % GROUP, split, splits,
                            top[c], sum[c], line == 0);
        UNROLL for (int n = 0; n < HEAD / 8; n += 8) {
            Eight sums;
            EACH(i) sums[i] = result[2 * (n + i) + c];
            to.put(n / 16 * 128 + VALUE_PIECE * line + n % 16, sums);
        }
    }
}
