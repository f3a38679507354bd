// The forward pass by mma.sync with scores in INT8. Queries are rounded into registers, and keys by a kernel before.
constexpr int STAGE = STEP * sizeof(KeyAndValue);

// The running maximum follows only in rounds with a mask and in the first without. In the others the exponentials may grow,
// which costs floats no precision. Should they come near overflow, the block starts again and lets it follow everywhere.
extern "C" __global__ void __launch_bounds__(THREADS)
attend(Rows<const bf16> q, Rows<const KeyAndValue> packed, Rows<const int4> spans, i64 queries, i64 padded_keys,
       float scale, Rows<const bf16> gate, Rows<const float> sinks, Rows<bf16> out, Rows<float> logsumexps,
       Rows<const float> of_rows, Rows<const float> of_cols, Rows<const float> weight, Rows<const float> angles, float eps) {
    const int rows = queries * GROUP, first = first_packed_row();
    auto keys_at = [](int round, int key) { return (round & 1) * STAGE + key * (int)sizeof(KeyAndValue); };
    auto scale_of = [&](int round, int key) { return ((const Int8Head*)(shared_memory + keys_at(round, key)))->numbers.x; };
    EACH_BAND(b) prefetch(packed_row(q, min(first + b * BAND + threadIdx.x / 2, rows - 1)) + threadIdx.x % 2 * HEAD / 2);
    if (angles) UNROLL for (int i = 0; i < OWNED / GROUP * PARTS; i += THREADS)
        prefetch(angles[min(first / GROUP + (i + threadIdx.x) / PARTS, (int)queries - 1)] + threadIdx.x % PARTS * 32);
    const KeyRounds walk = KeyRounds::of<KEY_GROUP>(spans, first, rows);
    int2 unmasked = walk.unmasked(spans, first, rows);
    // Past the last key it reads other keys, or the padding, and nothing uses them.
    auto fetch = [&](int round) {
        fetch_heads<STEP, THREADS>(keys_at(round, 0), packed.first + (u32)(key_head() * (int)padded_keys + walk.first_key(round)));
    };
    fetch(0);

    Int8Band own[BANDS];
    float scales[BANDS][2];
    Unready{of_rows, of_cols, weight, angles, eps}.with_reader(q, [&](auto read) {
        EACH_BAND(b) {
            const Transformed heads([&](int h) {
                const u32 row = min(first + b * BAND + threadIdx.x / 32 * 16 + lane_id() / 4 + 8 * h, rows - 1);
                return read(row / GROUP, key_head() * GROUP + row % GROUP);
            });
            UNROLL for (int h = 0; h < 2; h++) scales[b][h] = own[b].round(heads, h) * (scale * LOG2_E);
        }
    });
    const Int8Columns<KeyAndValue> of_k;
    const u32 of_v = kept(shared_address(lane_id() % 16 * sizeof(KeyAndValue) + sizeof(Int8Head) + lane_id() / 16 * 16));
    auto load_square = [&](u32 (&right)[4], int round, int key, int n) { load_matrices_at<true>(right, of_v + keys_at(round, key) + 32 * n); };
    float result[BANDS][SLICE / 2] = {}, top[BANDS][2], sum[BANDS][2] = {};
    EACH_BAND(b) top[b][0] = top[b][1] = -1e30f;

    // A group of keys with its mask, whose scores the running maximum follows.
    auto follow_group = [&](int round, int key) {
        float scores[BANDS][KEY_GROUP / 2], here[BANDS][2];
        int4 seen[BANDS][2];
        EACH_BAND(b) read_spans(seen[b], spans, first + b * BAND, rows);
        UNROLL for (int part = 0; part < LOADS; part++) {
            u32 right[KEY_GROUP / 8][4];
            of_k.load(right, keys_at(round, key), part), add_int8(scores, own, right, part);
        }
        bool has_risen = false;
        EACH_BAND(b) {
            const Conversion convert[2] = {scales[b][0] * scale_of(round, key), scales[b][1] * scale_of(round, key)};
            UNROLL for (int i = 0; i < KEY_GROUP / 2; i++) scores[b][i] = convert[half_of(i)](scores[b][i]);
            walk.mask(scores[b], seen[b], round, key);
            has_risen |= exceeds(scores[b], 1.f, top[b], here[b]);
        }
        if (__any_sync(ALL_LANES, has_risen)) EACH_BAND(b) {
            float shrink[2];
            raise(here[b], 1.f, top[b], sum[b], shrink);
            if (round + key > 0) UNROLL for (int i = 0; i < SLICE / 2; i++) result[b][i] *= shrink[half_of(i)];
        }
        UNROLL for (int step = 0; step < KEY_GROUP / 16; step++) {
            u32 left[BANDS][4];
            EACH_BAND(b) exponentiate<8>(scores[b] + 8 * step, 1.f, top[b], sum[b]);
            pack_columns(left, scores, step);
            UNROLL for (int n = 0; n < SQUARES; n++) {
                u32 right[4];
                load_square(right, round, key + 16 * step, n);
                EACH_BAND(b) mma(result[b] + 8 * n, left[b], right);
            }
        }
    };

    // A round without either, in steps of 16 keys, which multiply by their values while they take the next one's exponentials.
    auto whole_round = [&](int round) {
        constexpr int STEPS = STEP / 16, PAIRS = 4 * BANDS, AHEAD = 2;
        float scores[2][BANDS][8];
        u32 left[2][BANDS][4], of_keys[LOADS][2][4], of_values[AHEAD + 1][4];
        Conversion convert[BANDS][2];
        auto load_keys = [&](int step, int part) { if (step < STEPS && part < LOADS) of_k.load(of_keys[part], keys_at(round, 16 * step), part); };
        auto load_values = [&](int i) { if (i < STEPS * SQUARES) load_square(of_values[i % (AHEAD + 1)], round, i / SQUARES * 16, i % SQUARES); };
        auto exponentiate_pair = [&](int step, int i) {
            const int b = i / 4, h = i % 2;
            if (step * 16 % KEY_GROUP == 0 && i % 4 < 2) convert[b][h] = {scales[b][h] * scale_of(round, 16 * step), -top[b][h]};
            const float* pair = scores[step % 2][b] + i % 4 * 2;
            const float low = fast_exp2(convert[b][h](pair[0])), high = fast_exp2(convert[b][h](pair[1]));
            sum[b][h] += low + high, left[step % 2][b][i % 4] = pack(low, high);
        };
        UNROLL for (int part = 0; part < LOADS; part++) load_keys(0, part);
        UNROLL for (int part = 0; part < LOADS; part++) add_int8(scores[0], own, of_keys[part], part), load_keys(1, part);
        fetch(round + 1);
        UNROLL for (int i = 0; i < AHEAD; i++) load_values(i);
        UNROLL for (int part = 0; part < LOADS; part++) add_int8(scores[1], own, of_keys[part], part);
        UNROLL for (int i = 0; i < PAIRS; i++) exponentiate_pair(0, i);
        keep_order();
        UNROLL for (int step = 0; step < STEPS; step++) {
            UNROLL for (int n = 0; n < SQUARES; n++) {
                const int i = step * SQUARES + n;
                load_values(i + AHEAD);
                if (n == SQUARES - 1) load_keys(step + 2, 0);
                EACH_BAND(b) mma(result[b] + 8 * n, left[step % 2][b], of_values[i % (AHEAD + 1)]);
                if (step + 1 < STEPS) UNROLL for (int j = n * PAIRS / SQUARES; j < (n + 1) * PAIRS / SQUARES; j++) exponentiate_pair(step + 1, j);
                if (n == SQUARES / 2 - 1) keep_order();
            }
            if (step + 1 < STEPS) keep_order();
            if (step + 2 >= STEPS) continue;
            UNROLL for (int part = 0; part < LOADS; part++) load_keys(step + 2, part + 1), add_int8(scores[step % 2], own, of_keys[part], part);
            keep_order();
        }
    };

    bool has_grown = false;
    _Pragma("unroll 1") for (int round = 0; round < walk.rounds; round++) {
        await_block();
        if (round + 1 < walk.rounds) fetch(round + 1);
        _Pragma("unroll 1") for (int key = 0; key < min(STEP, walk.keys_left(round)); key += KEY_GROUP) follow_group(round, key);
        if (round < unmasked.x || round + 1 >= unmasked.y) continue;
        _Pragma("unroll 1") do await_block(), whole_round(++round);
        while (round + 1 < unmasked.y);
        EACH_BAND(b) has_grown |= !(sum[b][0] + sum[b][1] < 0x1p64f);
        if (!__syncthreads_or(has_grown)) continue;
        await_block();
        EACH_BAND(b) UNROLL for (int i = 0; i < SLICE / 2; i++) result[b][i] = 0.f;
        EACH_BAND(b) top[b][0] = top[b][1] = -1e30f, sum[b][0] = sum[b][1] = 0.f;
        unmasked.y = 0, round = -1;
        fetch(0);
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    EACH_BAND(b) UNROLL for (int h = 0; h < 2; h++) {
        const int row = first + b * BAND + threadIdx.x / 32 * 16 + lane_id() / 4 + 8 * h;
        const float inverse = end_softmax(top[b][h], sum[b][h], row, rows, key_head(), sinks, logsumexps);
        uint4 values[PARTS];
        UNROLL for (int i = 0; i < HEAD / 8; i++) ((u32*)values)[i] = pack(result[b][4 * i + 2 * h] * inverse, result[b][4 * i + 2 * h + 1] * inverse);
        if (row >= rows) continue;
        if (gate) UNROLL for (int part = 0; part < PARTS; part++) store_gated(out, gate, row, key_head(), 32 * part + lane_id() % 4 * 8, values[part]);
        else UNROLL for (int part = 0; part < PARTS; part++) ((uint4*)packed_row(out, row))[4 * part + lane_id() % 4] = values[part];
    }
}
