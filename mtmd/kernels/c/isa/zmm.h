/* AVX-512's 32 registers. A tile takes 24 of them. */
#pragma once

#include <immintrin.h>

#define LANES 16
#define UNSIGNED_BYTES 1
enum { TILE_ROWS = 6, TILE_VECTORS = 4 };

#include "../drivers/vector.h"

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl");
}

INLINE __mmask16 first_lanes(int64_t count) { return count >= LANES ? 0xffff : count <= 0 ? 0 : (1u << count) - 1; }

INLINE Floats load_floats(const float *from, int64_t count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }

INLINE Floats load_bfloat16(const uint16_t *from, int64_t count) {
    return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first_lanes(count), from)), 16);
}

INLINE void store_floats(float *to, Floats values, int64_t count) {
    _mm512_mask_storeu_ps(to, first_lanes(count), values);
}

INLINE Words float_dot(Words sum, Words a, Words b) {
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE Floats maximum(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
INLINE Floats reciprocal(Floats x) { return _mm512_rcp14_ps(x); }

/* 2 ** x to 1e-4. Infinities need no care. */
INLINE Floats exp2_of(Floats x) {
    Floats fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    Floats power = ((0.07706704f * fraction + 0.22764499f) * fraction + 0.69511679f) * fraction + 1.0f;
    return _mm512_scalef_ps(power, x);
}

INLINE Floats exp2_of_negative(Floats x) { return exp2_of(x); }
