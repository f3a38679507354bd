// A block joins the splits, at most 32, of one head of one token.
extern "C" __global__ void __launch_bounds__(VALUE)
join(Rows<const float> partials, i64 splits, Rows<const bf16> gate, Rows<const float> sinks, Rows<bf16> out) {
    const float* parts = partials[blockIdx.x] + blockIdx.y * splits * (VALUE + 2);
    const int lane = threadIdx.x % 32;
    const float2 own = lane < splits ? *(const float2*)(parts + lane * (VALUE + 2) + VALUE) : make_float2(-1e30f, 0.f);
    float values[32];
    UNROLL for (int split = 0; split < 32; split++) values[split] = split < splits ? parts[split * (VALUE + 2) + threadIdx.x] : 0.f;
    const float top = lanes_max<32>(own.x), weight = fast_exp2(own.x - top);
    float value = 0.f;
    UNROLL for (int split = 0; split < 32; split++) value += __shfl_sync(ALL_LANES, weight, split) * values[split];
    value /= lanes_sum<32>(weight * own.y) + sink_weight(sinks, blockIdx.y, top);
    const int col = blockIdx.y * VALUE + threadIdx.x;
    out[blockIdx.x][col] = to_bf16(gate ? value * sigmoid(to_f32(gate[blockIdx.x][col])) : value);
}
