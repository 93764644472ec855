/* The register tile that every product is made of. An instruction set defines its size, and `dot`. */
#pragma once

#include "vector.h"

#ifndef NARROW_SUMS
#define NARROW_SUMS 0 /* see madd.h */
#endif

enum { PANEL = TILE_VECTORS * LANES, LINE = 16 }; /* a tile's columns; the words in a cache line */

typedef Words Columns[TILE_VECTORS];
typedef Columns Tile[TILE_ROWS];
typedef union {
    int32_t words[LINE];
    Words vectors[LINE / LANES];
} Line;

/* Adds to each lane the dot product of its word in `a` and in `b`. It is assembly in every set, since compilers
 * spill a tile of intrinsics. On x86, the bytes of `a` are unsigned. On ARM, `a` is one word in every lane. */
INLINE Words dot(Words sum, Words a, Words b, Format format);

#if NARROW_SUMS
INLINE void int16_dot_twice(Words sums[2], Words a, const Words b[2]);
#endif

static inline bool is_integer(Format format) { return format == INT16 || format == INT8; }
static inline int per_word(Format format) { return format == FLOAT32 ? 1 : format == INT8 ? 4 : 2; }

/* Signed bytes are raised by 128 where `dot` wants them unsigned. A sum that starts at minus the dot product
 * with this word takes that off again. */
INLINE Words raising(Format format) { return splat_word(format == INT8 && UNSIGNED_BYTES ? 0x80808080 : 0); }

/* One word of each row against one word of the columns. `swapped` says that the columns are the unsigned side. */
INLINE void tile_step(Tile sums, int rows, const int32_t *words, int64_t row_stride, const Columns columns,
                      Format format, bool swapped) {
    Columns b;
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) b[v] = columns[v];
    UNROLLED for (int r = 0; r < rows; r++) {
        Words a = splat_word(words[r * row_stride]);
#if NARROW_SUMS
        if (format == INT16) {
            UNROLLED for (int v = 0; v < TILE_VECTORS; v += 2) int16_dot_twice(sums[r] + v, a, b + v);
            continue;
        }
#endif
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            sums[r][v] = swapped ? dot(sums[r][v], b[v], a, format) : dot(sums[r][v], a, b[v], format);
    }
}

/* Calls a function with a tile's height as a constant, which gives each height a loop of its own. */
#define WITH_HEIGHT(height, function, ...)    \
    (height == 1   ? function(__VA_ARGS__, 1) \
     : height == 2 ? function(__VA_ARGS__, 2) \
     : height == 3 ? function(__VA_ARGS__, 3) \
     : height == 4 ? function(__VA_ARGS__, 4) \
     : height == 5 ? function(__VA_ARGS__, 5) \
                   : function(__VA_ARGS__, TILE_ROWS))
_Static_assert(TILE_ROWS == 6, "WITH_HEIGHT lists the heights");

INLINE void multiply_line_by_words(Tile sums, int height, const Line *rows, const Columns *weights, Format format) {
    _Pragma("GCC unroll 4") for (int word = 0; word < LINE; word++)
        tile_step(sums, height, (const int32_t *)rows + word, LINE, weights[word], format, false);
}

/* Linear layers go a line of words at a time, and a set with a faster way defines these three itself. */
#ifndef OWN_LINE_PRODUCT

/* Runs at load on each line of a panel. It may reorder the weights, and change where the sums start. */
INLINE void arrange_line(Columns *weights, Columns start, Format format) {
    for (int word = 0; word < LINE && format == INT8 && UNSIGNED_BYTES; word++)
        for (int v = 0; v < TILE_VECTORS; v++) start[v] -= dot(splat_word(0), raising(INT8), weights[word][v], INT8);
}

INLINE void multiply_line(Tile sums, int height, const Line *rows, const Columns *weights, Format format) {
    multiply_line_by_words(sums, height, rows, weights, format);
}

/* Puts the sums in the order of rows and columns. */
INLINE void finish_tile(Tile sums, Format format) {}

#endif
