/* Vectors in the compilers' portable notation. An instruction set defines TARGET and LANES first.
 *
 * The drivers use built-ins in place of <string.h>, whose fortified functions may not inline under a TARGET. */
#pragma once

#include <math.h>

#include "../kernels.h"

#define KERNEL TARGET static
#define INLINE TARGET static inline __attribute__((always_inline))
#define LOG2_E 1.44269504f

/* For a loop whose count is a constant once it is inlined. Given a number, Clang would unroll it before that. */
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));

#define FOUR_LANES(f, n, i) f(i, n), f((i + 1), n), f((i + 2), n), f((i + 3), n)
#if LANES == 4
#define EACH_LANE(f, n) FOUR_LANES(f, n, 0)
#elif LANES == 8
#define EACH_LANE(f, n) FOUR_LANES(f, n, 0), FOUR_LANES(f, n, 4)
#else
#define EACH_LANE(f, n) FOUR_LANES(f, n, 0), FOUR_LANES(f, n, 4), FOUR_LANES(f, n, 8), FOUR_LANES(f, n, 12)
#endif

/* Lane `i` of the result is lane `source(i, n)` of `a` and `b` end to end. */
#ifdef __clang__
#define SHUFFLE(a, b, source, n) __builtin_shufflevector(a, b, EACH_LANE(source, n))
#else
#define SHUFFLE(a, b, source, n) __builtin_shuffle(a, b, (Words){EACH_LANE(source, n)})
#endif
#define SAME(i, value) (value)
#define PARTNER(i, distance) (i ^ (distance % LANES))
#define ZIPPED(i, half) (i % 2 * LANES + half * LANES / 2 + i / 2)

INLINE Floats splat(float value) { return (Floats){EACH_LANE(SAME, value)}; }
INLINE Words splat_word(int32_t word) { return (Words){EACH_LANE(SAME, word)}; }
INLINE Words lane_numbers(void) { return (Words){EACH_LANE(PARTNER, 0)}; }
INLINE Floats floats_of(Words integers) { return __builtin_convertvector(integers, Floats); }
INLINE Floats absolute(Floats x) { return (Floats)((Words)x & INT32_MAX); }
INLINE Floats choose(Words mask, Floats yes, Floats no) { return (Floats)((mask & (Words)yes) | (~mask & (Words)no)); }

/* Each lane gets the value of the one that is `distance` away, a power of two. */
INLINE Floats partners(Floats x, int distance) {
    return distance == 1   ? SHUFFLE(x, x, PARTNER, 1)
           : distance == 2 ? SHUFFLE(x, x, PARTNER, 2)
           : distance == 4 ? SHUFFLE(x, x, PARTNER, 4)
                           : SHUFFLE(x, x, PARTNER, 8);
}

/* Each lane gets the sum of its run of `width` lanes. */
INLINE Floats sums_across(Floats x, int width) {
    UNROLLED for (int step = 0; step < 4; step++)
        if (1 << step < width) x += partners(x, 1 << step);
    return x;
}

INLINE void transpose(Floats rows[LANES]) {
    UNROLLED for (int step = 0; step < __builtin_ctz(LANES); step++) {
        Floats zipped[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIPPED, 0);
            zipped[2 * i + 1] = SHUFFLE(rows[i], rows[i + LANES / 2], ZIPPED, 1);
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
    }
}

/* Copies the first `count` numbers, at most a vector's worth, where there is no masked load or store. */
INLINE void copy_lanes(void *to, const void *from, int64_t count, size_t number_bytes) {
    if (__builtin_expect(count >= LANES, 1))
        __builtin_memcpy(to, from, LANES * number_bytes);
    else if (count > 0)
        __builtin_memcpy(to, from, count * number_bytes);
}

/* Adding this to a float of less than 2 ** 22 leaves the nearest integer in its low bits. */
#define ROUNDER 12582912.0f

/* 2 ** x, for x from -127, which gives 0, to 128, which gives infinity. It is good to 1e-4, or with `exact`
 * to float32's last bits. */
INLINE Floats exp2_in_range(Floats x, bool exact) {
    Floats whole = x + (ROUNDER + 127), f = x - (whole - (ROUNDER + 127)), power;
    if (exact)
        power = (((1.5353362e-4f * f + 1.3398874e-3f) * f + 9.6184374e-3f) * f + 5.5503325e-2f) * f + 0.24022648f,
        power = (power * f + 0.69314720f) * f + 1.0f;
    else
        power = ((0.05500893f * f + 0.24221096f) * f + 0.69328293f) * f + 1.0f;
    return power * (Floats)((Bits)whole << 23);
}

static inline void prefetch(const void *from, int64_t bytes) {
    for (int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch((const char *)from + byte, 0, 2);
}
