// A block per run, and a thread per slot.
extern "C" __global__ void lay_out(Rows<const int> runs, i64 longest, Rows<u32> slot_rows, Rows<u32> context_rows) {
    const Run run = run_at(runs, blockIdx.x);
    if (threadIdx.x < longest) *slot_rows[blockIdx.x * longest + threadIdx.x] = threadIdx.x < run.count ? run.first + threadIdx.x : NO_ROW;
    if (threadIdx.x == 0) *context_rows[blockIdx.x] = run.position > 0 ? run.base + run.position - 1 : NO_ROW;
}

// In the others a thread has eight columns: here of a candidate.
extern "C" __global__ void
add_slots(Rows<const u32> slot_rows, i64 slots, i64 ranks, Rows<const bf16> of_slots, Rows<const float> by_slot,
          Rows<const float> by_rank, Rows<bf16> states, i64 cols) {
    const int col = (blockIdx.y * blockDim.x + threadIdx.x) * 8, slot = blockIdx.x / (int)ranks;
    if (col >= cols) return;
    const u32 row = row_of(slot_rows, slots, slot);
    Eight sum = load(states[blockIdx.x] + col), own = {};
    if (row != NO_ROW) own = load(of_slots[row] + col);
    const float *of_place = by_slot[slot % (int)slots] + col, *of_rank = by_rank[blockIdx.x % (int)ranks] + col;
    EACH(i) sum[i] += own[i] + of_place[i] + of_rank[i];
    store(states[blockIdx.x] + col, sum);
}

// Of a slot.
extern "C" __global__ void
sum_slots(Rows<const u32> slot_rows, i64 slots, i64 ranks, Rows<const bf16> d_states, Rows<bf16> d_of_slots, i64 cols) {
    const int col = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
    const u32 row = row_of(slot_rows, slots, blockIdx.x);
    if (col >= cols || row == NO_ROW) return;
    Eight sum = {};
    for (int rank = 0; rank < ranks; rank++) {
        const Eight x = load(d_states[blockIdx.x * ranks + rank] + col);
        EACH(i) sum[i] += x[i];
    }
    store(d_of_slots[row] + col, sum);
}

// Of a candidate.
extern "C" __global__ void join(Rows<const bf16> states, Rows<const bf16> anchors, i64 length, Rows<bf16> out, i64 cols) {
    const int col = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
    if (col >= cols) return;
    Eight own = load(states[blockIdx.x] + col);
    const Eight anchor = load(anchors[blockIdx.x / (int)length] + col);
    store(out[blockIdx.x] + col, own);
    store(out[blockIdx.x] + cols + col, anchor);
    EACH(i) own[i] *= anchor[i];
    store(out[blockIdx.x] + 2 * cols + col, own);
}

// Of a block.
extern "C" __global__ void
join_backward(Rows<const bf16> states, Rows<const bf16> anchors, i64 length, Rows<const bf16> d_out, Rows<bf16> d_states,
              Rows<bf16> d_anchors, i64 cols) {
    const int col = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
    if (col >= cols) return;
    const Eight anchor = load(anchors[blockIdx.x] + col);
    Eight sum = load(d_anchors[blockIdx.x] + col);
    _Pragma("unroll 2") for (i64 row = blockIdx.x * length; row < (blockIdx.x + 1) * length; row++) {
        const Eight own = load(states[row] + col), d_anchor = load(d_out[row] + cols + col), d_both = load(d_out[row] + 2 * cols + col);
        Eight d_own = load(d_out[row] + col);
        EACH(i) d_own[i] += d_both[i] * anchor[i], sum[i] += d_anchor[i] + d_both[i] * own[i];
        store(d_states[row] + col, d_own);
    }
    store(d_anchors[blockIdx.x] + col, sum);
}
