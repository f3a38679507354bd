extern "C" __global__ void __launch_bounds__(256)
adamw(Rows<float> weights, Rows<float> gradients, Rows<float> mean, Rows<float> square, Rows<bf16> rounded, i64 count,
      Rows<const float> partials, Rows<const float> divisor, float clip, float keep, float rate, float root_correction,
      float beta1, float beta2, float epsilon) {
    const float scale = gradient_scale(partials, divisor, clip);
    GRID_LOOP(i, count / 4) {
        const float4 g = ((float4*)gradients.first)[i];
        float4 w = ((float4*)weights.first)[i], m = ((float4*)mean.first)[i], v = ((float4*)square.first)[i];
        auto update = [&](float& w, float g, float& m, float& v) {
            g *= scale;
            m = beta1 * m + (1.f - beta1) * g;
            v = beta2 * v + (1.f - beta2) * g * g;
            w = w * keep - rate * m / (sqrtf(v) * root_correction + epsilon);
        };
        update(w.x, g.x, m.x, v.x);
        update(w.y, g.y, m.y, v.y);
        update(w.z, g.z, m.z, v.z);
        update(w.w, g.w, m.w, v.w);
        clear((float4*)gradients.first + i, g);
        if (isnan(scale)) continue;
        ((float4*)weights.first)[i] = w;
        ((float4*)mean.first)[i] = m;
        ((float4*)square.first)[i] = v;
        if (rounded) ((uint2*)rounded.first)[i] = make_uint2(pack(w.x, w.y), pack(w.z, w.w));
    }
}
