// The scales and the added term, for GPUs whose FP8 products cannot apply them. F32 is the result's type.
#if F32
using Result = float;
INLINE void store(float* to, const Eight& x) {
    ((float4*)to)[0] = make_float4(x[0], x[1], x[2], x[3]);
    ((float4*)to)[1] = make_float4(x[4], x[5], x[6], x[7]);
}
#else
using Result = bf16;
#endif

extern "C" __global__ void rescale(Rows<const bf16> raw, Rows<const float> of_rows, Rows<const float> of_cols,
                                   Rows<const Result> add, Rows<Result> out, i64 cols) {
    const int col = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
    if (col >= cols) return;
    const Eight product = load(raw[blockIdx.x] + col), scales = load(of_cols.first + col);
    Eight sum = add ? load(add[blockIdx.x] + col) : Eight{};
    EACH(i) sum[i] += product[i] * of_rows.first[blockIdx.x] * scales[i];
    store(out[blockIdx.x] + col, sum);
}
