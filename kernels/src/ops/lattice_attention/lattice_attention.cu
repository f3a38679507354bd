// Attention within each block of a lattice, as small products on the matrix units with a softmax between them.
constexpr int TILE = 64, PITCH = TILE + 8;

// Copies a tile from (row, col) of a matrix, with zeros outside it. Its rows are padded with zeros to a multiple of eight.
INLINE void fetch(bf16 (*tile)[PITCH], const bf16* matrix, i64 stride, int row, int col, int rows, int cols) {
    UNROLL for (int step = 0; step < TILE * TILE / 8 / 128; step++) {
        const int r = step * 16 + threadIdx.x / 8, c = threadIdx.x % 8 * 8;
        const bool is_inside = row + r < rows && col + c < cols;
        *(uint4*)&tile[r][c] = is_inside ? *(const uint4*)(matrix + (row + r) * stride + col + c) : make_uint4(0, 0, 0, 0);
    }
}

template <bool TRANSPOSED> INLINE void load_fragments(u32 (&r)[4], const bf16* row) {
    const u32 address = (u32)__cvta_generic_to_shared(row);
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}

INLINE void multiply(float (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The block's tile of the m x n product of a and b over k, of which each of four warps has 16 rows. A factor is stored
// with k along its rows, or BY_K with a row for each k. `emit(row, col, value, next)` gets two columns at a time.
template <bool A_BY_K, bool B_BY_K, class Emit>
INLINE void product(const bf16* a, i64 a_stride, const bf16* b, i64 b_stride, int m, int n, int k, Emit emit) {
    __shared__ __align__(16) bf16 a_tile[TILE][PITCH];
    __shared__ __align__(16) bf16 b_tile[TILE][PITCH];
    const int across = (n + TILE - 1) / TILE, row = blockIdx.y / across * TILE, col = blockIdx.y % across * TILE;
    const int lane = threadIdx.x % 32, own = threadIdx.x / 32 * 16;
    // A lane gives the address of one row of one of four 8 x 8 matrices.
    const int within = lane % 8, low = lane / 8 % 2 * 8, high = lane / 16 * 8;
    float sums[TILE / 8][4] = {};
    for (int start = 0; start < k; start += TILE) {
        __syncthreads();
        if (A_BY_K) fetch(a_tile, a, a_stride, start, row, k, m);
        else fetch(a_tile, a, a_stride, row, start, m, k);
        if (B_BY_K) fetch(b_tile, b, b_stride, start, col, k, n);
        else fetch(b_tile, b, b_stride, col, start, n, k);
        __syncthreads();
        UNROLL for (int step = 0; step < TILE; step += 16) {
            u32 left[4], right[4];
            load_fragments<A_BY_K>(left, A_BY_K ? &a_tile[step + high + within][own + low] : &a_tile[own + low + within][step + high]);
            UNROLL for (int j = 0; j < TILE; j += 16) {
                load_fragments<B_BY_K>(right, B_BY_K ? &b_tile[step + low + within][j + high] : &b_tile[j + high + within][step + low]);
                multiply(sums[j / 8], left, right[0], right[1]);
                multiply(sums[j / 8 + 1], left, right[2], right[3]);
            }
        }
    }
    UNROLL for (int j = 0; j < TILE / 8; j++) {
        UNROLL for (int half = 0; half < 2; half++) {
            const int r = row + own + lane / 4 + 8 * half, c = col + 8 * j + lane % 4 * 2;
            if (r < m && c < n) emit(r, c, sums[j][2 * half], sums[j][2 * half + 1]);
        }
    }
}

// blockIdx.x is a head of a block of the lattice. A square matrix has its `length` rows one head after another.
extern "C" __global__ void __launch_bounds__(128)
dots(Rows<const bf16> a, Rows<const bf16> b, Rows<float> squares, i64 heads, i64 head_dim, i64 length) {
    const i64 first = blockIdx.x / heads * length, offset = blockIdx.x % heads * head_dim;
    product<false, false>(a[first] + offset, a.stride, b[first] + offset, b.stride, length, length, head_dim,
        [&](int r, int c, float value, float next) { *(float2*)(squares[blockIdx.x * length + r] + c) = make_float2(value, next); });
}

extern "C" __global__ void __launch_bounds__(128)
mix(Rows<const bf16> squares, i64 is_transposed, Rows<const bf16> x, Rows<bf16> out, i64 heads, i64 head_dim, i64 length) {
    const i64 first = blockIdx.x / heads * length, offset = blockIdx.x % heads * head_dim;
    auto emit = [&](int r, int c, float value, float next) { *(u32*)(out[first + r] + offset + c) = pack(value, next); };
    const bf16* square = squares[blockIdx.x * length];
    if (is_transposed) product<true, true>(square, squares.stride, x[first] + offset, x.stride, length, head_dim, length, emit);
    else product<false, true>(square, squares.stride, x[first] + offset, x.stride, length, head_dim, length, emit);
}

// blockIdx.x is a head of a block of the lattice, and blockIdx.y a slot. A warp per query.
extern "C" __global__ void
softmax(Rows<float> scores, Rows<bf16> probabilities, Rows<const u32> slot_rows, i64 slots, i64 ranks, i64 heads, float scale,
        Rows<const float> relative, i64 centre, Rows<const float> same) {
    const int lane = threadIdx.x % 32, head = blockIdx.x % heads, slot = blockIdx.y, each = ranks, length = slots * ranks;
    const i64 query = (i64)blockIdx.x * length + slot * each + threadIdx.x / 32;
    // Each lane has the bias towards one slot. An absent one sees itself, so that no row is empty.
    float bias = MINUS_INFINITY;
    if (lane == slot) bias = relative[head][centre] + same.first[head];
    else if (lane < slots && row_of(slot_rows, slots, blockIdx.x / heads * slots + lane) != NO_ROW) bias = relative[head][centre + slot - lane];
    float* row = scores[query];
    float top = MINUS_INFINITY, sum = 0.f;
    for (int start = 0; start < length; start += 32) {
        const int key = start + lane;
        const float own = __shfl_sync(ALL_LANES, bias, min(key, length - 1) / each);
        if (key < length) top = fmaxf(top, row[key] = row[key] * scale + own);
    }
    top = lanes_max<32>(top);
    for (int key = lane; key < length; key += 32) sum += row[key] = __expf(row[key] - top);
    const float inverse = 1.f / lanes_sum<32>(sum);
    for (int key = lane; key < (length + 7) / 8 * 8; key += 32) probabilities[query][key] = to_bf16(key < length ? row[key] * inverse : 0.f);
}

// In the same grid. It replaces the probabilities by the gradient of the unscaled scores.
extern "C" __global__ void
softmax_backward(Rows<float> d_probabilities, Rows<bf16> probabilities, i64 slots, i64 ranks, i64 heads, float scale,
                 Rows<float> d_relative, i64 centre, Rows<float> d_same) {
    __shared__ float by_slot[32][32];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, head = blockIdx.x % heads, slot = blockIdx.y, each = ranks, length = slots * ranks;
    const i64 query = (i64)blockIdx.x * length + slot * each + warp;
    float* gradient = d_probabilities[query];
    bf16* row = probabilities[query];
    float mean = 0.f;
    for (int key = lane; key < length; key += 32) mean += to_f32(row[key]) * gradient[key];
    mean = lanes_sum<32>(mean);
    for (int key = lane; key < length; key += 32) {
        const float d_score = to_f32(row[key]) * (gradient[key] - mean);
        gradient[key] = d_score, row[key] = to_bf16(d_score * scale);
    }
    __syncwarp();
    float sum = 0.f;
    for (int rank = 0; rank < each && lane < slots; rank++) sum += gradient[lane * each + rank];
    by_slot[warp][lane] = sum;
    __syncthreads();
    if (warp != 0 || lane >= slots) return;
    for (int other = 1; other < each; other++) sum += by_slot[other][lane];
    atomicAdd(d_relative[head] + centre + slot - lane, sum);
    if (lane == slot) atomicAdd(d_same.first + head, sum);
}
