// Heads in INT8, whose products take mma.sync half as long as those of bf16. A Hadamard transform comes first: it keeps
// dot products as they are, and spreads an outlying channel over all the others. A query has a scale of its own, and each
// KEY_GROUP keys share one, so that a score needs no more arithmetic than in bf16.
constexpr int SQUARES = HEAD / 16, PARTS = HEAD / 32, LOADS = HEAD / 64, KEY_GROUP = 32;
// Adding an integer below 2^22 to this float's bits adds it to its value. That rounds, and converts sums back.
constexpr float BIAS = 1.5f * (1 << 23);

// A lane's share of a head: eight of each 32 dimensions, which are yet to be multiplied by a positive factor.
struct Pieces {
    uint4 parts[PARTS];
    float factor = 1.f;

    INLINE static Pieces read(const bf16* head) {
        Pieces own;
        UNROLL for (int part = 0; part < PARTS; part++) own.parts[part] = __ldg((const uint4*)head + 4 * part + lane_id() % 4);
        return own;
    }
};

// The transform of a band of 16 heads, times sqrt(HEAD). Dimensions come out in an order of their own.
struct Transformed {
    float x[SQUARES][8], factors[2];

    // `row(h)` gives the pieces of the lane's two rows.
    template <class Row> INLINE Transformed(Row row) {
        u32 signs[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const int k = i % 2 * 8 + lane_id() % 4 * 2, n = i / 2 * 8 + lane_id() / 4;
            signs[i] = pack(__popc(k & n) % 2 ? -1.f : 1.f, __popc((k + 1) & n) % 2 ? -1.f : 1.f);
        }
        const Pieces upper = row(0), lower = row(1);
        factors[0] = upper.factor, factors[1] = lower.factor;
        UNROLL for (int s = 0; s < SQUARES; s += 2) {
            const uint4 a = upper.parts[s / 2], b = lower.parts[s / 2];
            const u32 left[8] = {a.x, b.x, a.y, b.y, a.z, b.z, a.w, b.w};
            EACH(i) x[s][i] = x[s + 1][i] = 0.f;
            mma(x[s], left, signs), mma(x[s + 1], left + 4, signs);
        }
        UNROLL for (int bit = 1; bit < SQUARES; bit *= 2)
            UNROLL for (int s = 0; s < SQUARES; s++) if (!(s & bit)) EACH(i) {
                const float other = x[s | bit][i];
                x[s | bit][i] = x[s][i] - other, x[s][i] += other;
            }
    }

    // Value `i` of the lane's four in a square of its row `h`.
    INLINE float at(int h, int square, int i) const { return x[square][i / 2 * 4 + 2 * h + i % 2]; }

    INLINE float peak(int h) const {
        float most = 0.f;
        UNROLL for (int s = 0; s < SQUARES; s++) UNROLL for (int i = 0; i < 4; i++) most = fmaxf(most, fabsf(at(h, s, i)));
        return fmaxf(most * factors[h], 1e-30f);
    }
};

// A head in memory, with what its products are to be multiplied by and what is then to be added. Its odd number of
// pieces keeps ldmatrix free of bank conflicts.
struct alignas(16) Int8Head {
    u32 words[SQUARES][4];
    float2 numbers;
};

// Starts to copy COUNT heads to shared memory, as one of COPIERS threads. A warp's share is one run, so that most of a
// thread's addresses are small constants apart.
template <int COUNT, int COPIERS, class Head> INLINE void fetch_heads(int offset, const Head* heads) {
    constexpr int PIECES = COUNT * sizeof(Head) / 16, SHARE = PIECES / (COPIERS / 32);
    static_assert(PIECES % (COPIERS / 32) == 0);
    const u32 own = threadIdx.x % COPIERS / 32 * SHARE + lane_id();
    UNROLL for (int i = 0; i < SHARE; i += 32)
        if (i + lane_id() < SHARE) copy_async<16>(shared_address(offset + 16 * own) + 16 * i, (const uint4*)heads + own + i, true);
}

// A band as a left factor.
struct Int8Band {
    u32 words[SQUARES][2];

    // Rounds one of the lane's rows, and returns its scale.
    INLINE float round(const Transformed& heads, int h, float peak) {
        const float inverse = __fdividef(127.f, peak) * heads.factors[h];
        UNROLL for (int s = 0; s < SQUARES; s++) {
            u32 bits[4];
            UNROLL for (int i = 0; i < 4; i++) bits[i] = __float_as_uint(fmaf(heads.at(h, s, i), inverse, BIAS));
            words[s][h] = __byte_perm(__byte_perm(bits[0], bits[1], 0x40), __byte_perm(bits[2], bits[3], 0x40), 0x5410);
        }
        return peak * (rsqrtf(HEAD) / 127.f);
    }

    INLINE float round(const Transformed& heads, int h) { return round(heads, h, lanes_max<4>(heads.peak(h))); }

    INLINE void store(int h, Int8Head& to, float factor, float term = 0.f) const {
        UNROLL for (int s = 0; s < SQUARES; s++) to.words[s][lane_id() % 4] = words[s][h];
        if (lane_id() % 4 == 0) *(float4*)&to.numbers = {factor, term, 0.f, 0.f};
    }
};

// Rounds the group from `first` of keys or values with so many rows, whose pieces `read(row)` gives. Returns its scale.
template <class Read> INLINE float round_group(Int8Band (&bands)[2], int first, int rows, Read read) {
    auto band = [&](int b) { return Transformed([&](int h) { return read(min(first + 16 * b + 8 * h + lane_id() / 4, rows - 1)); }); };
    const Transformed heads[2] = {band(0), band(1)};
    const float peak = lanes_max<32>(fmaxf(fmaxf(heads[0].peak(0), heads[0].peak(1)), fmaxf(heads[1].peak(0), heads[1].peak(1))));
    float scale;
    UNROLL for (int i = 0; i < 4; i++) scale = bands[i / 2].round(heads[i / 2], i % 2, peak);
    return scale;
}

// A lane's address in heads that lie in shared memory, which are the columns of products.
template <class Head> struct Int8Columns {
    const u32 address = kept(shared_address(lane_id() % 8 * sizeof(Head) + lane_id() / 8 * 16));

    // Loads the dimensions from 64 * part of N times eight heads.
    template <int N> INLINE void load(u32 (&right)[N][4], int offset, int part) const {
        UNROLL for (int n = 0; n < N; n++) load_matrices_at<false>(right[n], address + offset + 8 * n * sizeof(Head) + 64 * part);
    }
};

// Adds their products with each band to sums that begin as the bits of BIAS.
template <int H, int N> INLINE void add_int8(float (&sums)[H][4 * N], const Int8Band (&bands)[H], const u32 (&right)[N][4], int part) {
    UNROLL for (int step = 0; step < 2; step++) UNROLL for (int n = 0; n < N; n++) UNROLL for (int h = 0; h < H; h++) {
        const u32* left = bands[h].words[4 * part + 2 * step];
        u32* d = (u32*)sums[h] + 4 * n;
        if (part + step == 0) d[0] = d[1] = d[2] = d[3] = __float_as_uint(BIAS);
        asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
            : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
            : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[n][2 * step]), "r"(right[n][2 * step + 1]));
    }
}

// Takes such a sum to its value times a factor, plus a term.
struct Conversion {
    float factor, offset;

    INLINE Conversion(float factor = 0.f, float term = 0.f) : factor(factor), offset(fmaf(-BIAS, factor, term)) {}
    INLINE float operator()(float sum) const { return fmaf(sum, factor, offset); }
};
