// What turns a step's summed gradients into their clipped mean. It is NaN for a step that must be left out.
INLINE float gradient_scale(Rows<const float> partials, Rows<const float> divisor, float clip) {
    float squares = 0.f;
    for (int i = threadIdx.x; i < PARTIALS; i += blockDim.x) squares += partials.first[i];
    const float norm = sqrtf(block_sum(squares)) / *divisor.first;
    return isfinite(norm) ? fminf(1.f, clip / (norm + 1e-6f)) / *divisor.first : __int_as_float(0x7fc00000);
}

// Clears four gradients that were loaded as `g`. The zero is made from them, so that its store cannot start while that
// load is in flight, which would slow both several times over.
INLINE void clear(float4* gradients, float4 g) {
    const float zero = fminf(fabsf(g.x), 0.f);
    *gradients = make_float4(zero, zero, zero, zero);
}
