/* AVX-512 without VNNI: Skylake's Xeons. */
#ifdef __x86_64__
#define NAME avx512
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
#define USUAL_FORMAT INT16
#define INT8_FORMAT INT8

#include "zmm.h"
#include "madd.h"

static bool supported(void) { return has_avx512(); }

#include "../drivers/drivers.h"
#endif
