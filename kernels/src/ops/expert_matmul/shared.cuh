// What both grouped products share. A job multiplies a tile of at most ROWS slots by JOB_COLS rows of its expert's matrix,
// 128 bytes of the summed side at a time. FP8 selects the factors' type. With an ACTIVATION half of those rows are the
// gate's, and half those of `up`.
#if FP8
using Element = unsigned char;
#else
using Element = bf16;
#endif
constexpr int ROWS = 128, OUT_COLS = ACTIVATION ? JOB_COLS / 2 : JOB_COLS, PIECE = 16 / sizeof(Element), STEP = 8 * PIECE;
using Left = Tile<ROWS, 64>;
using Right = Tile<JOB_COLS, 64>;
constexpr int STAGE_BYTES = Left::BYTES + Right::BYTES, COLUMN_BYTES = 8 * JOB_COLS;
INLINE Left left_of(int stage) { return {stage * STAGE_BYTES}; }
INLINE Right right_of(int stage) { return {stage * STAGE_BYTES + Left::BYTES}; }

// Jobs that are numbered together share their slots, and then their expert, so that L2 serves most reads.
struct Job {
    int expert, first, count, col, width;

    // Past the last tile a job has no slots.
    INLINE Job(Rows<const int4> tiles, int most_tiles, int width, int number) : width(width) {
        const int across = (width + OUT_COLS - 1) / OUT_COLS;
        const int4 tile = number / across < most_tiles ? __ldg(tiles.first + number / across) : int4{};
        expert = tile.x, first = tile.y, count = tile.z, col = number % across * OUT_COLS;
    }

    // The row of the weights that is row `n` of the right tile, and whether that makes an output.
    INLINE int weight_row(int n) const { return (ACTIVATION ? 2 * expert + n / OUT_COLS : expert) * width + col + n % OUT_COLS; }
    INLINE bool has_column(int n) const { return col + n % OUT_COLS < width; }

    // The input's row for a slot of the tile.
    INLINE int input_row(Rows<const u32> tokens, int row) const { return tokens ? __ldg(tokens.first + first + row) : first + row; }

    // The scales of a lane's two rows among the 16 from `band`.
    INLINE float2 row_scales(Rows<const float> scales, Rows<const u32> tokens, int band) const {
        auto of = [&](int row) { return FP8 ? __ldg(scales.first + input_row(tokens, min(row, count - 1))) : 1.f; };
        return {of(band + lane_id() / 4), of(band + lane_id() / 4 + 8)};
    }

    // One warp starts to copy the columns' scales to `offset`, and their biases after those.
    INLINE void fetch_columns(int offset, Rows<const float> scales, Rows<const float> bias) const {
        UNROLL for (int n = 4 * lane_id(); n < JOB_COLS; n += 128) {
            const int row = has_column(n) ? weight_row(n) : 0;
            if (FP8) copy_async<16>(shared_address(offset + 4 * n), scales.first + row, true);
            if (BIAS) copy_async<16>(shared_address(offset + 4 * (JOB_COLS + n)), bias.first + row, true);
        }
    }

    // Scales, activates and stores a warp's 16 rows from `band`.
    INLINE void finish(const float (&acc)[JOB_COLS / 2], int band, float2 of_rows, int columns, Left staging, float limit,
                       Rows<bf16> out) const {
        const float* of_cols = (const float*)(shared_memory + columns);
        auto value = [&](int i) {
            const float product = FP8 ? acc[i] * (half_of(i) ? of_rows.y : of_rows.x) * of_cols[column_of(i)] : acc[i];
            return BIAS ? product + of_cols[JOB_COLS + column_of(i)] : product;
        };
        UNROLL for (int part = 0; part < OUT_COLS / 64; part++) {
            float values[32];
            UNROLL for (int i = 0; i < 32; i++)
                values[i] = ACTIVATION ? activate(value(32 * part + i), value((32 * part + i + JOB_COLS / 4) % (JOB_COLS / 2)), limit)
                                       : value(32 * part + i);
            __syncwarp();
            staging.drain(values, [&](int row, int at, uint4 raw) {
                row = band + row % 16, at += col + 64 * part;
                if (row < count && at < width) *(uint4*)(out[first + row] + at) = raw;
            });
        }
    }
};

// The input rows that one of THREADS threads copies from. Absent ones stay as they were: they reach no stored output.
template <int THREADS> struct LeftRows {
    static constexpr int APART = THREADS / 8;
    int rows[ROWS / APART];

    INLINE LeftRows(const Job& job, Rows<const u32> tokens) {
        UNROLL for (int i = 0; i < ROWS / APART; i++) {
            const int row = threadIdx.x % THREADS / 8 + i * APART;
            rows[i] = row < job.count ? job.input_row(tokens, row) : -1;
        }
    }

    INLINE void fetch(Left tile, Rows<const Element> x, int step, int inputs) const {
        const int piece = threadIdx.x % 8, col = step * STEP + piece * PIECE;
        const u32 to = shared_address(tile.offset(threadIdx.x % THREADS / 8, piece));
        const Element* from = x.first + (col < inputs ? col : 0);
        UNROLL for (int i = 0; i < ROWS / APART; i++)
            if (rows[i] >= 0) copy_async<16>(to + i * APART * 128, from + (u64)(u32)rows[i] * (u32)x.stride, col < inputs);
    }
};
