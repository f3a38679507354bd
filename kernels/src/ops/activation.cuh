// The gated activations, numbered as `Activation::code` does.
INLINE float activate(float gate, float up, float limit) {
    if (ACTIVATION == 1) return gate * sigmoid(gate) * up;
    if (ACTIVATION == 2) return gate * sigmoid(1.5957691216f * gate * (1.f + 0.044715f * gate * gate)) * up;
    gate = fminf(gate, limit);
    return gate * sigmoid(1.702f * gate) * (fminf(fmaxf(up, -limit), limit) + 1.f);
}
