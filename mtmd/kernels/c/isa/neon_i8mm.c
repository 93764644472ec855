/* ARM with matrix products in int8 and bfloat16: Graviton 3, Grace, Snapdragon X and Apple's M2, and later. */
#ifdef __aarch64__
#define NAME neon_i8mm
#ifdef __clang__
#define TARGET __attribute__((target("dotprod,i8mm,bf16")))
#else
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod+i8mm+bf16")))
#endif
#define USUAL_FORMAT BFLOAT16
#define INT8_FORMAT INT8
#define HAS_BFLOAT16
#define OWN_LINE_PRODUCT

#include "neon.h"
#include "../drivers/tile.h"

static bool supported(void) { return has_dotprod() && has_i8mm() && has_bf16(); }

INLINE Words dot(Words sum, Words a, Words b, Format format) {
    if (format == INT8)
        BY_WORD("sdot %0.4s, %1.16b, %2.4b[0]", sum, a, b);
    else
        BY_WORD("bfdot %0.4s, %1.8h, %2.2h[0]", sum, a, b);
    return sum;
}

/* Two words of two rows against two words of two columns. The sums are a 2 x 2 block, row by row. */
INLINE Words matrix_dot(Words sums, Words rows, Words columns, Format format) {
    if (format == INT8)
        __asm__ volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(rows), "w"(columns));
    else
        __asm__ volatile("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(rows), "w"(columns));
    return sums;
}

INLINE void arrange_line(Columns *weights, Columns start, Format format) {
    for (int word = 0; word < LINE; word += 2)
        for (int v = 0; v < TILE_VECTORS; v++) {
            Words even = weights[word][v], odd = weights[word + 1][v];
            weights[word][v] = vzip1q_s32(even, odd), weights[word + 1][v] = vzip2q_s32(even, odd);
        }
}

/* For rows r and r + 1, sums[r] has a vector's first two columns, and sums[r + 1] its last two. */
INLINE void multiply_line(Tile sums, int height, const Line *rows, const Columns *weights, Format format) {
    _Pragma("GCC unroll 1") for (int word = 0; word < LINE; word += 2) {
        Words a[TILE_ROWS / 2];
        UNROLLED for (int r = 0; r < height; r += 2)
            a[r / 2] = vcombine_s32(vld1_s32(rows[r].words + word), vld1_s32(rows[r + (r + 1 < height)].words + word));
        UNROLLED for (int half = 0; half < 2; half++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                Words b = weights[word + half][v];
                UNROLLED for (int r = 0; r < height; r += 2)
                    sums[r + half][v] = matrix_dot(sums[r + half][v], a[r / 2], b, format);
            }
    }
}

INLINE void finish_tile(Tile sums, Format format) {
    UNROLLED for (int r = 0; r < TILE_ROWS; r += 2)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            int64x2_t left = (int64x2_t)sums[r][v], right = (int64x2_t)sums[r + 1][v];
            sums[r][v] = (Words)vzip1q_s64(left, right), sums[r + 1][v] = (Words)vzip2q_s64(left, right);
        }
}

INLINE uint16x4_t rounded(Floats values) {
    uint16x4_t halves;
    __asm__("bfcvtn %0.4h, %1.4s" : "=w"(halves) : "w"(values));
    return halves;
}

INLINE void store_bfloat16(uint16_t *to, Floats values, int64_t count) {
    uint16x4_t halves = rounded(values);
    copy_lanes(to, &halves, count, 2);
}

/* Words of two bfloat16 values: rounded here, and cut below. */
INLINE Words bfloat16_pairs(Floats even, Floats odd) {
    return (Words)(vmovl_u16(rounded(even)) | vshll_n_u16(rounded(odd), 16));
}
INLINE Words upper_halves(Floats even, Floats odd) { return (Words)vtrn2q_u16((uint16x8_t)even, (uint16x8_t)odd); }

#include "../drivers/drivers.h"
#endif
