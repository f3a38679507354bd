INLINE Eight load_rounded(const unsigned char* from) {
    Eight values = {};
#if __CUDA_ARCH__ >= 890
    const uint2 raw = *(const uint2*)from;
    UNROLL for (int i = 0; i < 8; i += 2)
        asm("{ .reg .b32 both; .reg .f16 a, b; cvt.rn.f16x2.e4m3x2 both, %2; mov.b32 {a, b}, both; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
            : "=f"(values[i]), "=f"(values[i + 1]) : "h"((unsigned short)((i < 4 ? raw.x : raw.y) >> i % 4 * 8)));
#endif
    return values;
}

// A block per row.
extern "C" __global__ void bound(Rows<unsigned char> values, i64 cols, Rows<float> scales) {
    unsigned char* row = values[blockIdx.x];
    Extent<true> extent;
    _Pragma("unroll 4") for (int col = threadIdx.x * 8; col < cols; col += blockDim.x * 8) extent.add(load_rounded(row + col));
    const float factor = extent.of_block().bounded(1.f), inverse = 1.f / factor;
    if (threadIdx.x == 0) scales.first[blockIdx.x] *= factor;
    _Pragma("unroll 4") for (int col = threadIdx.x * 8; col < cols; col += blockDim.x * 8)
        store_rounded(row + col, load_rounded(row + col), inverse);
}
