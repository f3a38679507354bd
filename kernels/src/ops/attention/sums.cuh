// What both kernels of the backward pass share. The queries' gradient is added to f32 sums, and so is that of keys which
// several jobs share. Sums lie as the registers do, so that the additions are coalesced.
constexpr int KEYS = 128, QUERY_TILE = 64;

// A key head's tile of KEYS keys against a range of tiles of queries, of which each turn takes one tile of one query head.
// It starts from the last queries, as the jobs beside it do, so that L2 serves most of them.
struct Job {
    int head, first_key, end, turns, shared;

    // This block's. The grid is the key heads by the rows of `jobs`, of which the `leading` ones go a head at a time.
    INLINE Job(Rows<const int4> jobs, u32 leading) {
        const u32 block = blockIdx.y * gridDim.x + blockIdx.x;
        const int4 row = jobs.first[blockIdx.y < leading ? block % leading : blockIdx.y];
        head = blockIdx.y < leading ? block / leading : blockIdx.x;
        first_key = row.x * KEYS, end = row.z, turns = (row.z - row.y) * GROUP, shared = row.w;
    }

    INLINE int tile_of(u32 turn) const { return end - 1 - (int)(turn / GROUP); }
    INLINE int head_of(u32 turn) const { return head * GROUP + turn % GROUP; }
    // Which of the queries' numbers and sums it has then.
    INLINE u64 place_of(u32 turn) const { return tile_of(turn) * gridDim.x * GROUP + head_of(turn); }
    // Where it adds the gradient of its keys, if `shared` is not negative. That of its values follows.
    INLINE float* sums_in(Rows<float> kv_sums) const { return kv_sums.first + (i64)(shared * gridDim.x + head) * 2 * KEYS * HEAD; }
};

INLINE bool sees(int4 span, int key) { return (u32)(key - span.x) < (u32)(span.y - span.x) || (u32)(key - span.z) < (u32)(span.w - span.z); }

// The products of two pairs of bf16.
INLINE u32 times_pairs(u32 a, u32 b) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000));
    return a;
}

// How many of a thread's sums are neighbours. Only Hopper adds four at once.
constexpr int TOGETHER = WGMMA ? 4 : 1;

// Adds a part of a product to its sums, as one `thread` of the THREADS that have such parts.
template <int THREADS, int N> INLINE void add_to_sums(float* sums, int thread, const float (&acc)[N]) {
    UNROLL for (int i = 0; i < N; i += TOGETHER) {
        float* to = sums + thread * TOGETHER + i * THREADS;
#if WGMMA
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(acc[i]), "f"(acc[i + 1]), "f"(acc[i + 2]), "f"(acc[i + 3]) : "memory");
#else
        asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(acc[i]));
#endif
    }
}

template <int THREADS, int N> INLINE void read_sums(float (&acc)[N], const float* sums) {
    UNROLL for (int i = 0; i < N; i += TOGETHER) {
        const float* from = sums + threadIdx.x * TOGETHER + i * THREADS;
        if (WGMMA) *(float4*)(acc + i) = __ldcs((const float4*)from);
        else acc[i] = __ldcs(from);
    }
}

// Stores a warp's product, in which the lane's first row and the first column are these of a gradient with so many rows.
template <int N> INLINE void store_rows(Rows<bf16> gradient, int row, int col, int rows, const float (&acc)[N], float factor) {
    emit_rows(acc, {factor, factor}, [&](int h, int at, uint4 raw) {
        if (row + 8 * h < rows) *(uint4*)(gradient[row + 8 * h] + col + at) = raw;
    });
}

// The lane's first row, where each warp has 16.
INLINE int own_row() { return threadIdx.x / 32 * 16 + lane_id() / 4; }

// A block per head and tile clears its sums and writes its numbers: the logsumexps, then `-d_out . out`. Past the last
// query every probability is zero.
extern "C" __global__ void __launch_bounds__(256)
prepare(Rows<const bf16> out, Rows<const bf16> d_out, Rows<const float> logsumexps, i64 queries, Rows<float> numbers,
        Rows<float> q_sums) {
    const int head = blockIdx.x, wanted = blockIdx.y * QUERY_TILE + threadIdx.x / 4, query = min(wanted, (int)queries - 1);
    const i64 place = (i64)blockIdx.y * gridDim.x + head;
    float along = 0.f;
    UNROLL for (int col = 0; col < HEAD; col += 32) {
        const int at = head * HEAD + col + threadIdx.x % 4 * 8;
        along += dot(load(out[query] + at), load(d_out[query] + at));
    }
    along = lanes_sum<4>(along);
    float* to = numbers.first + place * 2 * QUERY_TILE + threadIdx.x / 4;
    if (threadIdx.x % 4 == 0) to[0] = wanted < queries ? logsumexps[head / GROUP][query * GROUP + head % GROUP] : 1e30f;
    if (threadIdx.x % 4 == 1) to[QUERY_TILE] = -along;
    UNROLL for (int i = 0; i < QUERY_TILE * HEAD / 4; i += 256) ((float4*)(q_sums.first + place * QUERY_TILE * HEAD))[i + threadIdx.x] = {};
}

// A block per 64 columns of a tile of queries.
extern "C" __global__ void __launch_bounds__(128)
finish_queries(Rows<const float> q_sums, i64 queries, float scale, Rows<bf16> d_q) {
    float acc[32];
    read_sums<128>(acc, q_sums.first + ((i64)blockIdx.y * gridDim.x + blockIdx.x) * QUERY_TILE * 64);
    store_rows(d_q, blockIdx.y * QUERY_TILE + own_row(), blockIdx.x * 64, queries, acc, scale);
}

// A block for the keys, and one for the values, of each head of a shared tile.
extern "C" __global__ void __launch_bounds__(256)
finish_keys(Rows<const float> kv_sums, Rows<const int4> shared_tiles, i64 keys, float scale, Rows<bf16> d_k, Rows<bf16> d_v) {
    float acc[HEAD / 2];
    read_sums<256>(acc, kv_sums.first + ((i64)blockIdx.y * gridDim.x + blockIdx.x) * KEYS * HEAD);
    const bool are_values = blockIdx.x % 2;
    const int row = shared_tiles.first[blockIdx.y].x * KEYS + own_row();
    store_rows(are_values ? d_v : d_k, row, blockIdx.x / 2 * HEAD, keys, acc, are_values ? 1.f : scale);
}
