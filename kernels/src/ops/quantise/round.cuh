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
