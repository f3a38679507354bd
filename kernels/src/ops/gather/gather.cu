extern "C" __global__ void gather(Rows<const bf16> table, i64 table_rows, Rows<const u32> indices, Rows<bf16> out, i64 cols) {
    const i64 row = blockIdx.x, index = *indices[row];
    for (int col = threadIdx.x * 8; col < cols; col += blockDim.x * 8)
        *(uint4*)(out[row] + col) = index < table_rows ? *(const uint4*)(table[index] + col) : make_uint4(0, 0, 0, 0);
}
