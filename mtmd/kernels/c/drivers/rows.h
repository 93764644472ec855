/* Rows of inputs or weights, made ready for a linear layer's product. */
#pragma once

#include "quantise.h"

#ifdef HAS_BFLOAT16
#define FLOAT_FORMAT BFLOAT16
#else
#define FLOAT_FORMAT FLOAT32
#endif

/* Calls a function with a linear layer's format as a constant, which gives each format a loop of its own. */
#define WITH_FORMAT(format, function, ...)                                         \
    (INT8_FORMAT == INT8 && format == INT8      ? function(__VA_ARGS__, INT8)  \
     : USUAL_FORMAT == INT16 && format == INT16 ? function(__VA_ARGS__, INT16) \
                                                : function(__VA_ARGS__, FLOAT_FORMAT))

enum { LONG_ROTATION = 256, SHORT_ROTATION = 4 * LINE };

/* A prepared row's end is padded with zeros. */
static inline int64_t row_lines(int64_t inputs, Format format) { return parts_of(inputs, LINE * per_word(format)); }

INLINE void load_row(Matrix x, int64_t row, Floats *values, int64_t count) {
    for (int64_t i = 0; i < count; i++) {
        int64_t at = row * x.cols + i * LANES, left = x.cols - i * LANES;
        __builtin_prefetch((char *)x.data + at * (x.bfloat16 ? 2 : 4) + 4096);
        values[i] = x.bfloat16 ? load_bfloat16((uint16_t *)x.data + at, left) : load_floats((float *)x.data + at, left);
    }
}

INLINE Floats sum_of_squares(const Floats *values, int64_t count) {
    Floats even = splat(0), odd = splat(0);
    for (int64_t i = 0; i + 1 < count; i += 2) even += values[i] * values[i], odd += values[i + 1] * values[i + 1];
    if (count % 2) even += values[count - 1] * values[count - 1];
    return sums_across(even + odd, LANES);
}

INLINE void normalise(Floats *values, int64_t width, Norm norm) {
    int64_t count = parts_of(width, LANES);
    if (norm.centred) {
        Floats sum = splat(0);
        for (int64_t i = 0; i < count; i++) sum += values[i];
        Floats mean = sums_across(sum, LANES) / (float)width;
        for (int64_t i = 0; i < count; i++) values[i] -= mean;
        values[count - 1] = choose(lane_numbers() <= (int32_t)((width - 1) % LANES), values[count - 1], splat(0));
    }
    Floats scale = 1.0f / square_root(sum_of_squares(values, count) / (float)width + norm.eps);
    for (int64_t i = 0; i < count; i++) {
        values[i] *= scale * load_floats(norm.weight + i * LANES, width - i * LANES);
        if (norm.bias) values[i] += load_floats(norm.bias + i * LANES, width - i * LANES);
    }
}

/* An orthogonal rotation of `size` values. It spreads an outlier over its neighbours, and leaves the product
 * as it was when both sides get it. */
INLINE void hadamard(Floats *values, int size) {
    UNROLLED for (int i = 0; i < size / LANES; i++) {
        Floats x = values[i] * (1 / sqrtf(size));
        UNROLLED for (int step = 0; step < __builtin_ctz(LANES); step++)
            x = x * floats_of(1 - 2 * (lane_numbers() >> step & 1)) + partners(x, 1 << step);
        values[i] = x;
    }
    UNROLLED for (int step = 0; step < __builtin_ctz(size / LANES); step++)
        UNROLLED for (int pair = 0; pair < size / LANES / 2; pair++) {
            int low = pair + (pair >> step << step), high = low + (1 << step);
            Floats a = values[low], b = values[high];
            values[low] = a + b, values[high] = a - b;
        }
}

/* Rotates a row, and returns what must not pass INT8_PEAK in it. */
INLINE Floats rotate_for_int8(Floats *values, int64_t count, Side side) {
    int64_t i = 0;
    for (; i + LONG_ROTATION / LANES <= count; i += LONG_ROTATION / LANES) hadamard(values + i, LONG_ROTATION);
    for (; i < count; i += SHORT_ROTATION / LANES) hadamard(values + i, SHORT_ROTATION);
    Floats extent = splat(0);
    for (i = 0; i < count; i += 4) extent = maximum(extent, int8_extent(values + i, side));
#if NARROW_SUMS
    Floats squares = splat(0);
    for (i = 0; i < count; i += 2)
        squares = maximum(squares, sums_across(values[i] * values[i] + values[i + 1] * values[i + 1], RUN));
    extent = maximum(extent, square_root(squares) * (INT8_PEAK / (side == ROW ? ROW_RUN_NORM : COLUMN_RUN_NORM)));
#endif
    return splat(largest_lane(extent));
}

INLINE float narrow_row(Floats *values, int64_t count, Side side, Line *to, int64_t stride, Format format) {
    Floats unit = splat(1), extent = format == INT8 ? rotate_for_int8(values, count, side) : splat(0);
    if (is_integer(format)) unit = unit_of(extent, sum_of_squares(values, count), format);
    Floats gain = 1.0f / unit;
    Words raised = side == ROW ? raising(format) : splat_word(0);
    for (size_t i = 0; i < (size_t)count / per_word(format); i++)
        to[i / (LINE / LANES) * stride].vectors[i % (LINE / LANES)] =
            words_of(values + i * per_word(format), gain, format) ^ raised;
    return unit[0];
}

/* Normalises and narrows a row, and writes its lines `stride` apart. Returns the value of the integer 1. */
KERNEL float prepare_row(Matrix x, int64_t row, Norm norm, Format format, Side side, Line *to, int64_t stride) {
    int64_t count = row_lines(x.cols, format) * per_word(format) * (LINE / LANES);
    Floats values[count];
    load_row(x, row, values, count);
    if (norm.weight) normalise(values, x.cols, norm);
    return WITH_FORMAT(format, narrow_row, values, count, side, to, stride);
}
