// A block computes a row in registers, and rounds it from there. KIND says how, as `Kind` numbers them. `other` is the
// gated norm's gate, or the gradient of SwiGLU's output. With SCALED, SwiGLU's inputs are products that still lack
// the scales of their rows and columns. Those of the columns are read a piece at a time, or they would spill.
enum { NORM, SWIGLU, GATED_NORM, SWIGLU_BACKWARD, COPY };
// The gradient of SwiGLU has two parts of WIDTH values, which wait as bf16.
constexpr int PARTS = KIND == SWIGLU_BACKWARD ? 2 : 1;

// All reads start at once, and results take their inputs' registers, so that one block can read while another computes.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
fused_quantise(Rows<const bf16> x, Rows<const bf16> other, Rows<const float> weight, float eps, Rows<const float> x_rows,
               Rows<const float> x_cols, Rows<const float> other_rows, Rows<const float> other_cols, Rows<bf16> saved,
               float least, Rows<unsigned char> out, Rows<float> scales) {
    const bf16* second = KIND == GATED_NORM ? other[blockIdx.x] : x[blockIdx.x] + WIDTH;
    uint4 parts[2][PER_THREAD] = {};
    EACH_PIECE(p, col) {
        parts[0][p] = *(const uint4*)(x[blockIdx.x] + col);
        if (KIND != NORM && KIND != COPY) parts[1][p] = *(const uint4*)(second + col);
    }
    Eight results[PER_THREAD] = {};
    Extent<HOPPER || KIND == COPY> extent;
    auto keep = [&](int part, int p, const Eight& values) {
        extent.add(values);
        if (PARTS == 2) store((bf16*)&parts[part][p], values);
        else results[p] = values;
    };
    auto result = [&](int part, int p) { return PARTS == 2 ? unpack(parts[part][p]) : results[p]; };
    auto scaled = [](Eight values, Rows<const float> of_cols, int col) {
        const Eight of_col = SCALED ? load(of_cols.first + col) : Eight{};
        if (SCALED) EACH(i) values[i] *= of_col[i];
        return values;
    };
    auto input = [&](int part, int p, int col) { return scaled(unpack(parts[part][p]), x_cols, part * WIDTH + col); };
    const float of_row = SCALED ? x_rows.first[blockIdx.x] : 1.f;
    // What all results of the row still lack.
    float factor = SCALED ? of_row * (KIND == SWIGLU ? of_row : other_rows.first[blockIdx.x]) : 1.f;
    float squares = 0.f;
    if (KIND == COPY) {
        EACH_PIECE(p, col) keep(0, p, unpack(parts[0][p]));
    } else if (KIND == NORM) {
        EACH_PIECE(p, col) {
            Eight values = unpack(parts[0][p]);
            const Eight w = load(weight.first + col);
            squares += dot(values, values);
            EACH(i) values[i] *= w[i];
            keep(0, p, values);
        }
    } else if (KIND == SWIGLU) {
        EACH_PIECE(p, col) {
            Eight gate = input(0, p, col), up = input(1, p, col);
            EACH(i) gate[i] *= sigmoid(gate[i], of_row) * up[i];
            keep(0, p, gate);
            if (SCALED) keep_order();
        }
    } else if (KIND == GATED_NORM) {
        // A thread's pieces lie at the same place of their heads.
        const Eight w = load(weight.first + threadIdx.x * 8 % HEAD);
        UNROLL for (int p = 0; p < PER_THREAD; p++) {
            Eight values = unpack(parts[0][p]);
            const Eight z = unpack(parts[1][p]);
            const float norm = rsqrtf(lanes_sum<HEAD / 8>(dot(values, values)) / HEAD + eps);
            if ((p * THREADS + threadIdx.x) * 8 >= WIDTH) continue;
            EACH(i) values[i] *= norm * w[i] * z[i] * sigmoid(z[i]);
            keep(0, p, values);
        }
    } else {
        EACH_PIECE(p, col) {
            const Eight gate = input(0, p, col), up = input(1, p, col), d = scaled(load(other[blockIdx.x] + col), other_cols, col);
            Eight d_gate, d_up;
            EACH(i) {
                const float s = sigmoid(gate[i], of_row), passed = d[i] * s;
                d_gate[i] = passed * up[i] * (1.f + gate[i] * (of_row - of_row * s));
                d_up[i] = passed * gate[i];
            }
            keep(0, p, d_gate), keep(1, p, d_up);
            if (SCALED) keep_order();
        }
    }
    extent = extent.of_block(KIND == NORM ? &squares : nullptr);
    if (KIND == NORM) factor = rsqrtf(squares / WIDTH + eps);
    const Scale scale = KIND == COPY ? extent.scale(least) : extent.scale(least, factor);
    if (threadIdx.x == 0) scales.first[blockIdx.x] = scale.value;
    UNROLL for (int part = 0; part < PARTS; part++)
        EACH_PIECE(p, col) store_rounded(out[blockIdx.x] + part * WIDTH + col, result(part, p), scale.inverse);
    if (SAVES) UNROLL for (int part = 0; part < PARTS; part++) EACH_PIECE(p, col)
        store(saved[blockIdx.x] + part * WIDTH + col, result(part, p) * factor);
}
