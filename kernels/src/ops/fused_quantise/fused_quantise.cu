// A block computes a row in registers, and rounds it from there. KIND says how, as `Kind` numbers them. `other` is the
// gated norm's gate, or the gradient of SwiGLU's output. With `of_rows`, SwiGLU's input is a product that still lacks
// its scales, and `weight` has those of its columns.
enum { NORM, SWIGLU, GATED_NORM, SWIGLU_BACKWARD };
// The gradient of SwiGLU has two parts of WIDTH values, which wait as bf16 so that two blocks fit a processor.
constexpr int PARTS = KIND == SWIGLU_BACKWARD ? 2 : 1;

extern "C" __global__ void __launch_bounds__(THREADS)
fused_quantise(Rows<const bf16> x, Rows<const bf16> other, Rows<const float> weight, Rows<const float> of_rows, float eps,
               Rows<bf16> saved, float least, Rows<unsigned char> out, Rows<float> scales) {
    Eight values[PER_THREAD] = {};
    uint4 parts[2][PER_THREAD] = {};
    auto value = [&](int part, int p) { return PARTS == 2 ? unpack(parts[part][p]) : values[p]; };
    EACH_PIECE(p, col) values[p] = load(x[blockIdx.x] + col);
    if (KIND == NORM) {
        float squares = 0.f;
        EACH_PIECE(p, col) squares += dot(values[p], values[p]);
        const float scale = rsqrtf(block_sum(squares) / WIDTH + eps);
        EACH_PIECE(p, col) {
            const Eight w = load(weight.first + col);
            EACH(i) values[p][i] *= scale * w[i];
        }
    } else if (KIND == SWIGLU) {
        EACH_PIECE(p, col) {
            Eight up = load(x[blockIdx.x] + WIDTH + col);
            if (of_rows) {
                const Eight of_gate = load(weight.first + col), of_up = load(weight.first + WIDTH + col);
                EACH(i) values[p][i] *= of_rows.first[blockIdx.x] * of_gate[i], up[i] *= of_rows.first[blockIdx.x] * of_up[i];
            }
            EACH(i) values[p][i] *= sigmoid(values[p][i]) * up[i];
        }
    } else if (KIND == GATED_NORM) {
        uint4 gates[PER_THREAD];
        EACH_PIECE(p, col) gates[p] = *(const uint4*)(other[blockIdx.x] + col);
        float inverse[PER_THREAD];
        UNROLL for (int p = 0; p < PER_THREAD; p++)
            inverse[p] = rsqrtf(lanes_sum<HEAD / 8>(dot(values[p], values[p])) / HEAD + eps);
        EACH_PIECE(p, col) {
            const Eight w = load(weight.first + col % HEAD), z = unpack(gates[p]);
            EACH(i) values[p][i] *= inverse[p] * w[i] * z[i] * sigmoid(z[i]);
        }
    } else {
        EACH_PIECE(p, col) {
            const Eight gate = values[p], up = load(x[blockIdx.x] + WIDTH + col), d = load(other[blockIdx.x] + col);
            Eight d_gate, d_up;
            EACH(i) {
                const float s = sigmoid(gate[i]);
                d_gate[i] = d[i] * up[i] * s * (1.f + gate[i] * (1.f - s));
                d_up[i] = d[i] * gate[i] * s;
            }
            store((bf16*)&parts[0][p], d_gate), store((bf16*)&parts[1][p], d_up);
        }
    }
    float peak = 0.f;
    UNROLL for (int part = 0; part < PARTS; part++) EACH_PIECE(p, col) {
        if (saved) store(saved[blockIdx.x] + part * WIDTH + col, value(part, p));
        EACH(i) peak = fmaxf(peak, fabsf(value(part, p)[i]));
    }
    const float scale = fmaxf(block_max(peak) / LARGEST, least), inverse = 1.f / scale;
    if (threadIdx.x == 0) scales.first[blockIdx.x] = scale;
    UNROLL for (int part = 0; part < PARTS; part++)
        EACH_PIECE(p, col) store_rounded(out[blockIdx.x] + part * WIDTH + col, value(part, p), inverse);
}
