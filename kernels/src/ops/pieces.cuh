// A row of WIDTH values in the registers of a block of THREADS, as pieces of eight.
constexpr int PER_THREAD = (WIDTH + THREADS * 8 - 1) / (THREADS * 8);
#define EACH_PIECE(p, col) \
    UNROLL for (int p = 0; p < PER_THREAD; p++) if (const int col = (p * THREADS + threadIdx.x) * 8; col < WIDTH)
