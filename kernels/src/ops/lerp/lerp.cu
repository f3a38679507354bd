extern "C" __global__ void __launch_bounds__(256) lerp(Rows<const float> x, Rows<float> out, i64 count, float share) {
    GRID_LOOP(i, count / 8) {
        const Eight towards = load(x.first + 8 * i);
        Eight mean = load(out.first + 8 * i);
        EACH(at) mean[at] = (1.f - share) * mean[at] + share * towards[at];
        ((float4*)out.first)[2 * i] = make_float4(mean[0], mean[1], mean[2], mean[3]);
        ((float4*)out.first)[2 * i + 1] = make_float4(mean[4], mean[5], mean[6], mean[7]);
    }
}
