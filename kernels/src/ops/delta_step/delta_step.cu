// A block takes one value head of one run token by token. Thread t holds column t of the state, and convolves channel t
// of the head's query, key and value.
constexpr int THREADS = KEY_DIM > VALUE_DIM ? KEY_DIM : VALUE_DIM, MATRIX = KEY_DIM * VALUE_DIM;

extern "C" __global__ void __launch_bounds__(THREADS)
step(Rows<const bf16> x, Rows<const float> taps, Rows<const bf16> a, Rows<const bf16> b, Rows<const float> a_log,
     Rows<const float> dt_bias, Rows<const int> runs, Rows<float> states, i64 key_heads, i64 commit, Rows<bf16> out) {
    __shared__ __align__(16) float shared[2][KEY_DIM];
    const Run run = run_at(runs, blockIdx.y);
    const int head = blockIdx.x, t = threadIdx.x, key_head = head / (gridDim.x / key_heads);
    const int in_key = min(t, KEY_DIM - 1), in_value = min(t, VALUE_DIM - 1);
    const int channels[3] = {key_head * KEY_DIM + in_key, ((int)key_heads + key_head) * KEY_DIM + in_key,
                             2 * (int)key_heads * KEY_DIM + head * VALUE_DIM + in_value};
    float* state = states[(i64)run.slot * gridDim.x + head];
    auto history = [&](int part, int age) -> float& {
        return state[MATRIX + age * (2 * KEY_DIM + VALUE_DIM) + part * KEY_DIM + (part < 2 ? in_key : in_value)];
    };
    float s[KEY_DIM], past[3][3], next[5];
    float4 w[3];
    UNROLL for (int i = 0; i < KEY_DIM; i++) s[i] = run.position ? state[i * VALUE_DIM + in_value] : 0.f;
    UNROLL for (int part = 0; part < 3; part++) {
        w[part] = *(const float4*)taps[channels[part]];
        UNROLL for (int age = 0; age < 3; age++) past[part][age] = run.position ? history(part, age) : 0.f;
    }
    auto fetch = [&](int token) {
        UNROLL for (int part = 0; part < 3; part++) next[part] = to_f32(x[run.first + token][channels[part]]);
        next[3] = to_f32(a[run.first + token][head]), next[4] = to_f32(b[run.first + token][head]);
    };
    const float rate = __expf(a_log.first[head]), bias = dt_bias.first[head];
    if (run.count > 0) fetch(0);
    for (int token = 0; token < run.count; token++) {
        float y[3];
        UNROLL for (int part = 0; part < 3; part++) {
            float* p = past[part];
            y[part] = w[part].x * p[2] + w[part].y * p[1] + w[part].z * p[0] + w[part].w * next[part];
            y[part] *= sigmoid(y[part]);
            p[2] = p[1], p[1] = p[0], p[0] = next[part];
        }
        const float gate = next[3] + bias, beta = sigmoid(next[4]);
        const float decay = __expf(-rate * (gate > 20.f ? gate : log1pf(__expf(gate))));
        fetch(min(token + 1, run.count - 1));
        // Each sum is a barrier too, which keeps these writes behind the last token's reads.
        const float q_squares = block_sum(t < KEY_DIM ? y[0] * y[0] : 0.f), k_squares = block_sum(t < KEY_DIM ? y[1] * y[1] : 0.f);
        if (t < KEY_DIM) shared[0][t] = y[0] * rsqrtf((q_squares + 1e-6f) * KEY_DIM), shared[1][t] = y[1] * rsqrtf(k_squares + 1e-6f);
        __syncthreads();
        float known[4] = {}, result[4] = {};
        UNROLL for (int i = 0; i < KEY_DIM; i++) known[i % 4] += (s[i] *= decay) * shared[1][i];
        const float update = beta * (y[2] - (known[0] + known[1] + known[2] + known[3]));
        // Otherwise the key stays in registers from the loop above, beside the state, and both spill.
        asm volatile("" ::: "memory");
        UNROLL for (int i = 0; i < KEY_DIM; i++) result[i % 4] += (s[i] += shared[1][i] * update) * shared[0][i];
        if (out && t < VALUE_DIM) out[run.first + token][head * VALUE_DIM + t] = to_bf16(result[0] + result[1] + result[2] + result[3]);
    }
    if (!commit) return;
    if (t < VALUE_DIM) UNROLL for (int i = 0; i < KEY_DIM; i++) state[i * VALUE_DIM + t] = s[i];
    UNROLL for (int part = 0; part < 3; part++)
        if (t < (part < 2 ? KEY_DIM : VALUE_DIM)) UNROLL for (int age = 0; age < 3; age++) history(part, age) = past[part][age];
}
