// Takes the sums of the queries' gradient back through RoPE of the whole head, and through the head's norm. Each pair of
// dimensions lies in one lane. With SCALED, `x` is a product that still lacks the scales of its rows and columns.
constexpr int PARTS = HEAD / 32;
#define EACH_PART(part) UNROLL for (int part = 0; part < PARTS; part++)

// A block walks many tiles of one head's queries, and adds its share of the weight's gradient once, at the end.
extern "C" __global__ void __launch_bounds__(128, 2)
finish_rotated_queries(Rows<const float> q_sums, i64 queries, i64 heads, float scale, Rows<const bf16> x, Rows<const float> of_rows,
                       Rows<const float> of_cols, Rows<const float> weight, Rows<const float> angles, float eps, Rows<bf16> d_x,
                       Rows<float> d_weight) {
    const int places = (queries + QUERY_TILE - 1) / QUERY_TILE * heads, col = lane_id() % 4 * 8;
    Eight d_w[PARTS] = {};
    for (int place = blockIdx.x; place < places; place += gridDim.x) {
        const int first = place / (int)heads * QUERY_TILE + own_row(), at = place % (int)heads * HEAD + col;
        float sums[HEAD / 2];
        read_sums<128>(sums, q_sums.first + (i64)place * QUERY_TILE * HEAD);
        uint4 raw_x[2][PARTS], raw_d[2][PARTS];
        UNROLL for (int h = 0; h < 2; h++)
            EACH_PART(part) raw_x[h][part] = __ldcs((const uint4*)(x[min(first + 8 * h, (int)queries - 1)] + at + 32 * part));
        int emitted = 0;
        emit_rows(sums, {scale, scale}, [&](int h, int, uint4 raw) { raw_d[h][emitted++ / 2] = raw; });
        UNROLL for (int h = 0; h < 2; h++) {
            const bool is_query = first + 8 * h < queries;
            const int query = min(first + 8 * h, (int)queries - 1);
            Eight v[PARTS], d[PARTS];
            float squares = 0.f, along = 0.f;
            EACH_PART(part) {
                const Eight of_col = SCALED ? load(of_cols.first + at + 32 * part) : Eight{};
                v[part] = unpack(raw_x[h][part]);
                if (SCALED) EACH(i) v[part][i] *= of_rows.first[query] * of_col[i];
                squares += dot(v[part], v[part]);
            }
            const float norm = rsqrtf(lanes_sum<4>(squares) / HEAD + eps);
            UNROLL for (int part = 0; part < PARTS / 2; part++) {
                const Eight cosine = load(angles[query] + col + 32 * part), sine = load(angles[query] + col + 32 * part + HEAD / 2);
                const Eight low = unpack(raw_d[h][part]), high = unpack(raw_d[h][part + PARTS / 2]);
                EACH(i) d[part][i] = low[i] * cosine[i] + high[i] * sine[i], d[part + PARTS / 2][i] = high[i] * cosine[i] - low[i] * sine[i];
            }
            EACH_PART(part) {
                const Eight w = load(weight.first + col + 32 * part);
                EACH(i) {
                    const float product = d[part][i] * v[part][i];
                    if (is_query) d_w[part][i] += product * norm;
                    along += product * w[i], d[part][i] *= w[i];
                }
            }
            along = lanes_sum<4>(along) * norm * norm / HEAD;
            EACH_PART(part) {
                EACH(i) d[part][i] = norm * (d[part][i] - v[part][i] * along);
                if (is_query) store(d_x[query] + at + 32 * part, d[part]);
            }
        }
    }
    __shared__ float shares[32][HEAD];
    EACH_PART(part) EACH(i) shares[threadIdx.x / 4][col + 32 * part + i] = d_w[part][i];
    __syncthreads();
    if (threadIdx.x >= HEAD) return;
    float sum = 0.f;
    for (int share = 0; share < 32; share++) sum += shares[share][threadIdx.x];
    atomicAdd(d_weight.first + threadIdx.x, sum);
}
