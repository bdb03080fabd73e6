/* The native kernel: an interpreter of the primitives, for one lane at a time.
 *
 * Loads move whole vectors, and a partial store may write back what it found beside it, so all memory
 * handed in must be followed by a spare vector. native.py encodes the programs.
 *
 * Vectors are as wide as the processor's, but sums are taken in the same order at every width.
 */

#include <math.h>
#include <stdint.h>
#include <string.h>

#define AXES 9
#define OPERANDS 4
#define TILE 1024
#define DEPTH 128
#if defined(VECTOR_BYTES) /* as a test chose */
#elif defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16 /* NEON or SSE */
#endif
#if VECTOR_BYTES == 64 || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif
#define UNROLLED _Pragma("GCC unroll 8")
#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#ifdef __clang__
#define SHUFFLE(Indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(Indices, a, b, ...) __builtin_shuffle(a, b, (Indices){__VA_ARGS__})
#endif
/* The indices of a vector's elements, each with some bits flipped. */
#define INDICES_2(flip) 0 ^ (flip), 1 ^ (flip)
#define INDICES_4(flip) INDICES_2(flip), INDICES_2((flip) ^ 2)
#define INDICES_8(flip) INDICES_4(flip), INDICES_4((flip) ^ 4)
#define INDICES_16(flip) INDICES_8(flip), INDICES_8((flip) ^ 8)

typedef int64_t i64;

const i64 vector_bytes = VECTOR_BYTES;

typedef struct {
    i64 slot, offset, strides[AXES]; /* the offset is in bytes and the strides in elements */
    i64 size;
} Operand;

/* A kernel covers the first `inner` axes, and the interpreter loops over the rest. Operand 0 is the result. */
typedef struct Instruction {
    int (*kernel)(const struct Instruction *, char **);
    i64 inner, axes, shape[AXES];
    Operand operands[OPERANDS];
} Instruction;

#define KERNEL(name) int name(const Instruction *I, char **at)
#define STRIDE(operand, axis) (I->operands[operand].strides[axis])
#define EACH_ELEMENT                        \
    for (i64 r = 0; r < I->shape[1]; r++) \
        for (i64 c = 0; c < I->shape[0]; c++)
#define ELEMENT(type, operand) ((type *)at[operand])[r * STRIDE(operand, 1) + c * STRIDE(operand, 0)]

/* Each call is its first instruction, its length and where its addresses start. An instruction with no
 * kernel is an operation that torch runs. Returns nonzero if an instruction failed. */
int run(char *memory, const Instruction *code, const i64 *calls, const i64 *addresses, i64 first, i64 last,
        int (*ask_torch)(i64 call, i64 instruction)) {
    for (i64 call = first; call < last; call++) {
        const i64 *table = addresses + calls[3 * call + 2];
        for (const Instruction *I = code + calls[3 * call], *end = I + calls[3 * call + 1]; I < end; I++) {
            if (!I->kernel) {
                if (ask_torch(call, I - code)) return 1;
                continue;
            }
            char *at[OPERANDS];
            i64 index[AXES] = {0}, axis;
            for (int k = 0; k < OPERANDS; k++) at[k] = memory + table[I->operands[k].slot] + I->operands[k].offset;
            do {
                if (I->kernel(I, at)) return 1;
                for (axis = I->inner; axis < I->axes; axis++) {
                    int again = ++index[axis] < I->shape[axis];
                    i64 steps = again ? 1 : 1 - I->shape[axis];
                    for (int k = 0; k < OPERANDS; k++) at[k] += steps * STRIDE(k, axis) * I->operands[k].size;
                    if (again) break;
                    index[axis] = 0;
                }
            } while (axis < I->axes);
        }
    }
    return 0;
}

#define CAST(name, To, From, convert)                                                     \
    KERNEL(name) {                                                                        \
        const i64 rows = I->shape[1], cols = I->shape[0], to_step = STRIDE(0, 0), step = STRIDE(1, 0); \
        for (i64 r = 0; r < rows; r++) {                                                  \
            To *to = (To *)at[0] + r * STRIDE(0, 1);                                      \
            const From *from = (From *)at[1] + r * STRIDE(1, 1);                          \
            for (i64 c = 0; c < cols; c++) to[c * to_step] = convert from[c * step];      \
        }                                                                                 \
        return 0;                                                                         \
    }
#define CASTS_FROM(from, From)                  \
    CAST(cast_float32_##from, float, From, )    \
    CAST(cast_float64_##from, double, From, )   \
    CAST(cast_int64_##from, i64, From, )        \
    CAST(cast_bool_##from, uint8_t, From, 0 !=)
CASTS_FROM(float32, float)
CASTS_FROM(float64, double)
CASTS_FROM(int64, i64)
CASTS_FROM(bool, uint8_t)

/* Axis 2 is the one chosen along. */
#define TAKE(name, Type, wrap)                                                          \
    KERNEL(name) {                                                                      \
        const i64 limit = I->shape[2], cols = I->shape[0];                              \
        const int whole_rows = STRIDE(0, 0) == 1 && STRIDE(1, 0) == 1 && !STRIDE(2, 0); \
        EACH_ELEMENT {                                                                  \
            i64 chosen = ELEMENT(i64, 2);                                               \
            if (wrap && chosen < 0) chosen += limit;                                    \
            if (chosen < 0 || chosen >= limit) return 1;                                \
            const Type *from = &ELEMENT(Type, 1) + chosen * STRIDE(1, 2);               \
            if (whole_rows) {                                                           \
                memcpy(&ELEMENT(Type, 0), from, cols * sizeof(Type));                   \
                break;                                                                  \
            }                                                                           \
            ELEMENT(Type, 0) = *from;                                                   \
        }                                                                               \
        return 0;                                                                       \
    }
#define TAKES(bytes, Type) TAKE(take_##bytes, Type, 0) TAKE(take_wrapped_##bytes, Type, 1)
TAKES(1, uint8_t)
TAKES(4, uint32_t)
TAKES(8, uint64_t)

#define REAL float
#define WHOLE int32_t
#define REAL_BYTES 4
#define NAMED(name) name##_float32
#define LIBM(name) name##f
#include "native_real.h"

#define REAL double
#define WHOLE int64_t
#define REAL_BYTES 8
#define NAMED(name) name##_float64
#define LIBM(name) name
#include "native_real.h"
