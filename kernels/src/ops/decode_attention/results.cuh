// What the sink of a head adds to a sum of weights that are relative to `top`.
INLINE float sink_weight(Rows<const float> sinks, int head, float top) {
    return sinks ? fast_exp2(sinks.first[head] * LOG2_E - top) : 0.f;
}

// Where one split leaves one head of one token: in `out` if it is the only one. Otherwise in `partials`, for `join`: the
// weighted sums of the values, then the top score and the sum of the weights.
struct HeadResult {
    float* partial = nullptr;
    const bf16* gate;
    bf16* out;
    float factor;

    INLINE HeadResult(Rows<float> partials, Rows<const bf16> gates, Rows<const float> sinks, Rows<bf16> outs, int token,
                      int head, int split, int splits, float top, float sum, bool leads)
        : gate(gates ? gates[token] + head * VALUE : nullptr), out(outs[token] + head * VALUE),
          factor(1.f / (sum + sink_weight(sinks, head, top))) {
        if (splits == 1) return;
        partial = partials[token] + (head * splits + split) * (VALUE + 2);
        if (leads) *(float2*)(partial + VALUE) = make_float2(top, sum);
    }

    // Takes the sums of two neighbouring columns.
    INLINE void put(int col, float low, float high) const {
        if (partial) return void(*(float2*)(partial + col) = make_float2(low, high));
        if (gate) {
            const u32 pair = *(const u32*)(gate + col);
            low *= sigmoid(low_half(pair)), high *= sigmoid(high_half(pair));
        }
        *(u32*)(out + col) = pack(low * factor, high * factor);
    }

    // The same for eight.
    INLINE void put(int col, Eight sums) const {
        if (partial) {
            UNROLL for (int i = 0; i < 8; i += 2) put(col + i, sums[i], sums[i + 1]);
            return;
        }
        const Eight gates = gate ? load(gate + col) : Eight{};
        EACH(i) sums[i] *= gate ? factor * sigmoid(gates[i]) : factor;
        store(out + col, sums);
    }
};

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
