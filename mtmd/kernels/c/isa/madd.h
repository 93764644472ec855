/* Integer products on x86 without VNNI, at either width.
 *
 * `vpmaddubsw` gives 16-bit sums, and widening each would make int8 little faster than int16. So a linear layer
 * adds up a run of 8 words in 16 bits first. Such a sum has 16 products, and it fits, by Cauchy-Schwarz, since
 * rows.h limits the L2 norm of the 16 numbers on each side. On the way it may wrap around, which does no harm. */
#pragma once

#define NARROW_SUMS 1
#define OWN_LINE_PRODUCT
enum { RUN = 8 };
#define ROW_RUN_NORM 206.0f /* rounding adds at most 2 to each, and 208 * 157 < 2 ** 15 */
#define COLUMN_RUN_NORM 155.0f

#include "../drivers/tile.h"

static const int32_t ONES[LANES] __attribute__((aligned(64))) = {EACH_LANE(SAME, 0x00010001)};

INLINE Words dot(Words sum, Words a, Words b, Format format) {
    if (format == FLOAT32) return float_dot(sum, a, b);
    Words pairs;
    __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
            : "+v"(sum), "=&v"(pairs) : "v"(a), "v"(b), "m"(*(const Words *)ONES));
    return sum;
}

/* int16 goes two columns at a time, since AMD's cores are faster with both products ahead of both sums. */
INLINE void int16_dot_twice(Words sums[2], Words a, const Words b[2]) {
    Words first, second;
    __asm__("vpmaddwd %5, %4, %2; vpmaddwd %6, %4, %3; vpaddd %2, %0, %0; vpaddd %3, %1, %1"
            : "+v"(sums[0]), "+v"(sums[1]), "=&v"(first), "=v"(second) : "v"(a), "v"(b[0]), "v"(b[1]));
}

INLINE Words narrow_dot(Words sum, Words a, Words b) {
    Words pairs;
    __asm__ volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(a), "v"(b));
    return sum;
}

/* Each run's sums start at what takes the raising off. Those starts follow the line's weights. */
INLINE void arrange_line(Columns *weights, Columns start, Format format) {
    typedef uint16_t Halves __attribute__((vector_size(4 * LANES)));
    for (int run = 0; run < LINE / RUN && format == INT8; run++)
        for (int v = 0; v < TILE_VECTORS; v++) {
            Words raised = splat_word(0);
            for (int i = 0; i < RUN; i++) raised = narrow_dot(raised, raising(INT8), weights[run * RUN + i][v]);
            weights[LINE + run][v] = (Words) - (Halves)raised;
        }
}

INLINE void multiply_line(Tile sums, int height, const Line *rows, const Columns *weights, Format format) {
    if (format != INT8) return multiply_line_by_words(sums, height, rows, weights, format);
    for (int run = 0; run < LINE / RUN; run++) {
        Tile narrow;
        UNROLLED for (int word = 0; word < RUN; word++) {
            Columns b;
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) b[v] = weights[run * RUN + word][v];
            UNROLLED for (int r = 0; r < height; r++) {
                Words a = splat_word(rows[r].words[run * RUN + word]);
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                    narrow[r][v] = narrow_dot(word ? narrow[r][v] : weights[LINE + run][v], a, b[v]);
            }
        }
        UNROLLED for (int r = 0; r < height; r++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                __asm__ volatile("vpmaddwd %2, %1, %1; vpaddd %0, %1, %1; vmovaps %1, %0"
                                 : "+m"(sums[r][v]), "+&v"(narrow[r][v]) : "v"(*(const Words *)ONES));
    }
}

INLINE void finish_tile(Tile sums, Format format) {}
