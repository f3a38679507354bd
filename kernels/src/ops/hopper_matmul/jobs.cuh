// How the blocks of a cluster share a product, and fetch its factors.
//
// A job is two by two tiles, and a cluster of four blocks fetches each of its factors' rows once for the two blocks that
// need it. A cluster of two takes the job's left half and then its right. With GATED the rows of `b` are a gate's and then
// those of `up`, and a tile has as many of each. A_TRANSPOSED and B_TRANSPOSED say that a factor is summed over its rows.
constexpr int ROWS = FP8 ? 256 : 192, COLS = 256, OUT_COLS = GATED ? COLS / 2 : COLS, STEP = FP8 ? 128 : 64;
constexpr int WARPS = FP8 ? 8 : 12, STAGES = 3, LEFT_BYTES = 128 * ROWS, STAGE_BYTES = LEFT_BYTES + 128 * COLS;
// The rows of one bulk copy.
constexpr int BOX = FP8 ? 128 : 64;
// Each warp stores through two panels, and in FP8 the columns' scales of two tiles are kept.
using Panel = Tile<16, 64>;
constexpr int PANELS_AT = STAGES * STAGE_BYTES, SCALES_AT = PANELS_AT + 2 * WARPS * Panel::BYTES;
using Stages = Ring<SCALES_AT + 8 * COLS, STAGES>;
// The cluster's next half of a job, and the barrier that announces it.
constexpr int CLAIM_AT = Stages::END, CLAIMED_AT = CLAIM_AT + 8;
// The jobs that run together are this many high, so that they read the least between them.
constexpr int SWEEP = 6;

INLINE int cluster_size() {
    int size;
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
    return size;
}
INLINE int cluster_rank() { return blockIdx.x & cluster_size() - 1; }
INLINE void cluster_barrier() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

INLINE u32 in_block(u32 address, int rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

INLINE bool is_elected() {
    u32 is_it;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is_it));
    return is_it;
}

INLINE void enter_cluster() {
    asm volatile("griddepcontrol.launch_dependents;");
    if (threadIdx.x == 0) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(CLAIMED_AT)) : "memory");
    Stages::init(1, WARPS * cluster_size());
    cluster_barrier();
}

INLINE void leave_cluster() {
    asm volatile("wgmma.wait_group.sync.aligned 0; cp.async.bulk.wait_group 0;" ::: "memory");
    // The other blocks may still release stages here.
    cluster_barrier();
    if (blockIdx.x == 0) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// A warp tells the cluster that it has done with a stage.
INLINE void release(int stage) {
    if (lane_id() < cluster_size())
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(Stages{stage}.full() + 8, lane_id())) : "memory");
}

// A warp's way through its block's tiles.
struct Jobs {
    u32 down, across, half = 1, lap = 0;

    INLINE Jobs(int rows, int cols) : down((rows + 2 * ROWS - 1) / (2 * ROWS)), across((cols + 2 * OUT_COLS - 1) / (2 * OUT_COLS)) {}
    INLINE bool has_tile() const { return half / 2 < down * across; }

    // The next is claimed only after every warp has released stages of this one, so one place holds them all in turn.
    INLINE void advance() {
        await_barrier(shared_address(CLAIMED_AT), lap);
        lap ^= 1;
        half = __shfl_sync(ALL_LANES, *(volatile u32*)(shared_memory + CLAIM_AT), 0) + cluster_rank() / 2;
    }

    // The tile's first row and column. Sweeps go to and fro.
    INLINE int2 corner() const {
        const u32 job = half / 2, sweep = job / (SWEEP * across), top = sweep * SWEEP, height = min(SWEEP, (int)(down - top));
        const u32 at = job - top * across, along = sweep % 2 ? across - 1 - at / height : at / height;
        return make_int2(((top + at % height) * 2 + blockIdx.x % 2) * ROWS, (2 * along + half % 2) * OUT_COLS);
    }

    // Chooses the cluster's next tiles. A pair takes twice as long, so it leaves the last jobs to the clusters of four.
    INLINE void claim(u32* counter, int fours) const {
        if (cluster_rank() != 0) return;
        if (is_elected()) {
            const bool is_pair = cluster_size() == 2;
            const u32 next = is_pair && half % 2 == 0 ? half + 1
                             : is_pair && *(volatile u32*)counter + fours >= down * across ? 2 * down * across
                             : 2 * atomicAdd(counter, 1);
            _Pragma("unroll 1") for (int rank = 0; rank < cluster_size(); rank++)
                asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], 4; "
                             "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%1], %2, [%0];"
                             ::"r"(in_block(shared_address(CLAIMED_AT), rank)), "r"(in_block(shared_address(CLAIM_AT), rank)), "r"(next) : "memory");
        }
        __syncwarp();
    }
};

// The one warp of a block that fills its stages. It needs eight steps or more in a tile.
struct Feeder {
    const Map &a, &b;
    const float* of_cols;
    u32* counter;
    int fours, cols, steps;
    Jobs jobs;
    Stages ring;
    int2 corner;
    int step;

    INLINE void start() { jobs.claim(counter, fours), next_tile(); }
    INLINE void next_tile() { jobs.advance(), corner = jobs.corner(), step = 0; }

    template <bool TRANSPOSED> INLINE void share(int offset, const Map& map, int first, int blocks) const {
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                     ::"r"(shared_address(ring.stage * STAGE_BYTES + offset)), "l"(&map), "r"(TRANSPOSED ? first : step * STEP),
                     "r"(TRANSPOSED ? step * STEP : first), "r"(ring.full()), "h"((unsigned short)blocks) : "memory");
    }

    // Starts the copies of one step, once its stage is free.
    INLINE void feed() {
        ring.await_free();
        if (is_elected()) {
            const int rank = cluster_rank(), scale_bytes = FP8 && step == 0 ? 4 * max(min(OUT_COLS, cols - corner.y), 0) : 0;
            const bool is_pair = cluster_size() == 2;
            ring.expect(STAGE_BYTES + COLS / OUT_COLS * scale_bytes);
            UNROLL for (int row = 0; row < ROWS; row += BOX)
                if (is_pair || row / BOX % 2 == rank / 2) share<A_TRANSPOSED>(128 * row, a, corner.x + row, (is_pair ? 1 : 5) << rank % 2);
            UNROLL for (int col = 0; col < COLS / 2; col += BOX)
                share<B_TRANSPOSED>(LEFT_BYTES + 128 * (rank % 2 * COLS / 2 + col), b, corner.y + rank % 2 * (GATED ? cols : COLS / 2) + col, 3 << (rank & 2));
            if (scale_bytes > 0) UNROLL for (int part = 0; part < COLS / OUT_COLS; part++)
                ring.fetch(SCALES_AT + 4 * (jobs.lap * COLS + part * OUT_COLS), of_cols + part * cols + corner.y, scale_bytes);
        }
        __syncwarp();
        ring.advance();
        if (++step == steps - 1) jobs.claim(counter, fours);
        if (step == steps) next_tile();
    }
};
