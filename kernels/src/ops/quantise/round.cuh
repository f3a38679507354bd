// Rounding to E4M3, or with E5M2 to E5M2.
constexpr float LARGEST = E5M2 ? 57344.f : 448.f;

INLINE u32 round_four(float a, float b, float c, float d) {
    unsigned short low = 0, high = 0;
#if __CUDA_ARCH__ < 890
    __trap();
#elif E5M2
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %3, %2; cvt.rn.satfinite.e5m2x2.f32 %1, %5, %4;"
        : "=&h"(low), "=h"(high) : "f"(a), "f"(b), "f"(c), "f"(d));
#else
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %3, %2; cvt.rn.satfinite.e4m3x2.f32 %1, %5, %4;"
        : "=&h"(low), "=h"(high) : "f"(a), "f"(b), "f"(c), "f"(d));
#endif
    return low | (u32)high << 16;
}

INLINE void store_rounded(unsigned char* to, Eight v, float inverse) {
    EACH(i) v[i] *= inverse;
    *(uint2*)to = make_uint2(round_four(v[0], v[1], v[2], v[3]), round_four(v[4], v[5], v[6], v[7]));
}

// What the scale of a bounded row follows from, as `BoundRows` describes it.
struct Extent {
    float peak = 0.f, sum = 0.f;

    INLINE void add(const Eight& values) { EACH(i) peak = fmaxf(peak, fabsf(values[i])), sum += fabsf(values[i]); }

    // Floats that are not negative are ordered as their bits are.
    INLINE static float2 of_warp(float2 own) {
        return {__uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(own.x))), lanes_sum<32>(own.y)};
    }

    // That of the whole block's values. All threads must call it, once.
    INLINE Extent of_block() const {
        __shared__ float2 per_warp[32];
        const float2 own = of_warp({peak, sum});
        if (threadIdx.x % 32 == 0) per_warp[threadIdx.x / 32] = own;
        __syncthreads();
        const float2 all = of_warp(threadIdx.x % 32 < blockDim.x / 32 ? per_warp[threadIdx.x % 32] : float2{});
        return {all.x, all.y};
    }

    // `scale`, doubled as often as the row needs.
    INLINE float bounded(float scale) const {
        const float excess = fmaxf(__fdividef(peak, 240.f * scale) * __fdividef(sum, 240.f * scale), 1.f);
        return scale * fast_exp2(ceilf(0.5f * __log2f(excess)));
    }

    // The scale at which the row fills the format's range, and that of the bounded row.
    INLINE float filling(float least) const { return fmaxf(peak / LARGEST, least); }
    INLINE float scale(float least) const { return bounded(filling(least)); }
};
