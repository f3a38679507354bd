extern "C" __global__ void scatter(Rows<const bf16> x, Rows<const u32> indices, Rows<bf16> table, i64 table_rows, i64 cols) {
    const i64 row = blockIdx.x, index = *indices[row];
    for (int col = threadIdx.x * 8; col < cols && index < table_rows; col += blockDim.x * 8)
        *(uint4*)(table[index] + col) = *(const uint4*)(x[row] + col);
}
