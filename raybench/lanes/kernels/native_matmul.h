/* The product of matrices, plus a bias that is the same in each row or in each column. Axis 0 is the columns, 1 the rows
 * and 2 the one summed over.
 *
 * A panel of the right factor, DEPTH deep and a few vectors wide, stays in the first cache while blocks of rows
 * pass over it. Each element is summed in order of depth, so the shape of a block never changes a result. */

#undef PANEL_VECTORS
#if REGISTERS == 32 && REAL_BYTES == 4
#define PANEL_VECTORS 4
#else
#define PANEL_VECTORS 2 /* also for float64, which only checks use, to shorten the build */
#endif
#define PANEL (PANEL_VECTORS * WIDTH)

typedef struct {
    REAL *out;
    const REAL *left, *right, *bias;
    i64 out_row, left_row, left_step, right_step, bias_row, bias_col, depth, last_width, add;
} NAMED(Block);

/* A block is small enough to stay in registers. */
INLINE void NAMED(block)(const NAMED(Block) *B, const int rows, const int vectors) {
    const REAL *left = B->left, *right = B->right;
    const i64 left_row = B->left_row, left_step = B->left_step, right_step = B->right_step;
    Vector sums[8][PANEL_VECTORS], across[PANEL_VECTORS];
    if (B->bias_col)
        UNROLLED for (int v = 0; v < vectors; v++)
            UNROLLED for (int r = 0; r < rows; r++) sums[r][v] = VECTOR(B->bias + v * WIDTH);
    else
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = SPLAT(B->bias[r * B->bias_row]);
    i64 depth = B->depth;
    do {
        UNROLLED for (int v = 0; v < vectors; v++) across[v] = VECTOR(right + v * WIDTH);
        UNROLLED for (int r = 0; r < rows; r++) {
            const Vector factor = SPLAT(left[r * left_row]);
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] += factor * across[v];
        }
        left += left_step, right += right_step;
    } while (--depth);
    REAL *out = B->out;
    const i64 out_row = B->out_row, last_width = B->last_width;
    if (B->add)
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] += VECTOR(out + r * out_row + v * WIDTH);
    UNROLLED for (int r = 0; r < rows; r++, out += out_row) {
        UNROLLED for (int v = 0; v < vectors - 1; v++) VECTOR(out + v * WIDTH) = sums[r][v];
        NAMED(put)(out + (vectors - 1) * WIDTH, sums[r][vectors - 1], last_width);
    }
}

/* Covers the rows with blocks of nearly equal height, since a low block waits on its own sums. A last
 * single row is computed twice over, since GCC would not fuse a lone chain of multiply-adds, and so round it
 * otherwise. Float64 has fewer heights, to shorten the build. */
#define BLOCKS(vectors)                                                                 \
    static void NAMED(blocks_##vectors)(NAMED(Block) *B, i64 rows) {                    \
        const int tall = REAL_BYTES == 4;                                               \
        for (i64 height; rows; rows -= height) {                                        \
            if (tall && vectors <= REGISTERS / 16 && (rows == 8 || rows >= 12))         \
                NAMED(block)(B, height = 8, vectors);                                   \
            else if (tall && (rows >= 10 || rows == 6 || rows == 7))                    \
                NAMED(block)(B, height = 6, vectors);                                   \
            else if (tall && (rows == 5 || rows == 9))                                  \
                NAMED(block)(B, height = 5, vectors);                                   \
            else if (rows >= 4) NAMED(block)(B, height = 4, vectors);                   \
            else {                                                                      \
                height = MIN(rows, 2);                                                  \
                if (height == 1) B->left_row = B->out_row = B->bias_row = 0;            \
                NAMED(block)(B, 2, vectors);                                            \
            }                                                                           \
            B->out += height * B->out_row, B->left += height * B->left_row;             \
            B->bias += height * B->bias_row;                                            \
        }                                                                               \
    }
BLOCKS(1)
BLOCKS(2)
#if PANEL_VECTORS == 4
BLOCKS(3)
BLOCKS(4)
static void (*const NAMED(blocks)[])(NAMED(Block) *, i64) = {NAMED(blocks_1), NAMED(blocks_2), NAMED(blocks_3), NAMED(blocks_4)};
#else
static void (*const NAMED(blocks)[])(NAMED(Block) *, i64) = {NAMED(blocks_1), NAMED(blocks_2)};
#endif

KERNEL(NAMED(matmul)) {
    const i64 cols = I->shape[0], rows = I->shape[1], out_row = STRIDE(0, 1), out_col = STRIDE(0, 0);
    REAL packed[DEPTH * PANEL] __attribute__((aligned(64))), tile[24 * PANEL] __attribute__((aligned(64)));
    static const REAL zero;
    NAMED(Block) B = {.left_step = STRIDE(1, 2)};
    for (i64 k = 0; k < I->shape[2]; k += DEPTH)
        for (i64 c = 0, width; c < cols; c += width) {
            const i64 remaining = (cols - c + WIDTH - 1) / WIDTH;
            const i64 vectors = MIN(remaining == 5 ? 3 : remaining, PANEL_VECTORS);
            const i64 span = vectors * WIDTH;
            width = MIN(span, cols - c);
            B.depth = MIN(DEPTH, I->shape[2] - k), B.last_width = width - span + WIDTH, B.add = k > 0;
            B.right = (REAL *)at[2] + k * STRIDE(2, 2) + c * STRIDE(2, 0), B.right_step = STRIDE(2, 2);
            if (STRIDE(2, 0) != 1 && width > 1) {
                /* Stale columns would be harmless but for denormals, which are slow. */
                if (width < span)
                    for (i64 r = 1; r <= B.depth; r++) VECTOR(packed + r * span - WIDTH) = SPLAT(0);
                NAMED(move)(packed, span, 1, B.right, B.right_step, STRIDE(2, 0), B.depth, width);
                B.right = packed, B.right_step = span;
            } else if (B.right_step * sizeof(REAL) >= 1024 && rows > 8) {
                /* Rows this far apart would evict each other from the cache. */
                for (i64 r = 0; r < B.depth; r++)
                    for (i64 v = 0; v < span; v += WIDTH) VECTOR(packed + r * span + v) = VECTOR(B.right + r * B.right_step + v);
                B.right = packed, B.right_step = span;
            }
            REAL *out = (REAL *)at[0] + c * out_col;
            B.left = (REAL *)at[1] + k * B.left_step;
            B.left_row = STRIDE(1, 1);
            B.bias_row = k ? 0 : STRIDE(3, 1), B.bias_col = k ? 0 : STRIDE(3, 0);
            B.bias = k ? &zero : (REAL *)at[3] + c * B.bias_col;
            if (out_col == 1) {
                B.out = out, B.out_row = out_row;
                NAMED(blocks)[vectors - 1](&B, rows);
                continue;
            }
            /* A result whose columns are not adjacent goes through a tile. */
            for (i64 r = 0; r < rows; r += 24, out += 24 * out_row) {
                const i64 height = MIN(24, rows - r);
                if (k) memset(tile, 0, sizeof tile), NAMED(move)(tile, span, 1, out, out_row, out_col, height, width);
                B.out = tile, B.out_row = span;
                NAMED(blocks)[vectors - 1](&B, height);
                NAMED(move)(out, out_col, out_row, tile, 1, span, width, height);
            }
        }
    return 0;
}
