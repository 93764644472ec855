/* Flash attention with GQA, orders, bands and sinks.
 *
 * Queries lie along the lanes and keys along the rows, so the online softmax needs no step across lanes.
 * A block is a tile's width of queries that read one key/value head. The heads of a group come first, so that
 * a block's band is as narrow as it can be. */
#pragma once

#include "heads.h"

typedef struct {
    const Attention *attention;
    void *scratch;
    struct Start {
        int64_t place, block;
    } *starts; /* of each segment, and then of the end */
} Plan;

typedef struct {
    Columns queries[MOST_HEAD_SIZE], start;
    Floats output[MOST_HEAD_SIZE][TILE_VECTORS];
    Floats logits[KEY_TILE][TILE_VECTORS];
    Columns weights[KEY_TILE];
    Floats query_unit[TILE_VECTORS], peak[TILE_VECTORS], total[TILE_VECTORS];
    Floats old_share[TILE_VECTORS], new_share[TILE_VECTORS]; /* how a tile's sums join the output */
    const Attention *attention;
    KeyValues memory;
    int64_t first, end;                                      /* the segment's places */
    int64_t place[2 * TILE_VECTORS], head[2 * TILE_VECTORS]; /* of its vectors, then of the next block's */
    int fetched;
} Block;

static size_t attention_scratch_bytes(const Attention *a) {
    return a->kv_heads * key_value_bytes(a) + (a->patches + 1) * sizeof(struct Start);
}

static Number *output_at(const Attention *a, int64_t place, int64_t head) {
    return (Number *)a->out + (a->order[place] * a->heads + head) * a->head_size;
}

static float softmax_scale(const Attention *a) { return LOG2_E / sqrtf(a->head_size); }

INLINE void load_queries(Block *b, int v, Format format) {
    const Attention *a = b->attention;
    Floats unit = narrow_heads(a, b->place[v], b->end - 1, b->head[v], format, COLUMN, &b->queries[0][v], TILE_VECTORS);
    Words raised = splat_word(0);
    for (int64_t word = 0; word < a->head_size / 4 && format == INT8 && UNSIGNED_BYTES; word++)
        raised = dot(raised, raising(INT8), b->queries[word][v], INT8);
    b->start[v] = -raised;
    b->query_unit[v] = unit * softmax_scale(a);
    b->peak[v] = splat(-1e30f); /* finite, since a query may see nothing of the first tile */
    b->total[v] = splat(0);
}

/* A sink is one more logit, which has no value. */
INLINE void store_output(const Block *b, int v, float scale) {
    const Attention *a = b->attention;
    Floats total = b->total[v];
    if (a->sinks) total += exp2_of(a->sinks[b->head[v]] * LOG2_E - b->peak[v] * scale);
    Floats share = 1.0f / total;
    for (int64_t d = 0; d < a->head_size; d += LANES) {
        Floats block[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) block[i] = b->output[smaller(d + i, a->head_size - 1)][v] * share;
        transpose(block);
        for (int64_t lane = 0; lane < smaller(LANES, b->end - b->place[v]); lane++)
            store_numbers(output_at(a, b->place[v] + lane, b->head[v]) + d, block[lane], a->head_size - d);
    }
}

/* Rows of one head lie far apart, where the CPU would not guess them. This fetches one of the rows
 * that the block will write, and one of the queries that the next block will read. */
INLINE void fetch_ahead(Block *b) {
    if (b->fetched == PANEL) return;
    const Attention *a = b->attention;
    int64_t v = b->fetched / LANES, lane = b->fetched++ % LANES, size = a->head_size;
    int64_t upcoming = smaller(b->place[v + TILE_VECTORS] + lane, b->end - 1);
    prefetch(output_at(a, smaller(b->place[v] + lane, b->end - 1), b->head[v]), size * sizeof(Number));
    prefetch(head_at(a, upcoming, b->head[v + TILE_VECTORS]), size * sizeof(Number));
    if (a->cos && v == 0) {
        prefetch(a->cos + a->order[upcoming] * size / 2, 2 * size);
        prefetch(a->sin + a->order[upcoming] * size / 2, 2 * size);
    }
}

/* An integer logit is scaled here, and takes in its value's unit, so that the weight carries that too. */
INLINE void find_logits(Block *b, int64_t first_key, int64_t count, Format format) {
    int64_t words = b->attention->head_size / per_word(format);
    for (int64_t k = 0; k < count; k += TILE_ROWS) {
        const int32_t *keys = b->memory.keys + (first_key + k) * words;
        prefetch(keys + 2 * TILE_ROWS * words, 4 * TILE_ROWS * words);
        prefetch(b->memory.values + (first_key + k) * words, 4 * TILE_ROWS * words);
        for (int i = 0; i < parts_of(3 * PANEL, 64); i++) fetch_ahead(b);
        Tile sums;
        UNROLLED for (int r = 0; r < TILE_ROWS; r++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = format == INT8 ? b->start[v] : splat_word(0);
        for (int64_t word = 0; word < words; word++)
            tile_step(sums, TILE_ROWS, keys + word, words, b->queries[word], format, false);
        const Units *units = b->memory.units + first_key + k;
        UNROLLED for (int r = 0; r < TILE_ROWS; r++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                b->logits[k + r][v] =
                    is_integer(format) ? floats_of(sums[r][v]) * units[r].key * b->query_unit[v] + units[r].log2_value
                                       : (Floats)sums[r][v];
    }
}

KERNEL void mask_logits(Block *b, int64_t first_key, int64_t count) {
    int64_t radius = smaller(b->attention->radius, b->end - b->first);
    for (int v = 0; v < TILE_VECTORS; v++) {
        int64_t query = b->place[v];
        int64_t seen_by_all = larger(b->first, query + LANES - 1 - radius);
        int64_t seen_until = smaller(b->end, query + radius + 1);
        for (int64_t key = first_key; key < first_key + count; key++) {
            if (seen_by_all <= key && key < seen_until) {
                key = seen_until - 1;
                continue;
            }
            Words distance = lane_numbers() + (int32_t)(query - key);
            Words seen = (distance <= (int32_t)radius) & (distance >= (int32_t)-radius);
            if (key < b->first || key >= b->end) seen = splat_word(0);
            Floats *logits = &b->logits[key - first_key][v];
            *logits = choose(seen, *logits, splat(-INFINITY));
        }
    }
}

INLINE void raise_peaks(const Block *b, int64_t count, Floats peak[TILE_VECTORS], Format format) {
    int step = per_word(format) == 1 ? 1 : 2;
    for (int64_t k = 0; k < count; k += step)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            peak[v] = maximum(peak[v], maximum(b->logits[k][v], b->logits[k + step - 1][v]));
}

/* bfloat16 weights are cut, not rounded. Their total is summed after the cut, which cancels the bias. */
INLINE void float_online_softmax(Block *b, int64_t count, float scale, Format format) {
    Floats peak[TILE_VECTORS], shift[TILE_VECTORS];
    Words total[TILE_VECTORS], ones = format == BFLOAT16 ? splat_word(0x3f803f80) : (Words)splat(1);
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) peak[v] = b->peak[v];
    raise_peaks(b, count, peak, format);
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        b->old_share[v] = exp2_of((b->peak[v] - peak[v]) * scale);
        b->peak[v] = peak[v];
        shift[v] = peak[v] * scale;
        total[v] = (Words)(b->total[v] * b->old_share[v]);
    }
    for (int64_t k = 0; k < count; k += per_word(format))
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            Words weights = (Words)exp2_of(b->logits[k][v] * scale - shift[v]);
#ifdef HAS_BFLOAT16
            weights = upper_halves((Floats)weights, exp2_of(b->logits[k + 1][v] * scale - shift[v]));
#endif
            b->weights[k / per_word(format)][v] = weights;
            total[v] = dot(total[v], ones, weights, format);
        }
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) b->total[v] = (Floats)total[v];
}

/* Integer weights count from their own tile's peak, so that a long tail is not rounded away beside one key. */
INLINE void integer_online_softmax(Block *b, int64_t first_key, int64_t count, Format format) {
    const Units *units = b->memory.units + first_key;
    Floats peak[TILE_VECTORS], total[TILE_VECTORS];
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) peak[v] = splat(-1e30f), total[v] = splat(0);
    raise_peaks(b, count, peak, format);
    for (int64_t k = 0; k < count; k += per_word(format))
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            Floats weights[4];
            UNROLLED for (int i = 0; i < per_word(format); i++) {
                weights[i] = exp2_of_negative(b->logits[k + i][v] - peak[v]);
                total[v] += weights[i] * units[k + i].inverse_value;
            }
            b->weights[k / per_word(format)][v] = words_of(weights, splat(weight_peak(format)), format);
        }
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        Floats highest = maximum(b->peak[v], peak[v]), share = exp2_of(peak[v] - highest);
        b->old_share[v] = exp2_of(b->peak[v] - highest);
        b->new_share[v] = share / weight_peak(format);
        b->total[v] = b->total[v] * b->old_share[v] + total[v] * share;
        b->peak[v] = highest;
    }
}

INLINE void add_value_rows(Block *b, int64_t first_key, int64_t count, int64_t d, int rows, Format format) {
    int64_t size = b->attention->head_size, words = count / per_word(format);
    const int32_t *values = b->memory.values + first_key / per_word(format) * size + d;
    Tile sums;
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            sums[r][v] = is_integer(format) ? splat_word(0) : (Words)(b->output[d + r][v] * b->old_share[v]);
    for (int64_t word = 0; word < words; word++)
        tile_step(sums, rows, values + word * size, 1, b->weights[word], format, format == INT8 && UNSIGNED_BYTES);
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            Floats *output = &b->output[d + r][v];
            *output = is_integer(format) ? *output * b->old_share[v] + floats_of(sums[r][v]) * b->new_share[v]
                                         : (Floats)sums[r][v];
        }
}

INLINE void add_values(Block *b, int64_t first_key, int64_t count, Format format) {
    int64_t size = b->attention->head_size, d = 0;
    for (; d < size / 12 * 12; d += TILE_ROWS) add_value_rows(b, first_key, count, d, TILE_ROWS, format);
    for (; d < size; d += 4) add_value_rows(b, first_key, count, d, 4, format);
}

static int64_t query_vectors(const Attention *a, int64_t length) {
    return parts_of(length, LANES) * (a->heads / a->kv_heads);
}

/* Says which queries and keys a block has, and returns how many of its vectors are real. */
static int64_t locate_block(const Plan *plan, int64_t index, Block *b) {
    const Attention *a = b->attention = plan->attention;
    const struct Start *segment = plan->starts;
    for (int64_t left = a->segments; left > 1; left -= left / 2)
        if (segment[left / 2].block <= index) segment += left / 2;
    b->first = segment[0].place, b->end = segment[1].place, b->fetched = 0;

    int64_t group = a->heads / a->kv_heads, vectors = query_vectors(a, b->end - b->first);
    int64_t blocks = parts_of(vectors, TILE_VECTORS), kv_head = (index - segment->block) / blocks;
    int64_t first_vector = (index - segment->block) % blocks * TILE_VECTORS;
    b->memory = key_values_at(a, plan->scratch, kv_head);
    for (int v = 0; v < 2 * TILE_VECTORS; v++) {
        int64_t vector = smaller(first_vector + v, vectors - 1);
        b->place[v] = b->first + vector / group * LANES;
        b->head[v] = kv_head * group + vector % group;
    }
    return smaller(TILE_VECTORS, vectors - first_vector);
}

INLINE void attend_block(const Plan *plan, int64_t index, Format format) {
    const Attention *a = plan->attention;
    float scale = is_integer(format) ? 1 : softmax_scale(a);
    Block block, *b = &block;
    int64_t vectors = locate_block(plan, index, b), step = per_word(format);
    for (int v = 0; v < TILE_VECTORS; v++) load_queries(b, v, format);
    __builtin_memset(b->output, 0, a->head_size * sizeof b->output[0]);

    int64_t first = larger(b->first, b->place[0] - a->radius) / step * step;
    int64_t end = rounded_up(smaller(b->end, b->place[TILE_VECTORS - 1] + LANES + a->radius), step);
    for (int64_t key = first; key < end; key += KEY_TILE) {
        int64_t count = smaller(KEY_TILE, end - key);
        find_logits(b, key, count, format);
        mask_logits(b, key, count);
        if (is_integer(format))
            integer_online_softmax(b, key, count, format);
        else
            float_online_softmax(b, count, scale, format);
        add_values(b, key, count, format);
    }
    for (int v = 0; v < vectors; v++) store_output(b, v, scale);
}

KERNEL void gather_task(const void *context, int64_t index, int worker) {
    const Plan *plan = context;
    if (attention_format(plan->attention) == INT8)
        gather(plan->attention, plan->scratch, index * LANES, INT8_FORMAT);
    else
        gather(plan->attention, plan->scratch, index * LANES, USUAL_FORMAT);
}

KERNEL void block_task(const void *context, int64_t index, int worker) {
    const Plan *plan = context;
    if (attention_format(plan->attention) == INT8)
        attend_block(plan, index, INT8_FORMAT);
    else
        attend_block(plan, index, USUAL_FORMAT);
}

static void attend(const Attention *a, void *scratch, int threads) {
    Plan plan = {a, scratch, (void *)((char *)scratch + a->kv_heads * key_value_bytes(a))};
    plan.starts[0] = (struct Start){0, 0};
    for (int64_t i = 0; i < a->segments; i++) {
        int64_t blocks = a->kv_heads * parts_of(query_vectors(a, a->lengths[i]), TILE_VECTORS);
        plan.starts[i + 1] = (struct Start){plan.starts[i].place + a->lengths[i], plan.starts[i].block + blocks};
    }
    run_tasks(gather_task, &plan, padded_places(a) / LANES, threads);
    run_tasks(block_task, &plan, plan.starts[a->segments].block, threads);
}
