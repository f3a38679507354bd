// What a head may still need before it is rounded: the scales of the product that made it, its norm, and RoPE of all its
// dimensions. Each pair of those lies in one lane.

// Stands in for absent factors, since a branch would keep the loads behind it from starting early.
struct alignas(16) Ones {
    float all[HEAD] = {};
    constexpr Ones() { for (float& one : all) one = 1.f; }
};
__device__ const Ones ONES;

struct Unready {
    Rows<const float> of_rows, of_cols, weight, angles;
    float eps;

    INLINE static int column(int part) { return 32 * part + lane_id() % 4 * 8; }
    INLINE float of_row(int token) const { return __ldg(of_rows ? of_rows.first + token : ONES.all); }

    INLINE Eight with_columns(const Pieces& raw, int head, int part) const {
        Eight values = unpack(raw.parts[part]);
        const Eight of_col = load((of_cols ? of_cols.first + head * HEAD : ONES.all) + column(part));
        EACH(i) values[i] *= of_col[i];
        return values;
    }

    INLINE Pieces rotated(Rows<const bf16> heads, int token, int head) const {
        Pieces raw = Pieces::read(heads[token] + head * HEAD);
        Eight x[PARTS];
        float squares = 0.f;
        UNROLL for (int part = 0; part < PARTS; part++) {
            x[part] = with_columns(raw, head, part);
            squares += dot(x[part], x[part]);
            const Eight w = load((weight ? weight.first : ONES.all) + column(part));
            EACH(i) x[part][i] *= w[i];
        }
        const float scale = of_row(token), norm = rsqrtf(lanes_sum<4>(squares) * scale * scale / HEAD + eps);
        raw.factor = weight ? scale * norm : scale;
        UNROLL for (int part = 0; part < PARTS / 2; part++) {
            const Eight cosine = load(angles[token] + column(part)), sine = load(angles[token] + column(part) + HEAD / 2);
            const Eight low = x[part], high = x[part + PARTS / 2];
            Eight first, second;
            EACH(i) first[i] = low[i] * cosine[i] - high[i] * sine[i], second[i] = high[i] * cosine[i] + low[i] * sine[i];
            store((bf16*)&raw.parts[part], first), store((bf16*)&raw.parts[part + PARTS / 2], second);
        }
        return raw;
    }

    // Calls `use` with a function from a token and a head to its pieces, as they are to be rounded.
    template <class Use> INLINE void with_reader(Rows<const bf16> heads, Use use) const {
        if (angles) use([&](int token, int head) { return rotated(heads, token, head); });
        else use([&](int token, int head) { return Pieces::read(heads[token] + head * HEAD); });
    }
};
