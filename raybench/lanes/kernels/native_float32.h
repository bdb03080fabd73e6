/* Vector forms of the functions that are hot in float32. Each is within a few units in the last place,
 * except those of the normal distribution, whose error is below 5e-7 in absolute terms. */

INLINE Vector sqrt_of_float32(Vector a) {
#if VECTOR_BYTES == 64 && !defined(__clang__)
    return __builtin_ia32_sqrtps512_mask(a, a, -1, 4 /* the current rounding */);
#elif VECTOR_BYTES == 32 && !defined(__clang__)
    return __builtin_ia32_sqrtps256(a);
#else
    return EACH(sqrtf(a[i]));
#endif
}

INLINE Vector with_sign_of(Vector size, Vector sign) { return (Vector)((Mask)size | ((Mask)sign & INT32_MIN)); }
INLINE Vector power_of_two(Mask exponent) { return (Vector)((exponent + 127) << 23); }

/* Writes x as n ln 2 + r, and returns e^r - 1 by its Taylor series. */
INLINE Vector reduced_expm1(Vector x, Mask *n) {
    const float rounder = 12582912.0f; /* 1.5 * 2^23: adding it leaves the nearest integer in the low bits */
    const Vector shifted = x * 1.44269504f + rounder, whole = shifted - rounder;
    const Vector r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    *n = (Mask)shifted - (Mask)SPLAT(rounder);
    Vector series = r * (1.0f / 5040) + 1.0f / 720;
    series = (((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f;
    return series * r * r + r;
}

INLINE Vector exp_of_float32(Vector x) {
    const Mask vanishes = x < SPLAT(-104);
    Mask n;
    const Vector part = 1 + reduced_expm1(SELECT(x > SPLAT(89), SPLAT(89), SELECT(vanishes, SPLAT(0), x)), &n);
    return SELECT(vanishes, SPLAT(0), part * power_of_two(n >> 1) * power_of_two(n - (n >> 1)));
}

/* It is 0 where it would be below 2e-38. That range makes it cheaper than a call of `exp`. */
INLINE Vector sigmoid_of_float32(Vector x) {
    const Mask vanishes = x < SPLAT(-87);
    Mask n;
    const Vector part = 1 + reduced_expm1(SELECT(vanishes | (x > SPLAT(20)), SPLAT(-20), -x), &n);
    return SELECT(vanishes, SPLAT(0), 1 / (1 + part * power_of_two(n)));
}

/* For x from -20 to 20. */
INLINE Vector moderate_expm1(Vector x) {
    Mask n;
    const Vector part = reduced_expm1(x, &n), scale = power_of_two(n);
    return part * scale + (scale - 1);
}

INLINE Vector expm1_of_float32(Vector x) {
    return SELECT(absolute_float32(x) < SPLAT(20), moderate_expm1(x), exp_of_float32(x) - 1);
}

INLINE Vector tanh_of_float32(Vector x) {
    const Vector size = absolute_float32(x), grown = moderate_expm1(2 * SELECT(size > SPLAT(10), SPLAT(10), size));
    return with_sign_of(grown / (grown + 2), x);
}

/* e^(-x^2 / 2), or 0 where that is below 1e-37. Its range makes it cheaper than `exp`. */
INLINE Vector bell_float32(Vector x) {
    Mask n;
    const Vector power = x * x * -0.5f, part = 1 + reduced_expm1(SELECT(power < SPLAT(-85), SPLAT(-85), power), &n);
    return SELECT(power < SPLAT(-85), SPLAT(0), part * power_of_two(n));
}

/* The chance that a normal variable lies beyond |x|, by Abramowitz and Stegun's formula 7.1.26 for erf. */
INLINE Vector normal_tail(Vector x) {
    const Vector t = 1 / (1 + 0.2316419f * absolute_float32(x));
    const Vector series = (((0.5307027145f * t - 0.7265760135f) * t + 0.7107068705f) * t - 0.142248368f) * t + 0.127414796f;
    return series * t * bell_float32(x);
}

INLINE Vector normal_cdf_float32(Vector x) { return SELECT(x < SPLAT(0), normal_tail(x), 1 - normal_tail(x)); }

INLINE Vector erf_of_float32(Vector x) {
    return with_sign_of(absolute_float32(1 - 2 * normal_tail(x * (float)M_SQRT2)), x);
}

#if VECTOR_BYTES >= 32
#define SQUARE 8
typedef float Side __attribute__((vector_size(32), aligned(1), may_alias));
typedef int32_t Eight __attribute__((vector_size(32)));

INLINE void transpose_square(float *to, i64 to_row, const float *from, i64 row) {
    Side rows[8], pairs[8], fours[8];
    UNROLLED for (int i = 0; i < 8; i++) rows[i] = *(Side *)(from + i * row);
    UNROLLED for (int i = 0; i < 8; i += 2) {
        pairs[i] = SHUFFLE(Eight, rows[i], rows[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[i + 1] = SHUFFLE(Eight, rows[i], rows[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        const int first = i / 2 * 4 + i % 2;
        fours[2 * i] = SHUFFLE(Eight, pairs[first], pairs[first + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        fours[2 * i + 1] = SHUFFLE(Eight, pairs[first], pairs[first + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        *(Side *)(to + i * to_row) = SHUFFLE(Eight, fours[i], fours[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        *(Side *)(to + (i + 4) * to_row) = SHUFFLE(Eight, fours[i], fours[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}
#else
#define SQUARE 4

INLINE void transpose_square(float *to, i64 to_row, const float *from, i64 row) {
    Vector pairs[4];
    UNROLLED for (int i = 0; i < 4; i += 2) {
        const Vector upper = VECTOR(from + i * row), lower = VECTOR(from + (i + 1) * row);
        pairs[i] = SHUFFLE(Mask, upper, lower, 0, 4, 1, 5), pairs[i + 1] = SHUFFLE(Mask, upper, lower, 2, 6, 3, 7);
    }
    UNROLLED for (int i = 0; i < 2; i++) {
        VECTOR(to + 2 * i * to_row) = SHUFFLE(Mask, pairs[i], pairs[i + 2], 0, 1, 4, 5);
        VECTOR(to + (2 * i + 1) * to_row) = SHUFFLE(Mask, pairs[i], pairs[i + 2], 2, 3, 6, 7);
    }
}
#endif
