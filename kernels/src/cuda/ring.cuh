// What Hopper kernels need whose warps have roles: buffers that some warps fill and others use.

INLINE void fence_for_products() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }

// A thread's place in a ring of buffers. Each has a barrier that says it is full, and one that says it is free.
template <int OFFSET, int COUNT> struct Ring {
    static constexpr int END = OFFSET + 16 * COUNT;
    int stage = 0;
    u32 lap = 0;

    // A barrier of the whole block must follow.
    INLINE static void init(int fillers, int users) {
        if (threadIdx.x < COUNT)
            asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; mbarrier.init.shared::cta.b64 [%0 + 8], %2; fence.proxy.async.shared::cta;"
                         ::"r"(shared_address(OFFSET + 16 * threadIdx.x)), "r"(fillers), "r"(users) : "memory");
    }

    INLINE u32 full() const { return shared_address(OFFSET + 16 * stage); }
    INLINE void await_full() const { await_barrier(full(), lap); }
    INLINE void await_free() const { await_barrier(full() + 8, lap ^ 1); }
    INLINE void advance() { if (++stage == COUNT) stage = 0, lap ^= 1; }

    // A warp has done with the buffer, and goes on to the next.
    INLINE void release() {
        if (lane_id() == 0) arrive(full() + 8);
        advance();
    }

    // One thread's arrival, with the bytes of the bulk copies that it is about to start.
    INLINE void expect(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full()), "r"(bytes) : "memory");
    }

    // A thread's arrival, once its own `copy_async`s are done.
    INLINE void arrive_with_copies() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full()) : "memory");
    }

    template <int ROWS, int COLS> INLINE void fetch(Tile<ROWS, COLS> tile, const Map& map, int row, int col) const {
        fetch_in_bulk(tile, map, row, col, full());
    }

    INLINE void fetch(int offset, const void* from, u32 bytes) const {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     ::"r"(shared_address(offset)), "l"(from), "r"(bytes), "r"(full()) : "memory");
    }
};
