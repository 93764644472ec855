/* ARM's 32 128-bit registers. A tile takes 24 of them. */
#pragma once

#include <arm_neon.h>

#define LANES 4
#define UNSIGNED_BYTES 0
enum { TILE_ROWS = 6, TILE_VECTORS = 4 };

#include "../drivers/vector.h"

#if defined(__APPLE__)
#include <sys/sysctl.h>
static inline bool has_feature(const char *name) {
    int present = 0;
    size_t size = sizeof present;
    return !sysctlbyname(name, &present, &size, NULL, 0) && present;
}
static inline bool has_dotprod(void) { return has_feature("hw.optional.arm.FEAT_DotProd"); }
static inline bool has_i8mm(void) { return has_feature("hw.optional.arm.FEAT_I8MM"); }
static inline bool has_bf16(void) { return has_feature("hw.optional.arm.FEAT_BF16"); }
#elif defined(__linux__)
#include <sys/auxv.h>
/* The bits are the kernel's, which older headers lack. */
static inline bool has_dotprod(void) { return getauxval(AT_HWCAP) >> 20 & 1; }
static inline bool has_i8mm(void) { return getauxval(AT_HWCAP2) >> 13 & 1; }
static inline bool has_bf16(void) { return getauxval(AT_HWCAP2) >> 14 & 1; }
#else
static inline bool has_dotprod(void) { return false; }
static inline bool has_i8mm(void) { return false; }
static inline bool has_bf16(void) { return false; }
#endif

INLINE Floats load_floats(const float *from, int64_t count) {
    Floats values = {0};
    copy_lanes(&values, from, count, 4);
    return values;
}

INLINE Floats load_bfloat16(const uint16_t *from, int64_t count) {
    uint16x4_t halves = {0};
    copy_lanes(&halves, from, count, 2);
    return (Floats)vshll_n_u16(halves, 16);
}

INLINE void store_floats(float *to, Floats values, int64_t count) { copy_lanes(to, &values, count, 4); }

/* One product by a scalar word. It is volatile so that GCC does not move all of a tile's loads ahead of it. */
#define BY_WORD(instruction, sum, a, b) __asm__ volatile(instruction : "+w"(sum) : "w"(b), "w"(((Floats)a)[0]))

INLINE Words float_dot(Words sum, Words a, Words b) {
    BY_WORD("fmla %0.4s, %1.4s, %2.s[0]", sum, a, b);
    return sum;
}

INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats square_root(Floats x) { return vsqrtq_f32(x); }
INLINE Floats reciprocal(Floats x) { return 1.0f / x; }

INLINE Floats exp2_of_negative(Floats x) { return exp2_in_range(maximum(splat(-127), x), USUAL_FORMAT == FLOAT32); }
INLINE Floats exp2_of(Floats x) { return exp2_of_negative(vminq_f32(splat(128), x)); }
