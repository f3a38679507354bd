// What the portable kernels of the backward pass share. A round is STEP queries of one head, and scores are transposed: a
// row per key. A pair of warps owns 32 keys, in two bands: the first has the values' gradient, and the second the keys'.
constexpr int STEP = QUERY_TILE / 2, OWN_COLS = HEAD / 4;
using Keys = Tile<KEYS, HEAD>;
using Queries = Tile<STEP, HEAD>;
// The scores' gradient of two rounds, side by side.
using Scores = Tile<KEYS, 2 * STEP>;
#define EACH_BAND(b) UNROLL for (int b = 0; b < 2; b++)
