/* AVX-512 with bfloat16 and VNNI: AMD from Zen 4 on, and Xeons from Cooper Lake on. */
#ifdef __x86_64__
#define NAME avx512_bf16
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni,fma")))
#define USUAL_FORMAT BFLOAT16
#define INT8_FORMAT INT8
#define HAS_BFLOAT16

#include "zmm.h"
#include "../drivers/tile.h"

static bool supported(void) {
    return has_avx512() && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bf16");
}

INLINE Words dot(Words sum, Words a, Words b, Format format) {
    if (format == INT8)
        __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    else
        __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE void store_bfloat16(uint16_t *to, Floats values, int64_t count) {
    _mm256_mask_storeu_epi16(to, first_lanes(count), (__m256i)_mm512_cvtneps_pbh(values));
}

/* Words of two bfloat16 values: rounded here, and cut below. */
INLINE Words bfloat16_pairs(Floats even, Floats odd) {
    Words sources = lane_numbers() | (lane_numbers() + LANES) << 16;
    return (Words)_mm512_permutexvar_epi16((__m512i)sources, (__m512i)_mm512_cvtne2ps_pbh(odd, even));
}

INLINE Words upper_halves(Floats even, Floats odd) {
    return (Words)_mm512_mask_blend_epi16(0xaaaaaaaa, _mm512_srli_epi32((__m512i)even, 16), (__m512i)odd);
}

#include "../drivers/drivers.h"
#endif
