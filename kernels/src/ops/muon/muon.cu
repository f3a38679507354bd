// All tensors are contiguous matrices of `count` elements, a multiple of four.

INLINE float coarse(float value) { return to_f32(to_bf16(value)); }

extern "C" __global__ void __launch_bounds__(256)
momentum(Rows<float> gradients, Rows<float> mean, i64 count, float decay, Rows<const float> partials,
         Rows<const float> divisor, float clip) {
    const float scale = gradient_scale(partials, divisor, clip);
    GRID_LOOP(i, count / 4) {
        float4 g = ((float4*)gradients.first)[i], m = ((float4*)mean.first)[i];
        auto update = [&](float& g, float& m) {
            g *= scale;
            m = decay * m + (1.f - decay) * g;
            g = isnan(scale) ? 0.f : coarse(decay * m + (1.f - decay) * g);
        };
        update(g.x, m.x), update(g.y, m.y), update(g.z, m.z), update(g.w, m.w);
        ((float4*)gradients.first)[i] = g;
        if (!isnan(scale)) ((float4*)mean.first)[i] = m;
    }
}

extern "C" __global__ void __launch_bounds__(256)
normalise(Rows<const float> x, Rows<const float> partials, float least, Rows<bf16> out, i64 count) {
    float squares = 0.f;
    for (int i = threadIdx.x; i < PARTIALS; i += blockDim.x) squares += partials.first[i];
    const float norm = fmaxf(coarse(sqrtf(block_sum(squares))), least);
    GRID_LOOP(i, count / 4) {
        const float4 v = ((const float4*)x.first)[i];
        ((uint2*)out.first)[i] = make_uint2(pack(v.x / norm, v.y / norm), pack(v.z / norm, v.w / norm));
    }
}

extern "C" __global__ void __launch_bounds__(256)
descend(Rows<float> weights, Rows<float> directions, Rows<bf16> rounded, i64 count, float keep, float rate,
        Rows<const float> partials, Rows<const float> divisor, float clip) {
    if (isnan(gradient_scale(partials, divisor, clip))) return;
    GRID_LOOP(i, count / 4) {
        const float4 d = ((float4*)directions.first)[i], old = ((float4*)weights.first)[i];
        const float4 w = {old.x * keep - rate * d.x, old.y * keep - rate * d.y, old.z * keep - rate * d.z, old.w * keep - rate * d.w};
        clear((float4*)directions.first + i, d);
        ((float4*)weights.first)[i] = w;
        if (rounded) ((uint2*)rounded.first)[i] = make_uint2(pack(w.x, w.y), pack(w.z, w.w));
    }
}
