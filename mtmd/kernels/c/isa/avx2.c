/* AVX2: Intel from Haswell on, and AMD up to Zen 3. */
#ifdef __x86_64__
#define NAME avx2
#define TARGET __attribute__((target("avx2,fma")))
#define USUAL_FORMAT INT16
#define INT8_FORMAT INT8

#include "ymm.h"
#include "madd.h"

static bool supported(void) { return has_avx2(); }

#include "../drivers/drivers.h"
#endif
