// The new heads of a token are numbered through its queries, keys and values. With FP8 the table is in E4M3.
#if FP8
using Cached = unsigned char;
#else
using Cached = bf16;
#endif

struct NewHeads {
    Rows<bf16> q, k, v;
    i64 q_heads, kv_heads;
    Rows<const float> q_weight;
    float q_eps;
    Rows<const float> k_weight;
    float k_eps;
    i64 tokens;
    Rows<Cached> keys, values;
    Rows<float> scales;
    float least;

    INLINE bool is_query(int number) const { return number < q_heads; }
    INLINE bool is_value(int number) const { return number >= q_heads + kv_heads; }
    INLINE int head_of(int number) const { return number - (is_query(number) ? 0 : q_heads + is_value(number) * kv_heads); }

    // This lane's eight dimensions of a head.
    INLINE bf16* at(int token, int number) const {
        return (is_query(number) ? q[token] : is_value(number) ? v[token] : k[token]) + head_of(number) * HEAD + threadIdx.x % LANES * 8;
    }

    // Norms and rotates a head that was read as `x`, and caches it at `index`. The whole warp must call it, so lanes that
    // have no head of their own take a value's with an index outside the table.
    INLINE void finish(int token, int number, Eight x, const Rotation& rotate, u32 index) const {
        const int col = threadIdx.x % LANES * 8, head = head_of(number);
        const float* weight = is_query(number) ? q_weight.first : is_value(number) ? nullptr : k_weight.first;
        const Eight w = weight ? load(weight + col) : Eight{};
        const float norm = rsqrtf(lanes_sum<LANES>(dot(x, x)) / HEAD + (is_query(number) ? q_eps : k_eps));
        if (weight) EACH(i) x[i] *= norm * w[i];
        const Eight rotated = rotate(x);
        if (!is_value(number)) store(at(token, number), x = rotated);
        const bool is_cached = !is_query(number) && index < tokens;
        const Rows<Cached> table = is_value(number) ? values : keys;
#if FP8
        float peak = 0.f;
        EACH(i) peak = fmaxf(peak, fabsf(x[i]));
        const float scale = fmaxf(lanes_max<LANES>(peak) / LARGEST, least);
        if (is_cached) store_rounded(table[head * tokens + index] + col, x, 1.f / scale);
        if (is_cached && col == 0) scales[head][2 * (i64)index + is_value(number)] = scale;
#else
        if (is_cached) store(table[index] + head * HEAD + col, x);
#endif
    }
};

