/* x86's sixteen 256-bit registers. A tile takes 12 of them. */
#pragma once

#include <immintrin.h>

#define LANES 8
#define UNSIGNED_BYTES 1
enum { TILE_ROWS = 6, TILE_VECTORS = 2 };

#include "../drivers/vector.h"

static bool has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

INLINE Floats load_floats(const float *from, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return _mm256_loadu_ps(from);
    return _mm256_maskload_ps(from, (__m256i)(lane_numbers() < (int32_t)count));
}

INLINE Floats load_bfloat16(const uint16_t *from, int64_t count) {
    __m128i halves = {0};
    copy_lanes(&halves, from, count, 2);
    return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16);
}

/* AMD's masked stores are slow. */
INLINE void store_floats(float *to, Floats values, int64_t count) { copy_lanes(to, &values, count, 4); }

INLINE Words float_dot(Words sum, Words a, Words b) {
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE Floats maximum(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
INLINE Floats reciprocal(Floats x) { return 1.0f / x; }

/* A NaN passes through as the second operand. */
INLINE Floats exp2_of_negative(Floats x) { return exp2_in_range(maximum(splat(-127), x), false); }
INLINE Floats exp2_of(Floats x) { return exp2_of_negative(_mm256_min_ps(splat(128), x)); }
