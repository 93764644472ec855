/* AVX-512 with VNNI: Cascade Lake, Ice Lake and Tiger Lake. */
#ifdef __x86_64__
#define NAME avx512_vnni
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma")))
#define USUAL_FORMAT INT16
#define INT8_FORMAT INT8

#include "zmm.h"
#include "../drivers/tile.h"

static bool supported(void) { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

INLINE Words dot(Words sum, Words a, Words b, Format format) {
    if (format == FLOAT32) return float_dot(sum, a, b);
    if (format == INT8)
        __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    else
        __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

#include "../drivers/drivers.h"
#endif
