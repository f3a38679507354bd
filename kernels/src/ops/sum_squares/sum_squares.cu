// Each block writes one partial sum, with no atomics, so that replicas with equal gradients get equal norms.
extern "C" __global__ void sum_squares(Floats x, Floats minus, i64 is_bf16, i64 rows, i64 cols, Rows<float> partials) {
    float sum = 0.f;
    if (rows == 1 && !is_bf16 && !minus.first && cols % 4 == 0 && (u64)x.first % 16 == 0) {
        _Pragma("unroll 4") GRID_LOOP(i, cols / 4) {
            const float4 v = ((const float4*)x.first)[i];
            sum += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
        }
    } else {
        GRID_LOOP(i, rows * cols) {
            const float v = x.get(i / cols, i % cols, is_bf16) - (minus.first ? minus.get(i / cols, i % cols, is_bf16) : 0.f);
            sum += v * v;
        }
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) partials.first[blockIdx.x] = sum;
}
