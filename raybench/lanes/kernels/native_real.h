/* The primitives of real numbers, included once for each precision. */
#define Vector NAMED(Vector)
#define Mask NAMED(Mask)
#define WIDTH (VECTOR_BYTES / REAL_BYTES)

typedef REAL Vector __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef WHOLE Mask __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));

#undef INDICES
#if WIDTH == 16
#define INDICES INDICES_16
#elif WIDTH == 8
#define INDICES INDICES_8
#elif WIDTH == 4
#define INDICES INDICES_4
#else
#define INDICES INDICES_2
#endif
#define SPLAT(x) ((REAL)(x) - (Vector){0})
#define VECTOR(pointer) (*(Vector *)(pointer))
#define TRUTH(mask) ((Vector)((mask) & (Mask)SPLAT(1)))
#define SELECT(mask, a, b) NAMED(select)((Mask)(mask), a, b)
#define FIRST(count) ((Mask){INDICES(0)} < (WHOLE)(count))
#define EACH(call) ({ Vector each; for (int i = 0; i < WIDTH; i++) each[i] = call; each; })

INLINE Vector NAMED(select)(Mask mask, Vector a, Vector b) { return (Vector)((mask & (Mask)a) | (~mask & (Mask)b)); }
INLINE Vector NAMED(absolute)(Vector a) { return (Vector)((Mask)a & ~(Mask)SPLAT(-0.0)); }
INLINE Vector NAMED(larger)(Vector a, Vector b) { return SELECT((a > b) | (a != a), a, b); }

/* Stores the first `count` elements, of which there are from 1 to WIDTH. */
INLINE void NAMED(put)(REAL *to, Vector value, i64 count) {
#if VECTOR_BYTES == 64 && REAL_BYTES == 4
    __builtin_ia32_storeups512_mask((void *)to, value, (1 << count) - 1);
#else
    VECTOR(to) = count == WIDTH ? value : SELECT(FIRST(count), value, VECTOR(to));
#endif
}

#if REAL_BYTES == 4
#include "native_float32.h"
#else
#define sqrt_of_float64(a) EACH(sqrt((a)[i]))
#define exp_of_float64(a) EACH(exp((a)[i]))
#define sigmoid_of_float64(a) EACH(1 / (1 + exp(-a[i])))
#define expm1_of_float64(a) EACH(expm1(a[i]))
#define tanh_of_float64(a) EACH(tanh(a[i]))
#define erf_of_float64(a) EACH(erf(a[i]))
#define bell_float64(a) EACH(exp(-a[i] * a[i] / 2))
#define normal_cdf_float64(a) EACH((1 + erf(a[i] * M_SQRT1_2)) / 2)
#endif

static void NAMED(move)(REAL *to, i64 to_row, i64 to_col, const REAL *from, i64 row, i64 col, i64 rows, i64 cols) {
    i64 r = 0;
#if REAL_BYTES == 4
    if (to_col == 1 && row == 1 && rows >= SQUARE && cols >= SQUARE)
        for (; r < rows; r += SQUARE)
            for (i64 c = 0; c < cols; c += SQUARE) {
                i64 top = MIN(r, rows - SQUARE), left = MIN(c, cols - SQUARE);
                transpose_square(to + top * to_row + left, to_row, from + top + left * col, col);
            }
#endif
    for (; r < rows; r++)
        for (i64 c = 0; c < cols; c++) to[r * to_row + c * to_col] = from[r * row + c * col];
}

/* Elementwise. A `Rows` function needs each input's columns to be adjacent or all the same element. */
typedef Vector (*NAMED(Function))(Vector a, Vector b, Vector c);
typedef void (*NAMED(Rows))(REAL **at, const i64 *row, const i64 *col, i64 rows, i64 cols, NAMED(Function) function);

static __attribute__((noinline)) int NAMED(map)(const Instruction *I, char **at, NAMED(Rows) walk, NAMED(Function) function) {
    const i64 rows = I->shape[1], cols = I->shape[0];
    i64 row[OPERANDS], col[OPERANDS], scattered = 0;
    for (int k = 0; k < OPERANDS; k++) {
        row[k] = STRIDE(k, 1), col[k] = STRIDE(k, 0);
        scattered |= col[k] > 1;
    }
    if (!scattered) {
        walk((REAL **)at, row, col, rows, cols, function);
        return 0;
    }
    REAL tiles[OPERANDS][TILE + 16] __attribute__((aligned(64))), *part[OPERANDS];
    const i64 wide = MIN(cols, TILE / 8), high = TILE / wide / 8 * 8;
    for (i64 r = 0; r < rows; r += high)
        for (i64 c = 0; c < cols; c += wide) {
            const i64 height = MIN(high, rows - r), width = MIN(wide, cols - c);
            for (int k = 0; k < OPERANDS; k++) {
                part[k] = (REAL *)at[k] + r * STRIDE(k, 1) + c * STRIDE(k, 0);
                if (STRIDE(k, 0) <= 1) continue;
                if (k) NAMED(move)(tiles[k], width, 1, part[k], STRIDE(k, 1), STRIDE(k, 0), height, width);
                part[k] = tiles[k], row[k] = width, col[k] = 1;
            }
            walk(part, row, col, height, width, function);
            if (STRIDE(0, 0) > 1)
                NAMED(move)((REAL *)at[0] + r * STRIDE(0, 1) + c * STRIDE(0, 0), STRIDE(0, 1), STRIDE(0, 0),
                            tiles[0], width, 1, height, width);
        }
    return 0;
}

INLINE Vector NAMED(load)(const REAL *from, i64 adjacent) {
    if (adjacent) return VECTOR(from);
    return SPLAT(*from);
}

#define INPUT(name, k, inputs)                                                              \
    const i64 name##_col = k <= inputs ? col[k] : 1, name##_gap = k <= inputs ? row[k] : 0; \
    const REAL *name##_row = k <= inputs ? at[k] + done * name##_col : at[0];
#define INPUTS(inputs) INPUT(a, 1, inputs) INPUT(b, 2, inputs) INPUT(c, 3, inputs)
#define NEXT_ROW out += gap, a_row += a_gap, b_row += b_gap, c_row += c_gap
/* A load of a vector that was just stored stalls if the vector straddles two cache lines. */
#define ALONG(name)                                                                       \
    const Vector name##_same __attribute__((aligned(VECTOR_BYTES))) = SPLAT(*name##_row); \
    const REAL *name##_at = name##_col ? name##_row : (const REAL *)&name##_same;
#define NEXT(name) name##_at += name##_col * WIDTH
#define DOWN(name) NAMED(load)(name##_row, name##_col)
/* Rows are walked along, and then the columns that fill no vector are walked down. There each result is stored
 * a row late, since a load must wait for any store that it overlaps. */
#define ROWS(name, inputs, expression)                                                              \
    static void NAMED(name##_rows)(REAL **at, const i64 *row, const i64 *col, i64 rows, i64 cols,   \
                                   NAMED(Function) function) {                                      \
        const i64 gap = row[0], whole = cols > WIDTH ? cols - cols % WIDTH : 0;                     \
        if (whole) {                                                                                \
            const i64 done = 0;                                                                     \
            REAL *out = at[0];                                                                      \
            INPUTS(inputs)                                                                          \
            for (i64 r = rows; r; r--, NEXT_ROW) {                                                  \
                ALONG(a) ALONG(b) ALONG(c)                                                          \
                for (i64 k = 0; k < whole; k += WIDTH, NEXT(a), NEXT(b), NEXT(c)) {                 \
                    const Vector a = VECTOR(a_at), b = VECTOR(b_at), c = VECTOR(c_at);              \
                    VECTOR(out + k) = expression;                                                   \
                }                                                                                   \
            }                                                                                       \
        }                                                                                           \
        if (whole < cols) {                                                                         \
            const i64 done = whole;                                                                 \
            REAL *out = at[0] + done - gap;                                                         \
            INPUTS(inputs)                                                                          \
            Vector result;                                                                          \
            for (i64 r = 0; r < rows; r++, NEXT_ROW) {                                              \
                const Vector a = DOWN(a), b = DOWN(b), c = DOWN(c);                                 \
                if (r) NAMED(put)(out, result, cols - done);                                        \
                result = expression;                                                                \
            }                                                                                       \
            NAMED(put)(out, result, cols - done);                                                   \
        }                                                                                           \
    }
/* A loop of its own would gain little for a slow function, or in float64, which only checks use. Those share
 * one loop, which shortens the build. */
#undef MAP
#define SLOW_MAP(name, inputs, expression)                                                    \
    static Vector NAMED(name##_function)(Vector a, Vector b, Vector c) { return expression; } \
    KERNEL(NAMED(name)) { return NAMED(map)(I, at, NAMED(shared_rows), NAMED(name##_function)); }
#if REAL_BYTES == 4
#define MAP(name, inputs, expression) \
    ROWS(name, inputs, expression) KERNEL(NAMED(name)) { return NAMED(map)(I, at, NAMED(name##_rows), 0); }
#else
#define MAP SLOW_MAP
#endif

ROWS(shared, 3, function(a, b, c))
MAP(same, 1, a)
MAP(abs, 1, NAMED(absolute)(a))
MAP(sign, 1, TRUTH(a > SPLAT(0)) - TRUTH(a < SPLAT(0)))
MAP(sqrt, 1, NAMED(sqrt_of)(a))
MAP(exp, 1, NAMED(exp_of)(a))
SLOW_MAP(expm1, 1, NAMED(expm1_of)(a))
MAP(tanh, 1, NAMED(tanh_of)(a))
SLOW_MAP(erf, 1, NAMED(erf_of)(a))
MAP(sigmoid, 1, NAMED(sigmoid_of)(a))
SLOW_MAP(log, 1, EACH(LIBM(log)(a[i])))
SLOW_MAP(log1p, 1, EACH(LIBM(log1p)(a[i])))
SLOW_MAP(sin, 1, EACH(LIBM(sin)(a[i])))
SLOW_MAP(cos, 1, EACH(LIBM(cos)(a[i])))
SLOW_MAP(floor, 1, EACH(LIBM(floor)(a[i])))
SLOW_MAP(pow, 2, EACH(LIBM(pow)(a[i], b[i])))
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
MAP(blend, 3, a + c * (b - a))
MAP(lerp_square, 3, a * (1 - c) + c * b * b)
MAP(div_root, 3, a / (NAMED(sqrt_of)(b) + c))
MAP(fma, 3, a * b + c)
MAP(lerp, 3, SELECT(NAMED(absolute)(c) < SPLAT(0.5), a + c * (b - a), b - (b - a) * (1 - c)))
MAP(where, 3, SELECT(a != SPLAT(0), b, c))
MAP(gate, 2, SELECT(a <= SPLAT(0), SPLAT(0), b))

KERNEL(NAMED(copy)) {
    if (STRIDE(0, 0) <= 1 && STRIDE(1, 0) <= 1) return NAMED(same)(I, at);
    NAMED(move)((REAL *)at[0], STRIDE(0, 1), STRIDE(0, 0), (REAL *)at[1], STRIDE(1, 1), STRIDE(1, 0), I->shape[1],
                I->shape[0]);
    return 0;
}

/* Reductions. Axis 0 is kept and axis 1 is reduced. Several running totals hide the latency of combining:
 * 128 bytes of them along adjacent elements, and otherwise four. */
#define TOTALS (128 / VECTOR_BYTES)
/* Folds each of 2 * half vectors in two, and packs them pairwise. In the end, element k is vector k's total. */
#define FOLD(t, f, half)                                                           \
    if (half < WIDTH)                                                              \
        UNROLLED for (int k = 0; k < half; k++) {                                  \
            const Mask upper = ((Mask){INDICES(0)} & half) != 0;                   \
            const Vector other = SELECT(upper, t[k], t[k + half]);                 \
            t[k] = f(SELECT(upper, t[k + half], t[k]), SHUFFLE(Mask, other, other, INDICES(half % WIDTH))); \
        }
/* `term` is what each position adds. Only that of `dot` reads the second input, `with`. */
#define REDUCE(name, identity, combine, term)                                                           \
    INLINE Vector NAMED(name##_of)(Vector a, Vector b) { return combine; }                              \
    INLINE Vector NAMED(name##_term)(const REAL *from, const REAL *with) { return term; }               \
    INLINE Vector NAMED(name##_along)(const REAL *from, const REAL *with, i64 count) {                  \
        Vector t[TOTALS];                                                                               \
        UNROLLED for (int k = 0; k < TOTALS; k++) t[k] = SPLAT(identity);                               \
        for (; count >= TOTALS * WIDTH; count -= TOTALS * WIDTH, from += TOTALS * WIDTH, with += TOTALS * WIDTH) \
            UNROLLED for (int k = 0; k < TOTALS; k++)                                                   \
                t[k] = NAMED(name##_of)(t[k], NAMED(name##_term)(from + k * WIDTH, with + k * WIDTH));  \
        UNROLLED for (int k = 0; k < TOTALS; k++) if (count > k * WIDTH) {                              \
            const Vector last = NAMED(name##_term)(from + k * WIDTH, with + k * WIDTH);                 \
            t[k] = NAMED(name##_of)(t[k], SELECT(FIRST(count - k * WIDTH), last, SPLAT(identity)));     \
        }                                                                                               \
        UNROLLED for (int half = TOTALS / 2; half; half /= 2)                                           \
            UNROLLED for (int k = 0; k < half; k++) t[k] = NAMED(name##_of)(t[k], t[k + half]);         \
        return t[0];                                                                                    \
    }                                                                                                   \
    INLINE Vector NAMED(name##_down)(const REAL *from, const REAL *with, i64 step, i64 with_step, i64 count) { \
        Vector t[4] = {SPLAT(identity), SPLAT(identity), SPLAT(identity), SPLAT(identity)};             \
        for (; count >= 4; count -= 4, from += 4 * step, with += 4 * with_step)                         \
            UNROLLED for (int k = 0; k < 4; k++)                                                        \
                t[k] = NAMED(name##_of)(t[k], NAMED(name##_term)(from + k * step, with + k * with_step)); \
        t[0] = NAMED(name##_of)(NAMED(name##_of)(t[0], t[1]), NAMED(name##_of)(t[2], t[3]));            \
        UNROLLED for (int k = 0; k < 3; k++) if (k < count)                                             \
            t[0] = NAMED(name##_of)(t[0], NAMED(name##_term)(from + k * step, with + k * with_step));   \
        return t[0];                                                                                    \
    }                                                                                                   \
    KERNEL(NAMED(name)) {                                                                               \
        const i64 kept = I->shape[0], count = I->shape[1], gap = STRIDE(1, 0), step = STRIDE(1, 1);     \
        const i64 out_gap = STRIDE(0, 0), with_gap = STRIDE(2, 0), with_step = STRIDE(2, 1);            \
        const int along = step == 1 && with_step == 1;                                                  \
        const i64 together = along || (gap == 1 && with_gap == 1) ? WIDTH : 1;                          \
        for (i64 c = 0; c < kept; c += together) {                                                      \
            const REAL *from = (REAL *)at[1] + c * gap, *with = (REAL *)at[2] + c * with_gap;           \
            const i64 found = MIN(together, kept - c);                                                  \
            REAL *out = (REAL *)at[0] + c * out_gap;                                                    \
            Vector t[WIDTH] __attribute__((aligned(VECTOR_BYTES)));                                     \
            if (along) {                                                                                \
                for (i64 k = 0; k < WIDTH; k++)                                                         \
                    t[k] = NAMED(name##_along)(from + k * gap, with + k * with_gap, k < found ? count : 0); \
                FOLD(t, NAMED(name##_of), 8) FOLD(t, NAMED(name##_of), 4)                               \
                FOLD(t, NAMED(name##_of), 2) FOLD(t, NAMED(name##_of), 1)                               \
            } else                                                                                      \
                t[0] = NAMED(name##_down)(from, with, step, with_step, count);                          \
            if (out_gap == 1) NAMED(put)(out, t[0], found);                                             \
            else for (i64 k = 0; k < found; k++) out[k * out_gap] = t[0][k];                            \
        }                                                                                               \
        return 0;                                                                                       \
    }
REDUCE(sum, 0, a + b, VECTOR(from))
REDUCE(dot, 0, a + b, VECTOR(from) * VECTOR(with))
REDUCE(amax, -INFINITY, NAMED(larger)(a, b), VECTOR(from))

#include "native_matmul.h"

#undef REAL
#undef WHOLE
#undef REAL_BYTES
#undef NAMED
#undef LIBM
