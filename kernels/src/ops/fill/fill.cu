// The CPU twin's numbers, bit for bit.
extern "C" __global__ void fill(Floats out, i64 is_bf16, i64 rows, i64 cols, u64 key, float scale, float mean,
                                i64 is_rounded) {
    GRID_LOOP(i, rows * cols) {
        u64 bits = key + i * 0x9e3779b97f4a7c15ull;
        bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9ull;
        bits = (bits ^ bits >> 27) * 0x94d049bb133111ebull;
        bits ^= bits >> 31;
        int sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
        float noise = (sum - 2 * 0xffff) * scale;
        out.set(i / cols, i % cols, is_bf16, mean + (is_rounded ? to_f32(to_bf16(noise)) : noise));
    }
}

extern "C" __global__ void fill_vectors(Floats out, i64 is_bf16, i64 rows, i64 vectors, float value) {
    const u32 word = is_bf16 ? pack(value, value) : __float_as_uint(value);
    const i64 pitch = out.stride / (is_bf16 ? 8 : 4);
    GRID_LOOP(i, rows * vectors) ((uint4*)out.first)[pitch == vectors ? i : i / vectors * pitch + i % vectors] = make_uint4(word, word, word, word);
}
