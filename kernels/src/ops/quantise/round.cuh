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

// A row's scale, and what its values are multiplied by before they are rounded.
struct Scale { float value, inverse; };

// What a row's scale follows from. With BOUNDS the row is left bounded, as `BoundRows` describes it, which only Hopper's
// sums in FP16 need.
template <bool BOUNDS = HOPPER> struct Extent {
    float peak = 0.f, sum = 0.f;

    INLINE void add(const Eight& values) { EACH(i) peak = fmaxf(peak, fabsf(values[i])), sum += fabsf(values[i]); }

    // That of the whole block's values. A norm's `squares` are summed too, behind the same barrier. All threads must call
    // it, and another barrier must lie between two calls.
    INLINE Extent of_block(float* squares = nullptr) const {
        __shared__ float4 per_warp[32];
        // Floats that are not negative are ordered as their bits are.
        auto of_warp = [&](float4 own) {
            const float most = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(own.x)));
            return make_float4(most, BOUNDS ? lanes_sum<32>(own.y) : 0.f, squares ? lanes_sum<32>(own.z) : 0.f, 0.f);
        };
        const float4 own = of_warp({peak, sum, squares ? *squares : 0.f});
        if (threadIdx.x % 32 == 0) per_warp[threadIdx.x / 32] = own;
        __syncthreads();
        const float4 all = of_warp(threadIdx.x % 32 < blockDim.x / 32 ? per_warp[threadIdx.x % 32] : float4{});
        if (squares) *squares = all.z;
        return {all.x, all.y};
    }

    // `scale`, doubled as often as the row needs.
    INLINE float bounded(float scale) const {
        const float excess = fmaxf(__fdividef(peak, 240.f * scale) * __fdividef(sum, 240.f * scale), 1.f);
        return BOUNDS ? scale * fast_exp2(ceilf(0.5f * __log2f(excess))) : scale;
    }

    // The scale at which the row fills the format's range.
    INLINE float filling(float least) const { return fmaxf(peak / LARGEST, least); }

    // Values in bf16 often lie just between two in FP8. With these exact divisions they round as on a CPU.
    INLINE Scale scale(float least) const {
        const float value = bounded(filling(least));
        return {value, 1.f / value};
    }

    // For values that are yet to be multiplied by a positive `factor`.
    INLINE Scale scale(float least, float factor) const {
        const Extent whole = {peak * factor, sum * factor};
        const float value = whole.bounded(fmaxf(whole.peak * (1.f / LARGEST), least));
        return {value, __fdividef(factor, value)};
    }
};
