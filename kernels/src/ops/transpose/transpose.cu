// A block transposes 128 rows of 128 bytes. Past the last row it writes zeros.
extern "C" __global__ void __launch_bounds__(256)
transpose(Rows<const unsigned char> x, i64 rows, i64 cols, Rows<unsigned char> out, Rows<float> scales) {
    // A column's words are rotated by its piece, which spreads the writes over all banks.
    __shared__ __align__(16) u32 columns[128][32];
    // Neighbouring blocks write side by side, which gains more than reading so.
    const int first_col = blockIdx.y * 128, piece = threadIdx.x % 8, quad = threadIdx.x / 8;
    const i64 first_row = (i64)blockIdx.x * 128;
    u32 words[4][4] = {};
    UNROLL for (int r = 0; r < 4; r++) {
        const i64 row = first_row + 4 * quad + r;
        if (row < rows && first_col + 16 * piece < cols) *(uint4*)words[r] = *(const uint4*)(x[row] + first_col + 16 * piece);
    }
    UNROLL for (int w = 0; w < 4; w++)
        UNROLL for (int half = 0; half < 2; half++) {
            const u32 upper = __byte_perm(words[0][w], words[1][w], half ? 0x7362 : 0x5140);
            const u32 lower = __byte_perm(words[2][w], words[3][w], half ? 0x7362 : 0x5140);
            const int col = 16 * piece + 4 * w + 2 * half, at = (quad + 4 * piece) % 32;
            columns[col][at] = __byte_perm(upper, lower, 0x5410);
            columns[col + 1][at] = __byte_perm(upper, lower, 0x7632);
        }
    __syncthreads();
    UNROLL for (int col = quad; col < 128; col += 32) {
        if (first_col + col >= cols || first_row + 16 * piece >= rows) break;
        *(uint4*)(out[first_col + col] + first_row + 16 * piece) = *(const uint4*)&columns[col][(piece + col / 16) % 8 * 4];
        if (first_row == 0 && piece == 0) scales.first[first_col + col] = 1.f;
    }
}
