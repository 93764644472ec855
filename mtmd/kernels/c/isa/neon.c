/* Any 64-bit ARM, such as a Raspberry Pi 4. Nothing here multiplies faster than float32. */
#ifdef __aarch64__
#define NAME neon
#define TARGET
#define USUAL_FORMAT FLOAT32
#define INT8_FORMAT FLOAT32

#include "neon.h"
#include "../drivers/tile.h"

static bool supported(void) { return true; }

INLINE Words dot(Words sum, Words a, Words b, Format format) { return float_dot(sum, a, b); }

#include "../drivers/drivers.h"
#endif
