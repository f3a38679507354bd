// A block per value head and run stores the head's channels of the run's last three tokens, the latest first. It
// empties the backlog that the slot's last row has left.
extern "C" __global__ void history(Rows<const bf16> x, Rows<const int> runs, i64 key_heads, i64 key_dim, i64 value_dim,
                                   Rows<float> states, Rows<float> backlogs) {
    const Run run = run_at(runs, blockIdx.y);
    const int head = blockIdx.x, key = head / (gridDim.x / key_heads) * key_dim, width = 2 * key_dim + value_dim;
    float* to = states[(i64)run.slot * gridDim.x + head] + key_dim * value_dim;
    if (backlogs && threadIdx.x == 0) *backlogs[(i64)run.slot * gridDim.x + head] = 0.f;
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        const int part = min(i / (int)key_dim, 2);
        const int channel = part * key_heads * key_dim + (part < 2 ? key : head * value_dim) + i - part * key_dim;
        for (int age = 0; age < 3; age++)
            to[age * width + i] = age < run.count ? to_f32(x[run.first + run.count - 1 - age][channel]) : 0.f;
    }
}
