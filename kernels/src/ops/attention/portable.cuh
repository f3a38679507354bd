// Loads and products for the portable kernels. Beside mma.sync every other instruction costs Hopper a cycle too, so a
// lane works out its addresses once.

// The same value, which the compiler can only keep and not compute again.
template <class T> INLINE T kept(T value) { return __shfl_sync(ALL_LANES, value, lane_id()); }

// A barrier that also ends a thread's copies. Warps with different roles may reach it at different places.
INLINE void await_block() { asm volatile("cp.async.wait_all; bar.sync 0;" ::: "memory"); }

// A lane's address for ldmatrix in a tile's first 16 x 16 square. The other squares are an XOR and a constant away.
struct Squares {
    u32 address;

    INLINE Squares(int row, int piece, int start) : address(kept(shared_address(Tile<16, 64>{start}.offset(row, piece)))) {}
    // For a left factor, or a right one that is read transposed.
    INLINE static Squares down_first(int start = 0) { return {lane_id() % 16, lane_id() / 16, start}; }
    // For a right factor, or a left one that is read transposed.
    INLINE static Squares along_first() { return {lane_id() % 8 + lane_id() / 16 * 8, lane_id() / 8 % 2, 0}; }

    template <bool TRANSPOSE, int ROWS, int COLS> INLINE void load(u32 (&r)[4], Tile<ROWS, COLS> tile, u32 down, u32 along) const {
        load_matrices_at<TRANSPOSE>(r, (address ^ along % 4 * 32) + tile.start + down * 16 * 128 + along / 4 * tile.PANEL);
    }

    // Adds 16 columns of each band, times those of a tile from 16 * step, transposed.
    template <int H, int N, int K> INLINE void add_transposed(float (&acc)[H][N / 2], const u32 (&left)[H][4], Tile<N, K> tile, int step) const {
        UNROLL for (int n = 0; n < N / 16; n++) {
            u32 right[4];
            load<false>(right, tile, n, step);
            UNROLL for (int h = 0; h < H; h++) mma(acc[h] + 8 * n, left[h], right);
        }
    }

    // The same with a tile's rows from 16 * step.
    template <int H, int N, int K, int COLS> INLINE void add(float (&acc)[H][N], const u32 (&left)[H][4], Tile<K, COLS> tile, int step) const {
        UNROLL for (int n = 0; n < N / 8; n++) {
            u32 right[4];
            load<true>(right, tile, step, n);
            UNROLL for (int h = 0; h < H; h++) mma(acc[h] + 8 * n, left[h], right);
        }
    }
};

// The left factor that is each band's columns from 16 * step.
template <int H, int N> INLINE void pack_columns(u32 (&left)[H][4], const float (&acc)[H][N], int step) {
    UNROLL for (int h = 0; h < H; h++)
        UNROLL for (int i = 0; i < 4; i++) left[h][i] = pack(acc[h][8 * step + 2 * i], acc[h][8 * step + 2 * i + 1]);
}

// A thread's share of the copies that COPIERS threads make into tiles.
template <int COPIERS> struct Copier {
    const int row = threadIdx.x % COPIERS / 8;
    const u32 address = kept(shared_address(Tile<16, 64>{0}.offset(row, threadIdx.x % 8)));

    // Starts to copy a tile from (first, col) of a matrix. Its row `last` stands in for those after it.
    template <int ROWS, int COLS> INLINE void fetch(Tile<ROWS, COLS> tile, Rows<const bf16> matrix, int first, int last, int col) const {
        static_assert(ROWS % (COPIERS / 8) == 0);
        const char* own = (const char*)(matrix.first + col + threadIdx.x % 8 * 8);
        UNROLL for (int base = 0; base < ROWS; base += COPIERS / 8) {
            const char* from = own + (u64)(u32)min(first + base + row, last) * (u32)(2 * matrix.stride);
            UNROLL for (int panel = 0; panel < COLS / 64; panel++)
                copy_async<16>(address + tile.start + base * 128 + panel * tile.PANEL, from + 128 * panel, true);
        }
    }
};
