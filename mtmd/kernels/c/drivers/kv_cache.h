/* A decoder's keys and values, in pages that attention multiplies as they lie.
 *
 * The cache is [page][block][key/value head], and a sequence's block table lists its pages. A page must hold zeros
 * or earlier tokens. In int16 each key and each value has a unit of its own, as in heads.h. */
#pragma once

#include "heads.h"
#include "rows.h"

enum { PER_WORD = USUAL_FORMAT == FLOAT32 ? 1 : 2, PAGE_WORDS = PAGE / PER_WORD };
enum { HEAD_VECTORS = MOST_HEAD_SIZE / LANES };
_Static_assert((int)PAGE <= KEY_TILE && PAGE % PANEL == 0, "a page's sum must fit, and its keys fill panels");

typedef struct {
    float key_unit[PAGE], log2_value[PAGE], inverse_value[PAGE];
    Columns words[]; /* [panel of tokens][word of a key], and then [panel of a value][word of tokens] */
} Page;

/* One block's attention in one step. */
typedef struct {
    const Decoder *decoder;
    const Step *step;
    int64_t block;
    Matrix qkv, out;
} Causal;

static inline int64_t padded_size(const Decoder *d) { return rounded_up(d->head_size, PANEL); }
static inline int64_t plane_length(const Decoder *d) { return padded_size(d) / PANEL * PAGE_WORDS; }
static inline size_t page_bytes(const Decoder *d) { return sizeof(Page) + 2 * plane_length(d) * sizeof(Columns); }
static size_t cache_bytes(const Decoder *d) { return d->blocks * d->kv_heads * page_bytes(d); }

static inline Page *page_at(const Causal *c, const Span *span, int64_t place, int64_t kv_head) {
    const Decoder *d = c->decoder;
    return (Page *)(c->step->pages + span->block_table[place / PAGE] * cache_bytes(d) +
                    (c->block * d->kv_heads + kv_head) * page_bytes(d));
}

INLINE void load_head(const Causal *c, int64_t row, int64_t head, Floats *to) {
    int64_t size = c->decoder->head_size;
    load_row((Matrix){c->qkv.data, 0, size}, row * (c->qkv.cols / size) + head, to, padded_size(c->decoder) / LANES);
}

/* A query or a key as words, after its norm and RoPE. Returns the value of the integer 1. */
KERNEL float narrow_head(const Causal *c, int64_t row, int64_t head, Line *to) {
    const Decoder *d = c->decoder;
    int64_t half = d->head_size / 2, norm = 2 * c->block + (head >= d->heads);
    Floats values[HEAD_VECTORS];
    load_head(c, row, head, values);
    if (d->qk_norms) normalise(values, d->head_size, (Norm){d->qk_norms + norm * d->head_size, NULL, d->eps});
    const float *cos = c->step->cos + row * half, *sin = c->step->sin + row * half;
    for (float *x = (float *)values, *y = x + half, *end = y; x < end; x++, y++, cos++, sin++) {
        float first = *x;
        *x = first * *cos - *y * *sin, *y = *y * *cos + first * *sin;
    }
    return narrow_row(values, padded_size(d) / LANES, ROW, to, 1, USUAL_FORMAT);
}

INLINE void store_key(const Causal *c, int64_t row, int64_t kv_head, Page *page, int64_t slot) {
    Line key[MOST_HEAD_SIZE / LINE];
    page->key_unit[slot] = narrow_head(c, row, c->decoder->heads + kv_head, key);
    int64_t words = padded_size(c->decoder) / PER_WORD;
    int32_t *to = (int32_t *)(page->words + slot / PANEL * words) + slot % PANEL;
    for (int64_t word = 0; word < words; word++) to[word * PANEL] = ((int32_t *)key)[word];
}

/* A word holds two tokens that are a vector apart, as `words_of` pairs the softmax's weights. */
INLINE void store_value(const Causal *c, int64_t row, int64_t kv_head, Page *page, int64_t slot) {
    const Decoder *d = c->decoder;
    Floats values[HEAD_VECTORS], peak = splat(1e-12f), poison = splat(0);
    int64_t count = padded_size(d) / LANES, word = slot / (PER_WORD * LANES) * LANES + slot % LANES;
    load_head(c, row, d->heads + d->kv_heads + kv_head, values);
    for (int64_t i = 0; i < count; i++) peak = maximum(peak, absolute(values[i])), poison += 0 * values[i];
    /* A NaN moves to the key. There a mask hides it, and no weight of zero would. */
    page->key_unit[slot] += sums_across(poison, LANES)[0];
    bool sound = !isnan(page->key_unit[slot]);
    float unit = is_integer(USUAL_FORMAT) && sound ? largest_lane(peak) / INT16_VALUE_PEAK : 1;
    page->log2_value[slot] = log2f(unit), page->inverse_value[slot] = 1 / unit;

    Words own = splat_word(PER_WORD == 1 ? -1 : slot / LANES % 2 ? ~0xffff : 0xffff);
    for (int64_t i = 0; i < count; i++) {
        Words *to = &page->words[plane_length(d) + i / TILE_VECTORS * PAGE_WORDS + word][i % TILE_VECTORS];
        Floats value = sound ? values[i] : splat(0);
        *to = (*to & ~own) | (words_of((Floats[]){value, value}, splat(1 / unit), USUAL_FORMAT) & own);
    }
}

/* Appends one span's keys and values of one head. */
KERNEL void append_task(const void *causal, int64_t index, int worker) {
    const Causal *c = causal;
    const Span *span = c->step->spans;
    int64_t kv_head = index % c->decoder->kv_heads, row = 0;
    while (span < c->step->spans + index / c->decoder->kv_heads) row += span++->rows;
    for (int64_t place = span->start; place < span->start + span->rows; place++, row++) {
        store_key(c, row, kv_head, page_at(c, span, place, kv_head), place % PAGE);
        store_value(c, row, kv_head, page_at(c, span, place, kv_head), place % PAGE);
    }
}
