/* Queries, keys and values, made ready for attention's products: gathered along the order, rotated by RoPE,
 * and narrowed. In the integer formats each has a unit of its own, so one token's outliers harm no other. */
#pragma once

#include "quantise.h"

enum { KEY_TILE = 72 }; /* fits the L1 cache, and is half the band of 16 queries with a window of 64 */

enum { INT16_WEIGHT_PEAK = 8191, INT16_VALUE_PEAK = 3600 }; /* of the softmax's weights, and of the values */
_Static_assert((int64_t)KEY_TILE * INT16_WEIGHT_PEAK * INT16_VALUE_PEAK <= INT32_MAX, "a tile's sum must fit");

static inline float weight_peak(Format format) { return format == INT16 ? INT16_WEIGHT_PEAK : INT8_PEAK; }
static inline float value_peak(Format format) { return format == INT16 ? INT16_VALUE_PEAK : INT8_PEAK; }

#ifdef HAS_BFLOAT16
typedef uint16_t Number; /* of `qkv` and `out` */
#define load_numbers load_bfloat16
#define store_numbers store_bfloat16
#else
typedef float Number;
#define load_numbers load_floats
#define store_numbers store_floats
#endif

typedef struct {
    float key, log2_value, inverse_value;
} Units;

/* One key/value head's memory, by place along the order. */
typedef struct {
    int32_t *keys;   /* [place][word] */
    int32_t *values; /* [word of neighbouring places][head size] */
    Units *units;    /* [place] */
} KeyValues;

static Format attention_format(const Attention *a) { return a->int8 ? INT8_FORMAT : USUAL_FORMAT; }

/* A tile's end is rounded up to a word, and it may read a strip's worth of keys past that. */
static int64_t padded_places(const Attention *a) { return rounded_up(a->patches + 4 + TILE_ROWS, LINE); }
static int64_t plane_words(const Attention *a) {
    return padded_places(a) * a->head_size / per_word(attention_format(a));
}

static size_t key_value_bytes(const Attention *a) {
    return 2 * plane_words(a) * sizeof(int32_t) + padded_places(a) * sizeof(Units);
}

static KeyValues key_values_at(const Attention *a, void *scratch, int64_t kv_head) {
    int32_t *keys = (int32_t *)((char *)scratch + kv_head * key_value_bytes(a));
    return (KeyValues){keys, keys + plane_words(a), (Units *)(keys + 2 * plane_words(a))};
}

static const Number *head_at(const Attention *a, int64_t place, int64_t head) {
    return (const Number *)a->qkv + (a->order[place] * (a->heads + 2 * a->kv_heads) + head) * a->head_size;
}

/* `to` has room for a vector past the head's end. */
INLINE void apply_rope(const Attention *a, int64_t place, int64_t head, float *to) {
    const Number *from = head_at(a, place, head);
    int64_t half = a->head_size / 2, angles = a->order[place] * half;
    /* Backwards, so that the second half's start overwrites the zeros that follow the first. */
    for (int64_t i = (half - 1) / LANES * LANES; i >= 0; i -= LANES) {
        Floats x = load_numbers(from + i, half - i), y = load_numbers(from + half + i, half - i);
        Floats cos = a->cos ? load_floats(a->cos + angles + i, half - i) : splat(1);
        Floats sin = a->cos ? load_floats(a->sin + angles + i, half - i) : splat(0);
        store_floats(to + i, x * cos - y * sin, LANES);
        store_floats(to + half + i, y * cos + x * sin, LANES);
    }
}

/* Hadamard rotations of the longest power of two at each end of a head. They leave the logits as they are, and
 * spread a channel that is large in every token, such as one with a bias, which would take up int8's range. */
INLINE void spread_channels(Floats *columns, int64_t size) {
    int64_t span = 1 << (31 - __builtin_clz(size));
    for (Floats *x = columns; x <= columns + size - span; x += larger(1, size - span))
        for (int64_t distance = 1; distance < span; distance *= 2)
            for (int64_t i = 0; i < span; i = (i + distance + 1) & ~distance) {
                Floats a = x[i] * 0.70710678f, b = x[i + distance] * 0.70710678f;
                x[i] = a + b, x[i + distance] = a - b;
            }
}

/* Narrows a head of the places from `place` on, one to a lane, with `last` in place of any that follow it.
 * The words go `stride` vectors apart. Returns each lane's unit. */
INLINE Floats narrow_heads(const Attention *a, int64_t place, int64_t last, int64_t head, Format format, Side side,
                           Words *to, int stride) {
    int64_t size = a->head_size;
    float rows[LANES][MOST_HEAD_SIZE + LANES];
    Floats columns[MOST_HEAD_SIZE], unit = splat(1), extent = splat(0), squares = splat(0);
    for (int lane = 0; lane < LANES; lane++) apply_rope(a, smaller(place + lane, last), head, rows[lane]);
    for (int64_t d = 0; d < size; d += LANES) {
        UNROLLED for (int lane = 0; lane < LANES; lane++) columns[d + lane] = load_floats(rows[lane] + d, size - d);
        transpose(columns + d);
    }
    if (format == INT8) spread_channels(columns, size);
    if (is_integer(format)) {
        for (const Floats *x = columns; x < columns + size; x += 4) {
            squares += x[0] * x[0] + x[1] * x[1] + (x[2] * x[2] + x[3] * x[3]);
            if (format == INT8) extent = maximum(extent, int8_extent(x, side));
        }
        unit = unit_of(extent, squares, format);
    }
    Floats gain = 1.0f / unit;
    for (int64_t word = 0; word < size / per_word(format); word++)
        to[word * stride] = words_of(columns + word * per_word(format), gain, format);
    return unit;
}

INLINE void gather_keys(const Attention *a, KeyValues memory, int64_t place, int64_t head, Format format) {
    int64_t words = a->head_size / per_word(format);
    Floats block[MOST_HEAD_SIZE];
    __builtin_memset(block + words, 0, -words % (size_t)LANES * sizeof(Floats));
    Floats units = narrow_heads(a, place, a->patches - 1, head, format, ROW, (Words *)block, 1);
    for (int64_t word = 0; word < words; word += LANES) {
        transpose(block + word);
        for (int lane = 0; lane < LANES; lane++)
            store_floats((float *)memory.keys + (place + lane) * words + word,
                         (Floats)((Words)block[word + lane] ^ raising(format)), words - word);
    }
    for (int lane = 0; lane < LANES && is_integer(format); lane++) memory.units[place + lane].key = units[lane];
}

INLINE float value_gain(const Number *value, int64_t size, Units *units, Format format) {
    Floats peak = splat(1e-12f), poison = splat(0);
    for (int64_t d = 0; d < size; d += LANES) {
        Floats x = load_numbers(value + d, size - d);
        peak = maximum(peak, absolute(x)), poison += 0 * x;
    }
    float unit = largest_lane(peak) / value_peak(format) + sums_across(poison, LANES)[0];
    units->log2_value = log2f(unit);
    return units->inverse_value = 1 / unit;
}

/* The values of the places that share a word. */
INLINE void gather_values(const Attention *a, KeyValues memory, int64_t place, int64_t head, Format format) {
    int64_t size = a->head_size;
    const Number *from[4];
    float gains[4];
    UNROLLED for (int i = 0; i < per_word(format); i++) {
        from[i] = head_at(a, smaller(place + i, a->patches - 1), head);
        gains[i] = is_integer(format) ? value_gain(from[i], size, &memory.units[place + i], format) : 1;
    }
    for (int64_t d = 0; d < size; d += LANES) {
        Floats values[4];
        UNROLLED for (int i = 0; i < per_word(format); i++) values[i] = load_numbers(from[i] + d, size - d) * gains[i];
        store_floats((float *)memory.values + place / per_word(format) * size + d,
                     (Floats)words_of(values, splat(1), format), size - d);
    }
}

/* Every key and value of a vector's worth of places. */
INLINE void gather(const Attention *a, void *scratch, int64_t place, Format format) {
    for (int64_t kv_head = 0; kv_head < a->kv_heads; kv_head++) {
        KeyValues memory = key_values_at(a, scratch, kv_head);
        int64_t key = a->heads + kv_head, value = key + a->kv_heads;
        for (int64_t ahead = place + LANES; ahead < smaller(place + 2 * LANES, a->patches); ahead++) {
            prefetch(head_at(a, ahead, key), a->head_size * sizeof(Number));
            prefetch(head_at(a, ahead, value), a->head_size * sizeof(Number));
        }
        gather_keys(a, memory, place, key, format);
        for (int i = 0; i < LANES; i += per_word(format)) gather_values(a, memory, place + i, value, format);
    }
}
