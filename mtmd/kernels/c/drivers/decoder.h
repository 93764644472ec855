/* One step of a text model, from its input rows to its logits, with no Python between the layers. */
#pragma once

#include "causal.h"
#include "linear.h"
#include "pack.h"

enum { RESCORED = 64 }; /* at least this many of the best logits are exact */

typedef struct {
    const Decoder *decoder;
    const Step *step;
    char *scratch;
    int threads;
} Pass;

static size_t buffer_bytes(int64_t rows, int64_t cols) { return rounded_up(rows * cols * sizeof(float), ALIGNMENT); }

/* Three buffers, and then what the linear layers need. */
static size_t step_scratch_bytes(const Decoder *d, int64_t rows, int threads) {
    const Layer *layers[] = {&d->qkv, &d->proj, &d->up, &d->down, &d->head};
    size_t most = 0;
    for (int i = 0; i < 5; i++) most = larger(most, linear_scratch_bytes(layers[i], threads));
    return buffer_bytes(rows, d->qkv.outputs) + buffer_bytes(rows, d->proj.inputs) + buffer_bytes(rows, d->up.outputs) +
           most;
}

static Matrix take_buffer(char **scratch, int64_t rows, int64_t cols) {
    Matrix buffer = {*scratch, rows, cols};
    *scratch += buffer_bytes(rows, cols);
    return buffer;
}

static Layer in_block(Layer layer, int64_t block) {
    layer.packed = (char *)layer.packed + block * packed_bytes(&layer);
    return layer;
}

static Norm norm_at(const Decoder *d, int64_t index) { return (Norm){d->norms + index * d->qkv.inputs, NULL, d->eps}; }

/* A bar that the RESCORED best logits reach, with no sorting: the least of the maxima of that many combs. */
INLINE float rescoring_bar(const float *logits, int64_t count) {
    Floats best[RESCORED / LANES], lowered = splat(-INFINITY);
    UNROLLED for (int v = 0; v < RESCORED / LANES; v++) best[v] = splat(-INFINITY);
    for (int64_t i = 0; i + RESCORED <= count; i += RESCORED)
        UNROLLED for (int v = 0; v < RESCORED / LANES; v++)
            best[v] = maximum(best[v], load_floats(logits + i + v * LANES, LANES));
    UNROLLED for (int v = 0; v < RESCORED / LANES; v++) lowered = maximum(lowered, -best[v]);
    return -largest_lane(lowered);
}

/* The head is screened in int8. This computes one row's best logits again, from the stored weights. */
KERNEL void rescore_task(const void *pass, int64_t row, int worker) {
    const Decoder *d = ((const Pass *)pass)->decoder;
    const Step *step = ((const Pass *)pass)->step;
    int64_t count = parts_of(step->x.cols, LANES);
    Floats state[count], weights[count];
    load_row(step->x, row, state, count);
    normalise(state, step->x.cols, norm_at(d, 2 * d->blocks));
    float *logits = (float *)step->logits.data + row * step->logits.cols;
    float bar = rescoring_bar(logits, step->logits.cols);
    for (int64_t token = 0; token < step->logits.cols; token++) {
        if (__builtin_expect(logits[token] < bar, 1)) continue;
        Floats sum = splat(0);
        load_row(d->head_rows, token, weights, count);
        for (int64_t i = 0; i < count; i++) sum += state[i] * weights[i];
        logits[token] = sums_across(sum, LANES)[0];
    }
}

static void run_step(const void *context) {
    const Pass *pass = context;
    const Decoder *d = pass->decoder;
    const Step *step = pass->step;
    int threads = pass->threads;
    char *scratch = pass->scratch;
    Matrix x = step->x, qkv = take_buffer(&scratch, x.rows, d->qkv.outputs);
    Matrix attended = take_buffer(&scratch, x.rows, d->proj.inputs);
    Matrix hidden = take_buffer(&scratch, x.rows, d->up.outputs);

    for (int64_t block = 0; block < d->blocks; block++) {
        Layer layers[] = {in_block(d->qkv, block), in_block(d->proj, block), in_block(d->up, block),
                          in_block(d->down, block)};
        linear(&layers[0], x, norm_at(d, 2 * block), qkv, false, scratch, threads);
        attend_causally(&(Causal){d, step, block, qkv, attended}, threads);
        linear(&layers[1], attended, (Norm){0}, x, true, scratch, threads);
        linear(&layers[2], x, norm_at(d, 2 * block + 1), hidden, false, scratch, threads);
        linear(&layers[3], hidden, (Norm){0}, x, true, scratch, threads);
        if (block * x.rows < step->deepstack.rows)
            for (int64_t i = 0, size = x.rows * x.cols; i < size; i++)
                ((float *)x.data)[i] += ((float *)step->deepstack.data)[block * size + i];
    }
    if (!step->logits.rows) return;
    float *data = x.data; /* the rows with logits move to the front */
    for (x.rows = 0; x.rows < step->logits.rows; x.rows++)
        __builtin_memmove(data + x.rows * x.cols, data + step->output_indexes[x.rows] * x.cols, x.cols * sizeof(float));
    linear(&d->head, x, norm_at(d, 2 * d->blocks), step->logits, false, scratch, threads);
    run_tasks(rescore_task, pass, step->logits.rows, threads);
}

static void decode(const Decoder *decoder, const Step *step, void *scratch, int threads) {
    run_with_team(run_step, &(Pass){decoder, step, scratch, threads}, threads);
}
