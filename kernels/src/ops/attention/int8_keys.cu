// Packs keys and values for the forward pass in INT8.

// A key beside its value, so that a round is one run of bytes. In each 32 dimensions of the value the pairs are transposed
// as 4 x 4, which leaves a lane with eight neighbouring results.
struct KeyAndValue {
    Int8Head key;
    u32 value[PARTS][4][4];
};

INLINE void prefetch(const void* line) { asm volatile("prefetch.global.L1 [%0];" ::"l"(line)); }

// A block per group and key head, with a warp for each band. `packed` has the groups of one head after those of another.
extern "C" __global__ void __launch_bounds__(64, HEAD <= 128 ? 8 : 4)
pack_keys(Rows<const bf16> k, Rows<const bf16> v, i64 keys, Rows<uint4> packed, Rows<const float> v_rows, Rows<const float> v_cols,
          Rows<const float> of_rows, Rows<const float> of_cols, Rows<const float> weight, Rows<const float> angles, float eps) {
    __shared__ KeyAndValue group[KEY_GROUP];
    __shared__ float peaks[2];
    const int head = blockIdx.y, band = threadIdx.x / 32, first = 16 * band + lane_id() / 4;
    auto key_of = [&](int h) { return min((int)blockIdx.x * KEY_GROUP + first + 8 * h, (int)keys - 1); };
    UNROLL for (int h = 0; h < 2; h++) prefetch(k[key_of(h)] + head * HEAD + lane_id() % 4 * HEAD / 4);
    const Unready of_values{v_rows, v_cols};
    UNROLL for (int h = 0; h < 2; h++) {
        const Pieces raw = Pieces::read(v[key_of(h)] + head * HEAD);
        UNROLL for (int part = 0; part < PARTS; part++) {
            Eight value = of_values.with_columns(raw, head, part);
            EACH(j) value[j] *= of_values.of_row(key_of(h));
            UNROLL for (int j = 0; j < 4; j++) group[first + 8 * h].value[part][j][lane_id() % 4] = pack(value[2 * j], value[2 * j + 1]);
        }
    }
    Unready{of_rows, of_cols, weight, angles, eps}.with_reader(k, [&](auto read) {
        const Transformed heads([&](int h) { return read(key_of(h), head); });
        const float peak = lanes_max<32>(fmaxf(heads.peak(0), heads.peak(1)));
        if (lane_id() == 0) peaks[band] = peak;
        __syncthreads();
        Int8Band own;
        UNROLL for (int h = 0; h < 2; h++) own.store(h, group[first + 8 * h].key, own.round(heads, h, fmaxf(peaks[0], peaks[1])));
    });
    __syncthreads();
    uint4* to = packed.first + ((i64)blockIdx.y * gridDim.x + blockIdx.x) * (sizeof group / 16);
    UNROLL for (int i = threadIdx.x; i < sizeof group / 16; i += 64) to[i] = ((const uint4*)group)[i];
}
