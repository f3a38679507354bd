// Tiles in shared memory and their products on the matrix units: by wgmma if WGMMA is 1, else by mma.sync.
//
// Either way warp w owns rows 16w to 16w + 15 of a product. Of each eight columns j, a lane holds
//   acc[4j], acc[4j + 1]      row lane / 4,     columns 8j + 2 (lane % 4) and the next
//   acc[4j + 2], acc[4j + 3]  row lane / 4 + 8, the same columns
// and the same numbers packed in pairs are a left operand, so one product feeds the next in registers.

extern __shared__ __align__(1024) unsigned char shared_memory[];

INLINE int lane_id() { return threadIdx.x % 32; }
INLINE int warp_id() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }
// The column, and which of the lane's two rows, that acc[i] belongs to.
INLINE int column_of(int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }
INLINE constexpr int half_of(int i) { return i / 2 % 2; }

INLINE u32 shared_address(int offset) { return (u32)__cvta_generic_to_shared(shared_memory) + offset; }

// Copies BYTES from global memory in the background, or zeros if not `valid`.
template <int BYTES> INLINE void copy_async(u32 to, const void* from, bool valid) {
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0));
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(BYTES),
                     "r"(valid ? BYTES : 0));
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;"); }

// A barrier after which all but the last PENDING groups of copies can be read by the whole block.
template <int PENDING> INLINE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#if WGMMA
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
}

// A bf16 matrix as panels of 64 columns in wgmma's 128-byte swizzle, which also keeps ldmatrix free of bank conflicts.
template <int ROWS, int COLS> struct Tile {
    static constexpr int BYTES = ROWS * COLS * 2, PANEL = ROWS * 128, PIECES = COLS / 8;
    int start;

    // Where the 16 bytes from column 8 * piece lie.
    INLINE int offset(int row, int piece) const {
        return start + piece / 8 * PANEL + row * 128 + ((piece ^ row) & 7) * 16;
    }

    // Starts to copy the first `count` (at least 1) rows from `row_at(row)`; the others become zeros.
    template <int THREADS, class RowAt> INLINE void fetch(int count, RowAt row_at) const {
        auto copy = [&](int row, int piece) {
            copy_async<16>(shared_address(offset(row, piece)), row_at(min(row, count - 1)) + piece * 8, row < count);
        };
        if constexpr (THREADS % PIECES == 0) {
            constexpr int APART = THREADS / PIECES;
            const int piece = threadIdx.x % PIECES, first = threadIdx.x / PIECES;
            UNROLL for (int base = 0; base < ROWS; base += APART)
                if (ROWS % APART == 0 || base + first < ROWS) copy(base + first, piece);
        } else {
            _Pragma("unroll 4") for (int i = threadIdx.x; i < ROWS * PIECES; i += THREADS) copy(i / PIECES, i % PIECES);
        }
    }

    // The same for rows that are `stride` elements apart.
    template <int THREADS> INLINE void fetch(int count, const bf16* first_row, i64 stride) const {
        constexpr int APART = THREADS % PIECES == 0 ? THREADS / PIECES : 1;
        if (ROWS % APART != 0 || APART % 8 != 0 || count < ROWS)
            return fetch<THREADS>(count, [&](int row) { return first_row + row * stride; });
        const int piece = threadIdx.x % PIECES, first = threadIdx.x / PIECES;
        const bf16* from = first_row + first * stride + piece * 8;
        const u32 to = shared_address(offset(first, piece));
        UNROLL for (int base = 0; base < ROWS; base += APART, from += APART * stride)
            copy_async<16>(to + base * 128, from, true);
    }

    // Passes a warp's rows of a product through this tile, so that `emit(row, column, values)` gets 16 bytes at a time.
    template <class Emit> INLINE void drain(const float (&acc)[COLS / 2], Emit emit) const {
        const int first = warp_id() * 16, lane = lane_id();
        UNROLL for (int i = 0; i < COLS / 2; i += 2)
            *(u32*)(shared_memory + offset(first + lane / 4 + 8 * half_of(i), i / 4) + lane % 4 * 4) =
                pack(acc[i], acc[i + 1]);
        __syncwarp();
        UNROLL for (int i = lane; i < 16 * PIECES; i += 32) {
            const int row = first + i / PIECES, piece = i % PIECES;
            emit(row, piece * 8, *(const uint4*)(shared_memory + offset(row, piece)));
        }
    }
};

// Where the bulk copy engine finds a matrix's tiles.
struct alignas(128) Map { u64 opaque[16]; };
#define MAP const __grid_constant__ Map

#if WGMMA
INLINE void await_barrier(u32 barrier, u32 lap) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
                 ::"r"(barrier), "r"(lap) : "memory");
}

// One thread starts the bulk copy of a tile from (row, col) of a matrix, whose bytes the barrier expects.
template <int ROWS, int COLS> INLINE void fetch_in_bulk(Tile<ROWS, COLS> tile, const Map& map, int row, int col, u32 barrier) {
    UNROLL for (int panel = 0; panel < COLS / 64; panel++)
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                     ::"r"(shared_address(tile.start + panel * tile.PANEL)), "l"(&map), "r"(col + 64 * panel), "r"(row), "r"(barrier)
                     : "memory");
}
#endif

// Tiles on their way by the bulk copy engine if TMA is 1, one group at a time. The block's first thread asks for them.
// Each `commit` has its `await`, and a barrier of the whole block comes between that and the next group.
struct Bulk {
#if TMA
    u32 barrier, phase = 0;

    INLINE Bulk() {
        __shared__ u64 arrivals;
        barrier = (u32)__cvta_generic_to_shared(&arrivals);
        if (threadIdx.x == 0)
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(barrier) : "memory");
        __syncthreads();
    }

    template <int ROWS, int COLS> INLINE void fetch(Tile<ROWS, COLS> tile, const Map& map, int row, int col) const {
        if (threadIdx.x != 0) return;
        asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier), "n"(ROWS * COLS * 2) : "memory");
        fetch_in_bulk(tile, map, row, col, barrier);
    }

    INLINE void commit() const {
        if (threadIdx.x == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
    }

    INLINE void await() {
        await_barrier(barrier, phase);
        phase ^= 1;
    }
#else
    INLINE void commit() const {}
    INLINE void await() {}
#endif

    // Starts to copy a tile from (row, col) of a matrix, in whichever way. Its rows from `count` on are zeros, or in bulk
    // what the matrix has there.
    template <int THREADS, int ROWS, int COLS>
    INLINE void fetch(Tile<ROWS, COLS> tile, Rows<const bf16> matrix, const Map& map, int row, int col, int count) const {
#if TMA
        fetch(tile, map, row, col);
#else
        tile.template fetch<THREADS>(count, matrix[row] + col, matrix.stride);
#endif
    }
};

template <int N> INLINE void pack_all(u32 (&pairs)[N], const float (&acc)[2 * N]) {
    UNROLL for (int i = 0; i < N; i++) pairs[i] = pack(acc[2 * i], acc[2 * i + 1]);
}

// Calls `emit(half, column, values)` with 16 bytes of one of the lane's two rows at a time, each row times its factor.
// The four lanes that share a row swap their pairs to that end.
template <int N, class Emit> INLINE void emit_rows(const float (&acc)[N], const float (&factors)[2], Emit emit) {
    UNROLL for (int first = 0; first < N; first += 16)
        UNROLL for (int h = 0; h < 2; h++) {
            u32 r[4];
            UNROLL for (int j = 0; j < 4; j++)
                r[j] = pack(acc[first + 4 * j + 2 * h] * factors[h], acc[first + 4 * j + 2 * h + 1] * factors[h]);
            UNROLL for (int bit = 1; bit < 4; bit *= 2)
                UNROLL for (int j = 0; j < 4; j++) {
                    if (j & bit) continue;
                    const bool is_upper = lane_id() & bit;
                    const u32 theirs = __shfl_xor_sync(ALL_LANES, is_upper ? r[j] : r[j | bit], bit);
                    r[j] = is_upper ? theirs : r[j];
                    r[j | bit] = is_upper ? r[j | bit] : theirs;
                }
            emit(h, 2 * first + lane_id() % 4 * 8, make_uint4(r[0], r[1], r[2], r[3]));
        }
}

// Four 8 x 8 matrices, whose rows the lanes name eight each.
template <bool TRANSPOSE> INLINE void load_matrices_at(u32 (&r)[4], u32 address) {
    if constexpr (TRANSPOSE)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address));
}
template <bool TRANSPOSE> INLINE void load_matrices(u32 (&r)[4], int offset) { load_matrices_at<TRANSPOSE>(r, shared_address(offset)); }

// Both halves below define the same four functions:
//   times_transposed(acc, tile a, tile b)        acc = a bT
//   times_transposed(acc, pairs a, tile b, add)  acc = a bT, or acc += a bT
//   add_times(acc, pairs a, tile b)              acc += a b
//   await_products<PENDING>(acc)                 makes `acc` readable, if at most PENDING products started after its own

#if WGMMA

// Keeps the compiler from moving accesses to registers across the start or the end of a product that uses them.
template <int N> INLINE void pin(float (&r)[N]) { UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(r[i])::"memory"); }
template <int N> INLINE void pin(u32 (&r)[N]) { UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(r[i])::"memory"); }

// Groups of eight rows are 1024 bytes apart, and panels `panel` bytes; mode 1 is the 128-byte swizzle.
INLINE u64 descriptor(int offset, int panel) {
    return (shared_address(offset) & 0x3ffff) >> 4 | (u64)(panel >> 4) << 16 | (u64)(1024 >> 4) << 32 | 1ull << 62;
}
// What to add to a tile's descriptor to reach its columns from 16 * step.
INLINE constexpr u64 columns_from(int step, int panel) { return (step / 4 * panel + step % 4 * 32) >> 4; }

#define ACC8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define ACC32(i) ACC8(i), ACC8(i + 8), ACC8(i + 16), ACC8(i + 24)
#define LIST16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define LIST32 LIST16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define LIST64 LIST32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define LIST128 LIST64 \
    ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95" \
    ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define INSTRUCTION(n, add, operands) \
    "{ .reg .pred p; setp.ne.b32 p, " add ", 0; wgmma.mma_async.sync.aligned.m64n" n "k16.f32.bf16.bf16 " operands "; }"

template <int N, int TRANS_A = 0, int TRANS_B = 0> INLINE void wgmma(float* d, u64 a, u64 b, int add) {
    static_assert(N == 256 || (N == 32 || N == 64 || N == 128) && !TRANS_A && !TRANS_B);
    if constexpr (N == 32)
        asm volatile(INSTRUCTION("32", "%18", "{" LIST16 "}, %16, %17, p, 1, 1, 0, 0") : ACC8(0), ACC8(8) : "l"(a), "l"(b), "r"(add));
    else if constexpr (N == 64)
        asm volatile(INSTRUCTION("64", "%34", "{" LIST32 "}, %32, %33, p, 1, 1, 0, 0") : ACC32(0) : "l"(a), "l"(b), "r"(add));
    else if constexpr (N == 128)
        asm volatile(INSTRUCTION("128", "%66", "{" LIST64 "}, %64, %65, p, 1, 1, 0, 0")
                     : ACC32(0), ACC32(32) : "l"(a), "l"(b), "r"(add));
    else
        asm volatile(INSTRUCTION("256", "%130", "{" LIST128 "}, %128, %129, p, 1, 1, %131, %132")
                     : ACC32(0), ACC32(32), ACC32(64), ACC32(96) : "l"(a), "l"(b), "r"(add), "n"(TRANS_A), "n"(TRANS_B));
}

template <int N, int B_AS_STORED> INLINE void wgmma(float* d, const u32* a, u64 b, int add) {
    static_assert(N == 64 || N == 128);
    if constexpr (N == 64)
        asm volatile(INSTRUCTION("64", "%37", "{" LIST32 "}, {%32,%33,%34,%35}, %36, p, 1, 1, %38") : ACC32(0)
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(B_AS_STORED));
    else
        asm volatile(INSTRUCTION("128", "%69", "{" LIST64 "}, {%64,%65,%66,%67}, %68, p, 1, 1, %70") : ACC32(0), ACC32(32)
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(B_AS_STORED));
}

INLINE void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int M, int N, int K> INLINE void times_transposed(float (&acc)[N / 2], Tile<M, K> a, Tile<N, K> b) {
    const u64 left = descriptor(a.start + warp_id() / 4 * 64 * 128, 16), right = descriptor(b.start, 16);
    begin_product();
    UNROLL for (int k = 0; k < K / 16; k++)
        wgmma<N>(acc, left + columns_from(k, a.PANEL), right + columns_from(k, b.PANEL), k > 0);
    commit_product();
}

template <int N, int K> INLINE void times_transposed(float (&acc)[N / 2], u32 (&a)[K / 4], Tile<N, K> b, bool add) {
    const u64 right = descriptor(b.start, 16);
    if (add) pin(acc);
    pin(a);
    begin_product();
    UNROLL for (int k = 0; k < K / 16; k++) wgmma<N, 0>(acc, a + 4 * k, right + columns_from(k, b.PANEL), add || k > 0);
    commit_product();
}

template <int N, int K> INLINE void add_times(float (&acc)[N / 2], u32 (&a)[K / 4], Tile<K, N> b) {
    constexpr int WIDE = N < 128 ? N : 128;
    const u64 right = descriptor(b.start, b.PANEL);
    pin(acc);
    pin(a);
    begin_product();
    UNROLL for (int k = 0; k < K / 16; k++)
        UNROLL for (int n = 0; n < N; n += WIDE)
            wgmma<WIDE, 1>(acc + n / 2, a + 4 * k, right + ((n / 64 * b.PANEL + k * 16 * 128) >> 4), 1);
    commit_product();
}

template <int PENDING, int N> INLINE void await_products(float (&acc)[N]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    pin(acc);
}

#else

// Adds a 16 x 16 by 16 x 16 product.
INLINE void mma(float* d, const u32* a, const u32 (&b)[4]) {
    UNROLL for (int n = 0; n < 2; n++)
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+f"(d[4 * n]), "+f"(d[4 * n + 1]), "+f"(d[4 * n + 2]), "+f"(d[4 * n + 3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * n]), "r"(b[2 * n + 1]));
}

// The same as `load_matrices` at (row + 16 down, piece + 2 along) of a tile, for a row below 16 and a piece below 2. The
// swizzle repeats, so that all of a tile's loads are constants away from four addresses.
template <bool TRANSPOSE, int ROWS, int COLS>
INLINE void load_square(u32 (&r)[4], Tile<ROWS, COLS> tile, int row, int piece, int down, int along) {
    load_matrices<TRANSPOSE>(r, Tile<ROWS, COLS>{0}.offset(row, piece + along % 4 * 2) + tile.start + down * 16 * 128 + along / 4 * tile.PANEL);
}

// Adds the part of a bT that comes from the 16 columns of step k.
template <int N, int K> INLINE void add_columns(float (&acc)[N / 2], const u32* a, Tile<N, K> b, int k) {
    UNROLL for (int n = 0; n < N / 16; n++) {
        u32 right[4];
        load_square<false>(right, b, lane_id() % 8 + lane_id() / 16 * 8, lane_id() / 8 % 2, n, k);
        mma(acc + 8 * n, a, right);
    }
}

template <int M, int N, int K> INLINE void times_transposed(float (&acc)[N / 2], Tile<M, K> a, Tile<N, K> b) {
    UNROLL for (int i = 0; i < N / 2; i++) acc[i] = 0.f;
    a.start += threadIdx.x / 32 * 16 * 128;
    UNROLL for (int k = 0; k < K / 16; k++) {
        u32 left[4];
        load_square<false>(left, a, lane_id() % 16, lane_id() / 16, 0, k);
        add_columns(acc, left, b, k);
    }
}

template <int N, int K> INLINE void times_transposed(float (&acc)[N / 2], u32 (&a)[K / 4], Tile<N, K> b, bool add) {
    if (!add) UNROLL for (int i = 0; i < N / 2; i++) acc[i] = 0.f;
    UNROLL for (int k = 0; k < K / 16; k++) add_columns(acc, a + 4 * k, b, k);
}

template <int N, int K> INLINE void add_times(float (&acc)[N / 2], u32 (&a)[K / 4], Tile<K, N> b) {
    UNROLL for (int k = 0; k < K / 16; k++)
        UNROLL for (int n = 0; n < N / 16; n++) {
            u32 right[4];
            load_square<true>(right, b, lane_id() % 16, lane_id() / 16, k, n);
            mma(acc + 8 * n, a + 4 * k, right);
        }
}

template <int PENDING, int N> INLINE void await_products(float (&)[N]) {}

#endif
