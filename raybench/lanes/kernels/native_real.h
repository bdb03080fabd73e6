/* The primitives of real numbers, included once for each precision. Vectors are 32 bytes on every machine,
 * so that sums are taken in one order everywhere. */
#define Vector NAMED(Vector)
#define Mask NAMED(Mask)
#define PANEL (2 * WIDTH)

typedef REAL Vector __attribute__((vector_size(32), aligned(1), may_alias));
typedef WHOLE Mask __attribute__((vector_size(32), aligned(1), may_alias));

#undef SPLAT
#undef POSITIONS
#if WIDTH == 8
#define SPLAT(x) ((Vector){x, x, x, x, x, x, x, x})
#define POSITIONS ((Mask){0, 1, 2, 3, 4, 5, 6, 7})
#else
#define SPLAT(x) ((Vector){x, x, x, x})
#define POSITIONS ((Mask){0, 1, 2, 3})
#endif
#define VECTOR(pointer) (*(Vector *)(pointer))
#define TRUTH(mask) ((Vector)((mask) & (Mask)SPLAT(1)))
#define SELECT(mask, a, b) NAMED(select)((Mask)(mask), a, b)
#define FIRST(count) (POSITIONS < (WHOLE)(count))
#define EACH(call) ({ Vector each; for (int i = 0; i < WIDTH; i++) each[i] = call; each; })

INLINE Vector NAMED(select)(Mask mask, Vector a, Vector b) { return (Vector)((mask & (Mask)a) | (~mask & (Mask)b)); }
INLINE Vector NAMED(absolute)(Vector a) { return (Vector)((Mask)a & ~(Mask)SPLAT(-0.0)); }
INLINE Vector NAMED(larger)(Vector a, Vector b) { return SELECT((a > b) | (a != a), a, b); }

#if WIDTH == 8
#include "native_float32.h"
#else
#define sqrt_of_float64(a) EACH(sqrt((a)[i]))
#define exp_of_float64(a) EACH(exp((a)[i]))
#define expm1_of_float64(a) EACH(expm1(a[i]))
#define tanh_of_float64(a) EACH(tanh(a[i]))
#define erf_of_float64(a) EACH(erf(a[i]))
#define bell_float64(a) EACH(exp(-a[i] * a[i] / 2))
#define normal_cdf_float64(a) EACH((1 + erf(a[i] * M_SQRT1_2)) / 2)
#endif

static void NAMED(move)(REAL *to, i64 to_row, i64 to_col, const REAL *from, i64 row, i64 col, i64 rows, i64 cols) {
    i64 r = 0;
#if WIDTH == 8
    if (to_col == 1 && row == 1 && rows >= 8 && cols >= 8)
        for (; r < rows; r += 8)
            for (i64 c = 0; c < cols; c += 8) {
                i64 top = MIN(r, rows - 8), left = MIN(c, cols - 8);
                transpose_8_by_8(to + top * to_row + left, to_row, from + top + left * col, col);
            }
#endif
    for (; r < rows; r++)
        for (i64 c = 0; c < cols; c++) to[r * to_row + c * to_col] = from[r * row + c * col];
}

/* Elementwise. A `Rows` function needs each input's columns to be adjacent or all the same element. */
typedef void (*NAMED(Rows))(REAL **at, const i64 *row, const i64 *col, i64 rows, i64 cols);

static __attribute__((noinline)) int NAMED(map)(const Instruction *I, char **at, NAMED(Rows) function, int count) {
    const i64 rows = I->shape[1], cols = I->shape[0];
    i64 row[OPERANDS], col[OPERANDS], scattered = 0;
    for (int k = 0; k < OPERANDS; k++) {
        row[k] = STRIDE(k, 1), col[k] = STRIDE(k, 0);
        scattered |= col[k] > 1;
    }
    if (!scattered) {
        function((REAL **)at, row, col, rows, cols);
        return 0;
    }
    REAL tiles[OPERANDS][TILE + WIDTH], *part[OPERANDS];
    const i64 wide = MIN(cols, TILE / WIDTH), high = TILE / wide / WIDTH * WIDTH;
    for (i64 r = 0; r < rows; r += high)
        for (i64 c = 0; c < cols; c += wide) {
            const i64 height = MIN(high, rows - r), width = MIN(wide, cols - c);
            for (int k = 0; k < count; k++) {
                part[k] = (REAL *)at[k] + r * STRIDE(k, 1) + c * STRIDE(k, 0);
                if (STRIDE(k, 0) <= 1) continue;
                if (k) NAMED(move)(tiles[k], width, 1, part[k], STRIDE(k, 1), STRIDE(k, 0), height, width);
                part[k] = tiles[k], row[k] = width, col[k] = 1;
            }
            function(part, row, col, height, width);
            if (STRIDE(0, 0) > 1)
                NAMED(move)((REAL *)at[0] + r * STRIDE(0, 1) + c * STRIDE(0, 0), STRIDE(0, 1), STRIDE(0, 0),
                            tiles[0], width, 1, height, width);
        }
    return 0;
}

#define INPUT(name, k, inputs)                                                      \
    const REAL *name##_at = k <= inputs ? at[k] + r * row[k] : out;                 \
    const Vector name##_same = SPLAT(*name##_at);                                   \
    const i64 name##_step = k <= inputs ? col[k] * WIDTH : 0;                       \
    if (!name##_step) name##_at = (const REAL *)&name##_same;
#define MAP(name, inputs, expression)                                                                   \
    static void NAMED(name##_rows)(REAL **at, const i64 *row, const i64 *col, i64 rows, i64 cols) {     \
        for (i64 r = 0; r < rows; r++) {                                                                \
            REAL *out = at[0] + r * row[0];                                                             \
            INPUT(a, 1, inputs) INPUT(b, 2, inputs) INPUT(c, 3, inputs)                                 \
            for (i64 left = cols; left > 0; left -= WIDTH, out += WIDTH) {                              \
                const Vector a = VECTOR(a_at), b = VECTOR(b_at), c = VECTOR(c_at);                      \
                Vector result = expression;                                                             \
                if (__builtin_expect(left < WIDTH, 0)) result = SELECT(FIRST(left), result, VECTOR(out)); \
                VECTOR(out) = result;                                                                   \
                a_at += a_step, b_at += b_step, c_at += c_step;                                         \
            }                                                                                           \
        }                                                                                               \
    }                                                                                                   \
    KERNEL(NAMED(name)) { return NAMED(map)(I, at, NAMED(name##_rows), inputs + 1); }

MAP(same, 1, a)
MAP(abs, 1, NAMED(absolute)(a))
MAP(sqrt, 1, NAMED(sqrt_of)(a))
MAP(exp, 1, NAMED(exp_of)(a))
MAP(expm1, 1, NAMED(expm1_of)(a))
MAP(tanh, 1, NAMED(tanh_of)(a))
MAP(erf, 1, NAMED(erf_of)(a))
MAP(sigmoid, 1, 1 / (1 + NAMED(exp_of)(-a)))
MAP(log, 1, EACH(LIBM(log)(a[i])))
MAP(log1p, 1, EACH(LIBM(log1p)(a[i])))
MAP(sin, 1, EACH(LIBM(sin)(a[i])))
MAP(cos, 1, EACH(LIBM(cos)(a[i])))
MAP(floor, 1, EACH(LIBM(floor)(a[i])))
MAP(pow, 2, EACH(LIBM(pow)(a[i], b[i])))
MAP(add, 2, a + b)
MAP(sub, 2, a - b)
MAP(mul, 2, a * b)
MAP(div, 2, a / b)
MAP(maximum, 2, NAMED(larger)(a, b))
MAP(minimum, 2, SELECT((a < b) | (a != a), a, b))
MAP(lt, 2, TRUTH(a < b))
MAP(le, 2, TRUTH(a <= b))
MAP(eq, 2, TRUTH(a == b))
MAP(ne, 2, TRUTH(a != b))
MAP(sigmoid_backward, 2, a * (1 - b) * b)
MAP(tanh_backward, 2, a * (1 - b * b))
MAP(gelu, 1, a * NAMED(normal_cdf)(a))
MAP(gelu_backward, 2, a * (NAMED(normal_cdf)(b) + b * NAMED(bell)(b) * (REAL)(M_SQRT1_2 * M_2_SQRTPI / 2)))
MAP(lerp_square, 3, a * (1 - c) + c * b * b)
MAP(div_root, 3, a / (NAMED(sqrt_of)(b) + c))
MAP(fma, 3, a * b + c)
MAP(lerp, 3, SELECT(NAMED(absolute)(c) < SPLAT(0.5), a + c * (b - a), b - (b - a) * (1 - c)))
MAP(where, 3, SELECT(a != SPLAT(0), b, c))
MAP(gate, 3, SELECT(a <= b, SPLAT(0), c))

KERNEL(NAMED(copy)) {
    if (STRIDE(0, 0) <= 1 && STRIDE(1, 0) <= 1) return NAMED(same)(I, at);
    NAMED(move)((REAL *)at[0], STRIDE(0, 1), STRIDE(0, 0), (REAL *)at[1], STRIDE(1, 1), STRIDE(1, 0), I->shape[1],
                I->shape[0]);
    return 0;
}

/* Reductions. Axis 0 is kept and axis 1 is reduced. Four running totals hide the latency of combining. */
#define REDUCE(name, identity, combine)                                                                    \
    INLINE Vector NAMED(name##_of)(Vector a, Vector b) { return combine; }                                 \
    INLINE Vector NAMED(name##_along)(const REAL *from, i64 step, i64 count) {                             \
        Vector t0 = SPLAT(identity), t1 = t0, t2 = t0, t3 = t0;                                            \
        if (count >= 4) {                                                                                  \
            for (; count >= 4; count -= 4, from += 4 * step) {                                             \
                t0 = NAMED(name##_of)(t0, VECTOR(from)), t1 = NAMED(name##_of)(t1, VECTOR(from + step));   \
                t2 = NAMED(name##_of)(t2, VECTOR(from + 2 * step));                                        \
                t3 = NAMED(name##_of)(t3, VECTOR(from + 3 * step));                                        \
            }                                                                                              \
            t0 = NAMED(name##_of)(NAMED(name##_of)(t0, t1), NAMED(name##_of)(t2, t3));                     \
        }                                                                                                  \
        for (; count; count--, from += step) t0 = NAMED(name##_of)(t0, VECTOR(from));                      \
        return t0;                                                                                         \
    }                                                                                                      \
    KERNEL(NAMED(name)) {                                                                                  \
        const i64 kept = I->shape[0], count = I->shape[1], gap = STRIDE(1, 0), step = STRIDE(1, 1);        \
        const i64 out_gap = STRIDE(0, 0), together = step != 1 && gap == 1 ? WIDTH : 1, left = count % WIDTH; \
        for (i64 c = 0; c < kept; c += together) {                                                         \
            const REAL *from = (REAL *)at[1] + c * gap;                                                    \
            Vector total;                                                                                  \
            if (step == 1) {                                                                               \
                total = NAMED(name##_along)(from, WIDTH, count / WIDTH);                                   \
                if (left) total = NAMED(name##_of)(total, SELECT(FIRST(left), VECTOR(from + count - left), SPLAT(identity))); \
                FOLD(total, NAMED(name##_of))                                                              \
            } else                                                                                         \
                total = NAMED(name##_along)(from, step, count);                                            \
            if (together == 1) ((REAL *)at[0])[c * out_gap] = total[0];                                    \
            else for (i64 i = 0; i < MIN(WIDTH, kept - c); i++) ((REAL *)at[0])[(c + i) * out_gap] = total[i]; \
        }                                                                                                  \
        return 0;                                                                                          \
    }
#undef FOLD
#if WIDTH == 8
#define FOLD(v, f)                                   \
    v = f(v, SHUFFLE(v, v, 4, 5, 6, 7, 0, 1, 2, 3)); \
    v = f(v, SHUFFLE(v, v, 2, 3, 0, 1, 6, 7, 4, 5)); \
    v = f(v, SHUFFLE(v, v, 1, 0, 3, 2, 5, 4, 7, 6));
#else
#define FOLD(v, f) v = f(v, SHUFFLE(v, v, 2, 3, 0, 1)); v = f(v, SHUFFLE(v, v, 1, 0, 3, 2));
#endif
REDUCE(sum, 0, a + b)
REDUCE(amax, -INFINITY, NAMED(larger)(a, b))

static __attribute__((noinline)) void NAMED(put_block)(REAL *out, i64 out_row, i64 out_col, const REAL *tile,
                                                       i64 rows, i64 cols, int add) {
    for (i64 r = 0; r < rows; r++, out += out_row, tile += PANEL)
        if (out_col == 1)
            for (i64 c = 0; c < cols; c += WIDTH) {
                Vector old = VECTOR(out + c), value = VECTOR(tile + c);
                if (add) value += old;
                VECTOR(out + c) = SELECT(FIRST(cols - c), value, old);
            }
        else
            for (i64 c = 0; c < cols; c++) out[c * out_col] = add ? out[c * out_col] + tile[c] : tile[c];
}

/* A block of a product, small enough to stay in registers. Axes: 0 columns, 1 rows, 2 the one summed over. */
INLINE void NAMED(block)(const Instruction *I, REAL *out, const REAL *left, const REAL *right, i64 right_step,
                         i64 depth, i64 cols, int add, const int rows, const int vectors) {
    const i64 left_row = STRIDE(1, 1), left_step = STRIDE(1, 2), out_row = STRIDE(0, 1), out_col = STRIDE(0, 0);
    Vector sums[6][2];
    _Pragma("GCC unroll 6") for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = SPLAT(0);
    for (; depth; depth--, left += left_step, right += right_step) {
        const Vector first = VECTOR(right), second = VECTOR(right + WIDTH);
        _Pragma("GCC unroll 6") for (int r = 0; r < rows; r++) {
            const REAL factor = left[r * left_row];
            sums[r][0] += factor * first;
            if (vectors == 2) sums[r][1] += factor * second;
        }
    }
    const int direct = out_col == 1 && cols == vectors * WIDTH && !add;
    REAL tile[6 * PANEL], *to = direct ? out : tile;
    _Pragma("GCC unroll 6") for (int r = 0; r < rows; r++, to += direct ? out_row : PANEL) {
        VECTOR(to) = sums[r][0];
        if (vectors == 2) VECTOR(to + WIDTH) = sums[r][1];
    }
    if (!direct) NAMED(put_block)(out, out_row, out_col, tile, rows, cols, add);
}

KERNEL(NAMED(matmul)) {
    const i64 cols = I->shape[0], rows = I->shape[1];
    REAL packed[DEPTH * PANEL] __attribute__((aligned(64)));
    for (i64 k = 0; k < I->shape[2]; k += DEPTH)
        for (i64 c = 0; c < cols; c += PANEL) {
            const i64 depth = MIN(DEPTH, I->shape[2] - k), width = MIN(PANEL, cols - c);
            const REAL *right = (REAL *)at[2] + k * STRIDE(2, 2) + c * STRIDE(2, 0);
            i64 step = STRIDE(2, 2);
            if (STRIDE(2, 0) != 1 && width > 1) {
                /* Stale columns would be harmless but for denormals, which are slow. */
                if (width % WIDTH) memset(packed, 0, depth * PANEL * sizeof(REAL));
                NAMED(move)(packed, PANEL, 1, right, step, STRIDE(2, 0), depth, width);
                right = packed, step = PANEL;
            } else if (step * sizeof(REAL) >= 1024 && rows > 6) {
                /* Rows this far apart would evict each other from the cache. */
                for (i64 r = 0; r < depth; r++) memcpy(packed + r * PANEL, right + r * step, PANEL * sizeof(REAL));
                right = packed, step = PANEL;
            }
            for (i64 r = 0, height; r < rows; r += height) {
                REAL *out = (REAL *)at[0] + r * STRIDE(0, 1) + c * STRIDE(0, 0);
                const REAL *left = (REAL *)at[1] + r * STRIDE(1, 1) + k * STRIDE(1, 2);
                height = rows - r >= 6 && rows - r != 8 ? 6 : rows - r >= 4 ? 4 : 1;
#define BLOCK(high, vectors) NAMED(block)(I, out, left, right, step, depth, width, k > 0, high, vectors)
                if (width > WIDTH) height == 6 ? BLOCK(6, 2) : height == 4 ? BLOCK(4, 2) : BLOCK(1, 2);
                else height == 6 ? BLOCK(6, 1) : height == 4 ? BLOCK(4, 1) : BLOCK(1, 1);
            }
        }
    return 0;
}

#undef REAL
#undef WHOLE
#undef WIDTH
#undef NAMED
#undef LIBM
