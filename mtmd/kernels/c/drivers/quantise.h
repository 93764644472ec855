/* Floats as the words of a product, scaled so that no integer sum can overflow or saturate. */
#pragma once

#include "tile.h"

/* A tile's rows are broadcast, and are the unsigned side of an int8 product. Its columns lie along the lanes. */
typedef enum { ROW, COLUMN } Side;

/* In int16, each side has this L2 norm. By Cauchy-Schwarz no sum then passes 2 ** 31, whatever its outliers. */
#define INT16_NORM 32000.0f
#define INT8_PEAK 127.0f

/* A word in each lane, from that lane of one, two or four vectors. Integers are scaled by `gain` first. */
INLINE Words words_of(const Floats *values, Floats gain, Format format) {
    if (format == FLOAT32) return (Words)values[0];
#ifdef HAS_BFLOAT16
    if (format == BFLOAT16) return bfloat16_pairs(values[0], values[1]);
#endif
    int bits = 32 / per_word(format);
    Bits word = {0};
    UNROLLED for (int i = 0; i < per_word(format); i++)
        word |= ((Bits)(values[i] * gain + ROUNDER) & ((1u << bits) - 1)) << bits * i;
    return (Words)word;
}

/* What must not pass INT8_PEAK in a word. `vpmaddubsw` saturates unless two signed neighbours add up to at most
 * 128, which costs about half a bit where 7-bit weights would cost one. */
INLINE Floats int8_extent(const Floats values[4], Side side) {
    Floats extent = maximum(maximum(absolute(values[0]), absolute(values[1])),
                            maximum(absolute(values[2]), absolute(values[3])));
    if (!NARROW_SUMS || side == ROW) return extent;
    return maximum(extent, maximum(absolute(values[0] + values[1]), absolute(values[2] + values[3])));
}

INLINE float largest_lane(Floats x) {
    UNROLLED for (int step = 0; step < __builtin_ctz(LANES); step++) x = maximum(x, partners(x, 1 << step));
    return x[0];
}

/* The value of the integer 1, given the extent or the sum of squares. The squares also carry a NaN or an
 * infinity into it, which a maximum might drop. The least unit keeps squares that underflow harmless. */
INLINE Floats unit_of(Floats extent, Floats squares, Format format) {
    Floats unit = format == INT16 ? square_root(squares) * (1 / INT16_NORM) : extent * (1 / INT8_PEAK);
    return maximum(unit, splat(1e-19f)) + 0 * squares;
}
