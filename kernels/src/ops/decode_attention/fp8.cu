// One warp takes 8 packed rows of a run through every `splits`-th round of keys.
extern "C" __global__ void __launch_bounds__(32, RESIDENT_WARPS)
attend(Rows<const bf16> q, Rows<const unsigned char> cache, Rows<const float> scales, i64 tokens, Rows<const int> runs,
       i64 tiles, i64 splits, i64 window, i64 causal, float scale, Rows<float> partials, Rows<const bf16> gate,
       Rows<const float> sinks, Rows<bf16> out) {
    const Fp8Attention attention{q, cache, scales, tokens, (int)splits, (int)window, causal != 0, scale, partials, gate, sinks, out};
    const Run run = run_at(runs, blockIdx.y / tiles);
    const int first = blockIdx.y % tiles * 8;
    if (first < run.count * GROUP) attention.attend(run, first, blockIdx.x / splits, blockIdx.x % splits, [] { return false; });
}
