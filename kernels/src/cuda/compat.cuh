
// Earlier names, for the kernels of plugins.
[[deprecated("use to_f32")]] INLINE float widen(bf16 value) { return to_f32(value); }
[[deprecated("use to_bf16")]] INLINE bf16 narrow(float value) { return to_bf16(value); }
