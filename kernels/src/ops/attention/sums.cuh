// The f32 sums of gradients that several jobs add to. They lie as the registers do, so that the additions are coalesced.
// A job is its tile of KEYS keys, its range of tiles of QUERY_TILE queries, and which of `kv_sums` it adds to, if any.
constexpr int KEYS = 128, QUERY_TILE = 64;

// Adds a thread's part of a product to its sums, where THREADS threads have such parts.
template <int THREADS, int N> INLINE void add_to_sums(float* sums, const float (&acc)[N]) {
#if WGMMA
    UNROLL for (int i = 0; i < N; i += 4)
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums + i * THREADS + threadIdx.x % THREADS * 4),
                     "f"(acc[i]), "f"(acc[i + 1]), "f"(acc[i + 2]), "f"(acc[i + 3]) : "memory");
#else
    UNROLL for (int i = 0; i < N; i++) atomicAdd(sums + i / 4 * 4 * THREADS + threadIdx.x % THREADS * 4 + i % 4, acc[i]);
#endif
}

template <int THREADS, int N> INLINE void read_sums(float (&acc)[N], const float* sums) {
    UNROLL for (int i = 0; i < N; i += 4) {
        const float4 four = __ldcs((const float4*)(sums + i * THREADS) + threadIdx.x);
        acc[i] = four.x, acc[i + 1] = four.y, acc[i + 2] = four.z, acc[i + 3] = four.w;
    }
}

// Stores a block's product, whose corner is at (first, col) of a gradient with this many rows.
template <int N> INLINE void store_rows(Rows<bf16> gradient, int first, int col, int rows, const float (&acc)[N], float factor) {
    const int row = first + threadIdx.x / 32 * 16 + lane_id() / 4;
    emit_rows(acc, {factor, factor}, [&](int h, int at, uint4 raw) {
        if (row + 8 * h < rows) *(uint4*)(gradient[row + 8 * h] + col + at) = raw;
    });
}

// Where a job of this block's key head adds the gradient of its keys. That of its values follows.
INLINE float* sums_of(Rows<float> kv_sums, int4 job) { return kv_sums.first + (i64)(job.w * gridDim.x + blockIdx.x) * 2 * KEYS * HEAD; }

// A block for the keys, and one for the values, of each head of a shared tile.
extern "C" __global__ void __launch_bounds__(256)
finish_keys(Rows<const float> kv_sums, Rows<const int4> shared_tiles, i64 keys, float scale, Rows<bf16> d_k, Rows<bf16> d_v) {
    float acc[HEAD / 2];
    read_sums<256>(acc, kv_sums.first + ((i64)blockIdx.y * gridDim.x + blockIdx.x) * KEYS * HEAD);
    const bool are_values = blockIdx.x % 2;
    store_rows(are_values ? d_v : d_k, shared_tiles.first[blockIdx.y].x * KEYS, blockIdx.x / 2 * HEAD, keys, acc, are_values ? 1.f : scale);
}
