// A block per token.
extern "C" __global__ void embed(Rows<const float> table, Rows<const u32> tokens, Rows<bf16> out, i64 cols) {
    const float* row = table[*tokens[blockIdx.x]];
    for (int col = threadIdx.x; col < cols; col += blockDim.x) out[blockIdx.x][col] = to_bf16(row[col]);
}

extern "C" __global__ void backward(Rows<const bf16> d_out, Rows<const u32> tokens, Rows<float> d_table, i64 cols) {
    float* row = d_table[*tokens[blockIdx.x]];
    for (int col = threadIdx.x; col < cols; col += blockDim.x) atomicAdd(row + col, to_f32(d_out[blockIdx.x][col]));
}
