// A row of WIDTH values in the registers of a block of THREADS, as pieces of eight. Only the last can need a branch,
// which would keep the loads behind it from starting early.
constexpr int PER_THREAD = (WIDTH + THREADS * 8 - 1) / (THREADS * 8);
#define EACH_PIECE(p, col) \
    UNROLL for (int p = 0; p < PER_THREAD; p++) \
        if (const int col = (p * THREADS + threadIdx.x) * 8; (p + 1) * THREADS * 8 <= WIDTH || col < WIDTH)
