#ifdef HEAD

// Eight dimensions go to a lane, and a head to LANES neighbouring lanes.
[[maybe_unused]] constexpr int LANES = HEAD / 8, HEADS_AT_ONCE = THREADS / LANES;

// A lane's share of one token's rotation. Dimensions past ROTARY get the identity.
struct Rotation {
    Eight cosine, sine;

    INLINE Rotation(const float* angles, int col, float direction) {
        EACH(i) cosine[i] = 1.f, sine[i] = 0.f;
        if (col >= ROTARY) return;
        cosine = load(angles + col % (ROTARY / 2));
        sine = load(angles + col % (ROTARY / 2) + ROTARY / 2);
        EACH(i) sine[i] *= col < ROTARY / 2 ? -direction : direction;
    }

    INLINE Eight operator()(Eight x) const {
        EACH(i) x[i] = x[i] * cosine[i] + __shfl_xor_sync(ALL_LANES, x[i], ROTARY / 16) * sine[i];
        return x;
    }
};

#endif
