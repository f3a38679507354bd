// How a warp stores its 16 rows of a tile, or with ADDS adds them to what is there. With F32 they are not rounded.
constexpr int PANEL_COLS = F32 ? 32 : 64, PANELS = OUT_COLS / PANEL_COLS;

// One panel of the rows that start at `corner`. `value(i)` is the lane's i-th pair of sums.
template <class Value> INLINE void store_panel(int panel, int2 corner, const Map& out, Value value) {
    auto rounded = [&](int i) {
        const float2 x = value(i), up = value((i + COLS / 8) % (COLS / 4));
        return GATED ? pack(x.x * sigmoid(x.x) * up.x, x.y * sigmoid(x.y) * up.y) : pack(x.x, x.y);
    };
    const Panel staging{PANELS_AT + (2 * (int)(threadIdx.x / 32) + panel % 2) * Panel::BYTES};
    const int lane = lane_id();
    if (lane == 0) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
    __syncwarp();
#if F32
    UNROLL for (int i = 0; i < 8; i++)
        *(float2*)(shared_memory + staging.offset(lane / 4 + i % 2 * 8, i / 2 * 2 + lane % 4 / 2) + lane % 2 * 8) = value(8 * panel + i);
#else
    UNROLL for (int piece = 0; piece < 8; piece += 2) {
        const int i = 16 * panel + 2 * piece;
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(shared_address(staging.offset(lane % 16, piece + lane / 16))),
                     "r"(rounded(i)), "r"(rounded(i + 1)), "r"(rounded(i + 2)), "r"(rounded(i + 3)));
    }
#endif
    fence_for_products(), __syncwarp();
    if (lane == 0)
        asm volatile(
#if ADDS
            "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add"
#else
            "cp.async.bulk.tensor.2d.global.shared::cta"
#endif
            ".bulk_group [%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;"
            ::"l"(&out), "r"(corner.y + PANEL_COLS * panel), "r"(corner.x), "r"(shared_address(staging.start)) : "memory");
}
