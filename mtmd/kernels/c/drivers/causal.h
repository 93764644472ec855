/* Causal flash attention over a KV cache, for a prompt and for a single token alike.
 *
 * Keys lie along the lanes and queries along a tile's rows, the heads of a GQA group first, so the cache is read
 * once for the whole group. A query meets the same pages in the same order in any batch, and so gets the same bits. */
#pragma once

#include "kv_cache.h"

enum { TASK_QUERIES = 4 * TILE_ROWS, PAGE_VECTORS = PAGE / LANES }; /* they share a page while it is in the L1 cache */

typedef struct {
    Line words[MOST_HEAD_SIZE / LINE];
    Words weights[PAGE_WORDS / LANES];
    Floats logits[PAGE_VECTORS], output[HEAD_VECTORS], total;
    float unit, peak, old_share, new_share; /* the shares say how a page's sums join the output */
    int64_t place;
    float *out;
} Query;

/* Meanwhile the same words of the next page are fetched, which lies `ahead` bytes on. */
INLINE void multiply_queries(Tile out, const void *words, const Columns *columns, int64_t count, ptrdiff_t ahead,
                             int height) {
    Tile sums;
    UNROLLED for (int r = 0; r < height; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = splat_word(0);
    _Pragma("GCC unroll 2") for (int64_t word = 0; word < count; word++) {
        prefetch((const char *)columns[word] + ahead, sizeof(Columns));
        tile_step(sums, height, (const int32_t *)words + word, sizeof(Query) / 4, columns[word], USUAL_FORMAT, false);
    }
    UNROLLED for (int r = 0; r < height; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            out[r][v] = is_integer(USUAL_FORMAT) ? (Words)floats_of(sums[r][v]) : sums[r][v];
}

/* Gives floats. It is not inlined, so that the arithmetic around it is the same code for every height. */
__attribute__((noinline)) KERNEL void multiply_page(Tile out, const void *words, const Columns *columns, int64_t count,
                                                    ptrdiff_t ahead, int64_t height) {
    WITH_HEIGHT(height, multiply_queries, out, words, columns, count, ahead);
}

/* One page of the online softmax. A weight carries its value's unit, and counts from its own page's peak. */
INLINE void weigh_page(Query *q, const Page *page, int64_t first) {
    int32_t seen = smaller(q->place + 1 - first, PAGE);
    Floats logits[PAGE_VECTORS], peaks = splat(-1e30f), total = splat(0);
    UNROLLED for (int v = 0; v < PAGE_VECTORS; v++) {
        Floats logit = q->logits[v] * ((Floats *)page->key_unit)[v] * q->unit + ((Floats *)page->log2_value)[v];
        logits[v] = choose(lane_numbers() + v * LANES < seen, logit, splat(-INFINITY));
        peaks = maximum(peaks, logits[v]);
    }
    float peak = largest_lane(peaks), highest = peak > q->peak ? peak : q->peak;
    float gain = is_integer(USUAL_FORMAT) ? INT16_WEIGHT_PEAK : 1;
    UNROLLED for (int v = 0; v < PAGE_VECTORS; v++) {
        logits[v] = exp2_of_negative(logits[v] - peak);
        total += logits[v] * ((Floats *)page->inverse_value)[v];
    }
    UNROLLED for (int v = 0; v < PAGE_VECTORS; v += PER_WORD)
        q->weights[v / PER_WORD] = words_of(logits + v, splat(gain), USUAL_FORMAT);
    Floats shares = exp2_of_negative((Floats){q->peak - highest, peak - highest});
    q->total = q->total * shares[0] + total * shares[1];
    q->peak = highest, q->old_share = shares[0], q->new_share = shares[1] / gain;
}

INLINE void attend_page(const Decoder *d, Query *q, int64_t height, const Page *page, int64_t first, ptrdiff_t ahead) {
    int64_t words = padded_size(d) / PER_WORD;
    Tile sums;
    for (int64_t panel = 0; panel < PAGE / PANEL; panel++) {
        multiply_page(sums, q->words, page->words + panel * words, words, ahead, height);
        for (int64_t r = 0; r < height; r++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) q[r].logits[panel * TILE_VECTORS + v] = (Floats)sums[r][v];
    }
    for (int64_t r = 0; r < height; r++) weigh_page(q + r, page, first);
    for (int64_t panel = 0; panel < padded_size(d) / PANEL; panel++) {
        multiply_page(sums, q->weights, page->words + plane_length(d) + panel * PAGE_WORDS, PAGE_WORDS, ahead, height);
        for (int64_t r = 0; r < height; r++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                Floats *output = &q[r].output[panel * TILE_VECTORS + v];
                *output = *output * q[r].old_share + (Floats)sums[r][v] * q[r].new_share;
            }
    }
}

static int64_t span_tasks(const Decoder *d, const Span *span) {
    return d->kv_heads * parts_of(span->rows * (d->heads / d->kv_heads), TASK_QUERIES);
}

KERNEL void queries_task(const void *causal, int64_t index, int worker) {
    const Causal *c = causal;
    const Decoder *d = c->decoder;
    const Span *span = c->step->spans;
    int64_t first_row = 0, group = d->heads / d->kv_heads;
    for (; index >= span_tasks(d, span); span++) index -= span_tasks(d, span), first_row += span->rows;
    int64_t parts = span_tasks(d, span) / d->kv_heads, kv_head = index / parts, first = index % parts * TASK_QUERIES;
    int64_t count = smaller(TASK_QUERIES, span->rows * group - first);

    Query queries[TASK_QUERIES];
    for (int64_t i = 0; i < count; i++) {
        Query *q = queries + i;
        int64_t row = (first + i) / group, head = kv_head * group + (first + i) % group;
        q->unit = narrow_head(c, first_row + row, head, q->words) * (LOG2_E / sqrtf(d->head_size));
        q->place = span->start + row, q->peak = -1e30f, q->total = splat(0);
        q->out = (float *)c->out.data + (first_row + row) * c->out.cols + head * d->head_size;
        __builtin_memset(q->output, 0, sizeof q->output);
    }
    for (int64_t key = 0, last = queries[count - 1].place; key <= last; key += PAGE)
        for (int64_t i = 0; i < count; i += TILE_ROWS) {
            const int64_t *page = span->block_table + key / PAGE;
            ptrdiff_t ahead = i == 0 && key + PAGE <= last ? (page[1] - page[0]) * (ptrdiff_t)cache_bytes(d) : 0;
            attend_page(d, queries + i, smaller(TILE_ROWS, count - i), page_at(c, span, key, kv_head), key, ahead);
        }
    for (const Query *q = queries; q < queries + count; q++) {
        Floats share = 1.0f / sums_across(q->total, LANES);
        for (int64_t i = 0; i < d->head_size; i += LANES)
            store_floats(q->out + i, q->output[i / LANES] * share, d->head_size - i);
    }
}

static void attend_causally(const Causal *c, int threads) {
    int64_t tasks = 0;
    for (int64_t i = 0; i < c->step->span_count; i++) tasks += span_tasks(c->decoder, c->step->spans + i);
    run_tasks(append_task, c, c->step->span_count * c->decoder->kv_heads, threads);
    run_tasks(queries_task, c, tasks, threads);
}
