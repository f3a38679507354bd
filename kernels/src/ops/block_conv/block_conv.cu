// A thread takes eight channels through STRETCH slots, with the slot before in its registers.
constexpr int LANES = GROUP / 8;

// The two taps of one slot, for a thread's channels.
struct Taps {
    Rows<const bf16> dynamic;
    Eight base[2];
    int group, groups;
    INLINE Taps(Rows<const float> kernel, Rows<const bf16> dynamic, int col, int cols)
        : dynamic(dynamic), base{load(kernel[0] + col), load(kernel[1] + col)}, group(col / GROUP), groups(cols / GROUP) {}
    // sum += tap * x
    INLINE void add(Eight& sum, int tap, i64 row, const Eight& x) const {
        const float own = to_f32(dynamic[row][tap * groups + group]);
        EACH(i) sum[i] += (base[tap][i] + own) * x[i];
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
forward(Rows<const bf16> x, Rows<const u32> slots, Rows<const float> base, Rows<const bf16> dynamic, i64 rows, i64 cols,
        Rows<const bf16> add, Rows<bf16> out) {
    const int col = (blockIdx.y * THREADS + threadIdx.x) * 8;
    if (col >= cols) return;
    const Taps taps(base, dynamic, col, cols);
    const i64 stretch = gridDim.x == rows ? 1 : STRETCH, first = blockIdx.x * stretch, end = min(rows, first + stretch);
    Eight before = first > 0 ? load(x[first - 1] + col) : Eight{};
    _Pragma("unroll 4") for (i64 row = first; row < end; row++) {
        const Eight here = load(x[row] + col);
        Eight sum = add ? load(add[row] + col) : Eight{};
        taps.add(sum, 0, row, here);
        if (*slots[row] > 0) taps.add(sum, 1, row, before);
        store(out[row] + col, sum);
        before = here;
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
backward(Rows<const bf16> x, Rows<const u32> slots, Rows<const float> base, Rows<const bf16> dynamic, i64 rows, i64 cols,
         Rows<const bf16> d_out, Rows<bf16> d_x, Rows<float> d_base, Rows<bf16> d_dynamic) {
    // Threads past the last channel repeat the first ones and store nothing, since a warp must sum together.
    const int wanted = (blockIdx.y * THREADS + threadIdx.x) * 8, col = wanted < cols ? wanted : 0;
    const Taps taps(base, dynamic, col, cols);
    const i64 first = (i64)blockIdx.x * STRETCH, end = min(rows, first + STRETCH);
    Eight before = first > 0 ? load(x[first - 1] + col) : Eight{}, d = load(d_out[first] + col), sums[2] = {};
    _Pragma("unroll 4") for (i64 row = first; row < end; row++) {
        const bool goes_on = row + 1 < rows;
        const Eight here = load(x[row] + col), d_next = load(d_out[row + goes_on] + col);
        if (*slots[row] == 0) before = {};
        Eight sum = {};
        taps.add(sum, 0, row, d);
        if (goes_on && *slots[row + 1] > 0) taps.add(sum, 1, row + 1, d_next);
        EACH(i) sums[0][i] += d[i] * here[i], sums[1][i] += d[i] * before[i];
        const float of_here = lanes_sum<LANES>(dot(d, here)), of_before = lanes_sum<LANES>(dot(d, before));
        if (wanted < cols) store(d_x[row] + col, sum);
        if (wanted < cols && threadIdx.x % LANES == 0) {
            d_dynamic[row][taps.group] = to_bf16(of_here);
            d_dynamic[row][taps.groups + taps.group] = to_bf16(of_before);
        }
        before = here, d = d_next;
    }
    if (wanted < cols) EACH(i) atomicAdd(d_base[0] + col + i, sums[0][i]), atomicAdd(d_base[1] + col + i, sums[1][i]);
}
