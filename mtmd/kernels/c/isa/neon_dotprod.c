/* ARM with dot products: Graviton 2, Ampere Altra, a Raspberry Pi 5 and Apple's M1. */
#ifdef __aarch64__
#define NAME neon_dotprod
#ifdef __clang__
#define TARGET __attribute__((target("dotprod")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#define USUAL_FORMAT FLOAT32
#define INT8_FORMAT INT8

#include "neon.h"
#include "../drivers/tile.h"

static bool supported(void) { return has_dotprod(); }

INLINE Words dot(Words sum, Words a, Words b, Format format) {
    if (format != INT8) return float_dot(sum, a, b);
    BY_WORD("sdot %0.4s, %1.16b, %2.4b[0]", sum, a, b);
    return sum;
}

#include "../drivers/drivers.h"
#endif
