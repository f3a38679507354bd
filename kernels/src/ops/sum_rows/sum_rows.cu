// A thread per eight columns of ROWS of the rows that go to one sum.
extern "C" __global__ void sum_rows(Rows<const bf16> x, i64 rows, i64 cols, i64 each, i64 period, Rows<float> sums) {
    const int col = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
    if (col >= cols) return;
    const int which = blockIdx.x % period, first = blockIdx.x / period * ROWS, run = each, cycle = period;
    Eight sum = {};
    _Pragma("unroll 8") for (int at = first; at < first + ROWS; at++) {
        const i64 row = (i64)(at / run * cycle + which) * run + at % run;
        if (row >= rows) continue;
        const Eight values = load(x[row] + col);
        EACH(i) sum[i] += values[i];
    }
    EACH(i) atomicAdd(sums[which] + col + i, sum[i]);
}
