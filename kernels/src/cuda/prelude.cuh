// Types and helpers for every module. NVRTC has no standard headers, so bf16 is done by hand. HOPPER is 1 where
// Hopper's own kernels may run too.

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;
struct bf16 { unsigned short bits; };

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define MINUS_INFINITY __int_as_float(0xff800000)

// A tensor argument; an absent one is false. Offsets are 64-bit.
template <class T> struct Rows {
    T* first;
    i64 stride;
    INLINE T* operator[](i64 row) const { return first + row * stride; }
    INLINE explicit operator bool() const { return first != nullptr; }
};

INLINE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
INLINE float low_half(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float high_half(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }
INLINE float to_f32(bf16 value) { return low_half(value.bits); }
INLINE bf16 to_bf16(float value) { return {(unsigned short)pack(value, 0.f)}; }

// A tensor argument of either float type, for kernels off the hot path.
struct Floats {
    void* first;
    i64 stride;
    INLINE float get(i64 row, i64 col, bool is_bf16) const {
        i64 at = row * stride + col;
        return is_bf16 ? to_f32(((const bf16*)first)[at]) : ((const float*)first)[at];
    }
    INLINE void set(i64 row, i64 col, bool is_bf16, float value) const {
        i64 at = row * stride + col;
        if (is_bf16) ((bf16*)first)[at] = to_bf16(value);
        else ((float*)first)[at] = value;
    }
};

// Eight neighbouring values: one 16-byte access in bf16.
struct Eight {
    float v[8];
    INLINE float& operator[](int i) { return v[i]; }
    INLINE float operator[](int i) const { return v[i]; }
};
#define EACH(i) UNROLL for (int i = 0; i < 8; i++)

INLINE Eight unpack(uint4 raw) {
    return {low_half(raw.x), high_half(raw.x), low_half(raw.y), high_half(raw.y),
            low_half(raw.z), high_half(raw.z), low_half(raw.w), high_half(raw.w)};
}
INLINE Eight load(const bf16* from) { return unpack(*(const uint4*)from); }
INLINE Eight load(const float* from) {
    float4 a = ((const float4*)from)[0], b = ((const float4*)from)[1];
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
}
INLINE uint4 pack(const Eight& x) { return {pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7])}; }
INLINE void store(bf16* to, const Eight& x) { *(uint4*)to = pack(x); }
INLINE Eight operator*(Eight x, float factor) {
    EACH(i) x[i] *= factor;
    return x;
}
INLINE float dot(const Eight& a, const Eight& b) {
    float sum = 0.f;
    EACH(i) sum += a[i] * b[i];
    return sum;
}

INLINE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
// That of `x * factor`.
INLINE float sigmoid(float x, float factor = 1.f) { return __fdividef(1.f, 1.f + fast_exp2(-LOG2_E * factor * x)); }

// The sum over each aligned group of LANES lanes. The whole warp must call it.
template <int LANES> INLINE float lanes_sum(float x) {
    UNROLL for (int step = LANES / 2; step > 0; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}
template <int LANES> INLINE float lanes_max(float x) {
    UNROLL for (int step = LANES / 2; step > 0; step /= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, step));
    return x;
}

// Joins one value per thread over the block, in a fixed order. All threads must call it, and all get the result.
template <class OverWarp> INLINE float block_reduce(float x, float neutral, OverWarp over_warp) {
    __shared__ float per_warp[32];
    x = over_warp(x);
    __syncthreads();
    if (threadIdx.x % 32 == 0) per_warp[threadIdx.x / 32] = x;
    __syncthreads();
    return over_warp(threadIdx.x % 32 < blockDim.x / 32 ? per_warp[threadIdx.x % 32] : neutral);
}
INLINE float block_sum(float x) { return block_reduce(x, 0.f, [](float y) { return lanes_sum<32>(y); }); }
INLINE float block_max(float x) { return block_reduce(x, MINUS_INFINITY, [](float y) { return lanes_max<32>(y); }); }

// Short of registers, ptxas may put a load too near its use or too far. It moves nothing past this, which only counts an event.
INLINE void keep_order() { asm volatile("pmevent 0;" ::: "memory"); }

// Spreads 0 <= i < count over all threads of the grid.
#define GRID_LOOP(i, count) \
    for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += (i64)gridDim.x * blockDim.x)
