// Packs keys and values for the forward pass in INT8.

// A key beside its value, so that a round is one run of bytes. In each 32 dimensions of the value the pairs are transposed
// as 4 x 4, which leaves a lane with eight neighbouring results.
struct KeyAndValue {
    Int8Head key;
    u32 value[PARTS][4][4];
};

INLINE void prefetch(const void* line) { asm volatile("prefetch.global.L1 [%0];" ::"l"(line)); }

// A warp per group and key head. `packed` has the groups of one head after those of another.
extern "C" __global__ void __launch_bounds__(32)
pack_keys(Rows<const bf16> k, Rows<const bf16> v, i64 keys, Rows<uint4> packed, Rows<const float> v_rows, Rows<const float> v_cols,
          Rows<const float> of_rows, Rows<const float> of_cols, Rows<const float> weight, Rows<const float> angles, float eps) {
    __shared__ KeyAndValue group[KEY_GROUP];
    const int first = blockIdx.x * KEY_GROUP, head = blockIdx.y;
    UNROLL for (int col = 0; col < HEAD; col += 64) prefetch(k[min(first + lane_id(), (int)keys - 1)] + head * HEAD + col);
    const Unready of_values{v_rows, v_cols};
    UNROLL for (int i = 0; i < 4; i++) {
        const int at = 8 * i + lane_id() / 4, key = min(first + at, (int)keys - 1);
        const Pieces raw = Pieces::read(v[key] + head * HEAD);
        UNROLL for (int part = 0; part < PARTS; part++) {
            Eight value = of_values.with_columns(raw, head, part);
            EACH(j) value[j] *= of_values.of_row(key);
            UNROLL for (int j = 0; j < 4; j++) group[at].value[part][j][lane_id() % 4] = pack(value[2 * j], value[2 * j + 1]);
        }
    }
    Int8Band bands[2];
    float scale;
    Unready{of_rows, of_cols, weight, angles, eps}.with_reader(k, [&](auto read) {
        scale = round_group(bands, first, keys, [&](int key) { return read(key, head); });
    });
    UNROLL for (int i = 0; i < 4; i++) bands[i / 2].store(i % 2, group[8 * i + lane_id() / 4].key, scale);
    __syncwarp();
    uint4* to = packed.first + ((i64)blockIdx.y * gridDim.x + blockIdx.x) * (sizeof group / 16);
    UNROLL for (int i = 0; i < sizeof group / 16; i += 32) to[i + lane_id()] = ((const uint4*)group)[i + lane_id()];
}
