/* AVX2 with VNNI: Intel's laptops and desktops from Alder Lake on. */
#ifdef __x86_64__
#define NAME avx_vnni
#define TARGET __attribute__((target("avx2,fma")))
#define USUAL_FORMAT INT16
#define INT8_FORMAT INT8

#include <cpuid.h>

#include "ymm.h"
#include "../drivers/tile.h"

/* GNU's assembler knows these instructions from 2.36 on. With an older one, as in RHEL 9, the set is left out. */
#ifdef __clang__
#define IF_KNOWN(instruction) instruction
#else
#define IF_KNOWN(instruction) ".if .gasversion. >= 23600; " instruction "; .endif"
#endif

static bool supported(void) {
    unsigned assembled = 0, eax, ebx, ecx, edx; /* older compilers' __builtin_cpu_supports does not know it */
    __asm__(IF_KNOWN("movl $1, %0") : "+r"(assembled));
    return assembled && has_avx2() && __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && eax >= 1 &&
           __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 4 & 1;
}

INLINE Words dot(Words sum, Words a, Words b, Format format) {
    if (format == FLOAT32) return float_dot(sum, a, b);
    if (format == INT8)
        __asm__(IF_KNOWN("%{vex%} vpdpbusd %2, %1, %0") : "+x"(sum) : "x"(a), "x"(b));
    else
        __asm__(IF_KNOWN("%{vex%} vpdpwssd %2, %1, %0") : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

#include "../drivers/drivers.h"
#endif
