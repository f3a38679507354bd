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

