// FORMAT is 0 for NVFP4, 1 for MXFP4, 2 for integers and 3 for reordered ones. FP8 selects the type written.
#if FP8
using Out = unsigned char;
#else
using Out = bf16;
#endif

// The E2M1 code at nibble `i`. Its bits go where an f32 has its sign and its least exponents, subnormals included.
INLINE float e2m1(u32 word, int i) { return __uint_as_float((int)(word << (28 - 4 * i)) >> 6 & 0x81c00000u) * 0x1p126f; }
INLINE float e4m3(u32 code) { return __uint_as_float((int)(code << 24) >> 4 & 0x87f00000u) * 0x1p120f; }
INLINE float e8m0(u32 code) { return __uint_as_float(code ? code << 23 : 1u << 22); }

// An integer less its group's zero point, times its scale. Both stand in the mantissa of 2^23.
INLINE float integer(u32 word, int i, u32 group) {
    const float code = __uint_as_float(word >> 4 * i & 15 | 0x4b000000u), zero = __uint_as_float(group & ZERO_BITS | 0x4b000000u);
    return (code - zero) * __uint_as_float(group & ~ZERO_BITS);
}

// A thread takes RUNS runs of 16 values. With tiles, y is a tile, and an expert's first one writes its matrix.
extern "C" __global__ void __launch_bounds__(256)
dequantise(Rows<const u32> packed, i64 words, Rows<const u32> groups, i64 tables, i64 height, i64 cols, i64 group,
           Rows<const int4> tiles, Rows<const float> scales, Rows<Out> out) {
    i64 first = 0;
    if (tiles) {
        const int4 tile = tiles.first[blockIdx.y];
        if (tile.z == 0 || (blockIdx.y > 0 && tiles.first[blockIdx.y - 1].x == tile.x)) return;
        first = tile.x * height;
    }
    const u32 across = cols / 16, count = height * across;
    UNROLL for (int run = 0; run < RUNS; run++) {
        // Threads past the end repeat the last run, so that no branch holds the loads back.
        const u32 at = min((blockIdx.x * RUNS + run) * 256 + threadIdx.x, count - 1), piece = at % across;
        const i64 row = first + at / across;
        const u32 *from = packed[row], *of_groups = from + 2 * across, last = __ldg(from + words - 1);
        const uint2 codes = __ldg((const uint2*)from + piece);
        const float inverse = FP8 ? __frcp_rn(__ldg(scales.first + row)) : 1.f;
        Eight values[2];
#if FORMAT < 2
        const u32 code = __ldg((const unsigned char*)of_groups + (piece >> FORMAT));
        const float scale = (FORMAT ? e8m0(code) : e4m3(code)) * __uint_as_float(last) * inverse;
        EACH(i) values[0][i] = e2m1(codes.x, i) * scale, values[1][i] = e2m1(codes.y, i) * scale;
#else
        const u32 shared = __ldg(of_groups + 16 * piece / (u32)group);
        auto group_of = [&](int i) {
            if (FORMAT == 2) return shared;
            return __ldg(of_groups + min(__ldg(groups[min(last, (u32)tables - 1)] + 16 * piece + i), (u32)cols / (u32)group - 1));
        };
        EACH(i) values[0][i] = integer(codes.x, i, group_of(i)) * inverse, values[1][i] = integer(codes.y, i, group_of(8 + i)) * inverse;
#endif
#if FP8
        auto four = [&](int i) { const float* v = values[i / 2].v + i % 2 * 4; return round_four(v[0], v[1], v[2], v[3]); };
        ((uint4*)out[row])[piece] = make_uint4(four(0), four(1), four(2), four(3));
#else
        store(out[row] + 16 * piece, values[0]), store(out[row] + 16 * piece + 8, values[1]);
#endif
    }
}
