// A thread takes eight channels through RUN tokens. It keeps the three tokens before in registers, and reads AHEAD ahead.
constexpr int AHEAD = 8;

extern "C" __global__ void __launch_bounds__(THREADS, 3)
convolve(Rows<const bf16> x, Rows<const float> taps, Rows<const u32> positions, Rows<bf16> out, i64 tokens, i64 channels,
         i64 key_channels) {
    static_assert(RUN == 32, "each lane reads one token's position");
    const int wanted = (blockIdx.y * THREADS + threadIdx.x) * 8, col = min(wanted, (int)channels - 8);
    const int first = blockIdx.x * RUN, last = tokens - 1, count = min(RUN, last + 1 - first);
    auto read = [&](int token) { return __ldg((const uint4*)(x[min(max(token, 0), last)] + col)); };
    uint4 coming[AHEAD];
    UNROLL for (int t = 0; t < AHEAD; t++) coming[t] = read(first + t);
    const u32 position = *positions[min(first + threadIdx.x % 32, last)];
    const u32 starts = __ballot_sync(ALL_LANES, position == 0), at_first = __shfl_sync(ALL_LANES, position, 0);
    // Token t of the run lies at t % 4.
    Eight window[4];
    UNROLL for (int back = 1; back < 4; back++) window[4 - back] = at_first >= back ? unpack(read(first - back)) : Eight{};
    float4 w[8];
    EACH(i) w[i] = *(const float4*)taps[col + i];
    const bool has_norms = __any_sync(ALL_LANES, col < 2 * key_channels);
    const float length = col < key_channels ? rsqrtf(KEY_DIM) : 1.f;

    auto convolve_from = [&](int base, u32 starts) {
        UNROLL for (int t = 0; t < AHEAD; t++) {
            if (starts >> t & 1) UNROLL for (int back = 0; back < 4; back++) window[back] = {};
            window[t % 4] = unpack(coming[t]);
            if (base + AHEAD < count) coming[t] = read(first + base + AHEAD + t);
            Eight y;
            EACH(i) {
                y[i] = w[i].x * window[(t + 1) % 4][i] + w[i].y * window[(t + 2) % 4][i] + w[i].z * window[(t + 3) % 4][i] +
                       w[i].w * window[t % 4][i];
                y[i] *= sigmoid(y[i]);
            }
            if (has_norms) {
                const float unit = rsqrtf(lanes_sum<KEY_DIM / 8>(dot(y, y)) + 1e-6f);
                EACH(i) y[i] *= col < 2 * key_channels ? unit * length : 1.f;
            }
            if (wanted < channels && base + t < count) store(out[first + base + t] + col, y);
        }
    };
    // Most tokens are far from a row's start, and get code that does not look for one.
    _Pragma("unroll 1") for (int base = 0; base < count; base += AHEAD)
        if (starts >> base) convolve_from(base, starts >> base);
        else convolve_from(base, 0);
}
