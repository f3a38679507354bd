// A thread takes eight channels through RUN tokens, keeping the three tokens before in registers.
extern "C" __global__ void __launch_bounds__(THREADS)
convolve(Rows<const bf16> x, Rows<const float> taps, Rows<const u32> positions, Rows<bf16> out, i64 tokens, i64 channels,
         i64 key_channels) {
    const int wanted = (blockIdx.y * THREADS + threadIdx.x) * 8, col = min(wanted, (int)channels - 8);
    const i64 first = (i64)blockIdx.x * RUN;
    float4 w[8];
    EACH(i) w[i] = *(const float4*)taps[col + i];
    uint4 raw[RUN + 3];
    UNROLL for (int t = 0; t < RUN + 3; t++) raw[t] = *(const uint4*)(x[min(max(first + t - 3, 0ll), tokens - 1)] + col);
    UNROLL for (int t = 0; t < RUN; t++) {
        if (first + t >= tokens) break;
        const u32 position = *positions[first + t];
        auto before = [&](u32 back) { return position >= back ? unpack(raw[t + 3 - back]) : Eight{}; };
        const Eight a = before(3), b = before(2), c = before(1), d = before(0);
        Eight y;
        EACH(i) {
            y[i] = w[i].x * a[i] + w[i].y * b[i] + w[i].z * c[i] + w[i].w * d[i];
            y[i] *= sigmoid(y[i]);
        }
        const float unit = rsqrtf(lanes_sum<KEY_DIM / 8>(dot(y, y)) + 1e-6f);
        const float scale = col < key_channels ? unit * rsqrtf(KEY_DIM) : col < 2 * key_channels ? unit : 1.f;
        EACH(i) y[i] *= scale;
        if (wanted < channels) store(out[first + t] + col, y);
    }
}
