/* A GEMM with all that surrounds it: out = activation(norm(x) @ weight.T + bias), or out += x @ weight.T + bias.
 *
 * A chunk of rows is prepared as strips of a tile's height. Each thread then holds a group of panels in its
 * L2 cache and runs the strips past it, so a tile's sums stay in registers until they are final. */
#pragma once

#include "gemv.h"

enum {
    CHUNK_ROWS = 1026,      /* rows that are prepared at once, and then stay in the L3 cache */
    GROUP_COLUMNS = 64,     /* enough that strips come from there no faster than it can give them */
    GROUP_BYTES = 200000,
};

static int64_t group_panels(const Layer *layer) {
    return larger(1, smaller(GROUP_COLUMNS / PANEL, GROUP_BYTES / (weights_length(layer) * sizeof(Columns))));
}

/* The strips, and then each thread's group of widened weights. */
static size_t linear_scratch_bytes(const Layer *layer, int threads) {
    size_t widened = is_halved(layer) * group_panels(layer) * weights_length(layer) * sizeof(Columns);
    return CHUNK_ROWS / TILE_ROWS * strip_bytes(layer) + threads * widened;
}

KERNEL void prepare_strip(const void *product, int64_t index, int worker) {
    const Product *p = product;
    int64_t row = p->first + index * TILE_ROWS;
    /* A short strip repeats its last row, and drops the results. */
    for (int r = 0; r < TILE_ROWS; r++) prepare_input(p, row + r, smaller(row + r, p->x.rows - 1));
}

/* One strip against one panel. Meanwhile a line of `upcoming` memory is fetched for each line of the strip. */
INLINE void run_tile(const Product *p, int64_t row, int64_t index, const Columns *weights, const char *upcoming,
                     Format format) {
    const Layer *layer = p->layer;
    const Panel *panel = panel_at(layer, index);
    const Strip *strip = strip_at(p, row);
    int64_t column = index * panel_outputs(layer), width = smaller(panel_outputs(layer), layer->outputs - column);
    int64_t rows = smaller(TILE_ROWS, p->end - row), at = row * layer->outputs + column;
    int64_t item = p->out.bfloat16 ? 2 : 4, lines = row_lines(layer->inputs, format);
    for (int64_t r = 0; r < rows; r++)
        for (int64_t byte = 0; byte < width * item; byte += 64)
            __builtin_prefetch((char *)p->out.data + (at + r * layer->outputs) * item + byte, 1);

    Tile sums;
    UNROLLED for (int r = 0; r < TILE_ROWS; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = panel->start[v];
    for (int64_t i = 0; i < lines; i++) {
        __builtin_prefetch(upcoming + 64 * i, 0, 2);
        if ((int)PANEL == GROUP_COLUMNS) /* narrower panels share a strip, which is then near already */
            UNROLLED for (int r = 0; r < TILE_ROWS; r++) __builtin_prefetch(&strip->lines[i + 4][r]);
        multiply_line(sums, TILE_ROWS, strip->lines[i], weights + i * line_length(format), format);
    }
    store_tile(p, sums, row, index, format);
}

INLINE void run_strips(const Product *p, int64_t task, int worker, Format format) {
    const Layer *layer = p->layer;
    int64_t group = group_panels(layer), groups = parts_of(panel_count(layer), group);
    int64_t first_panel = task % groups * group, panels = smaller(group, panel_count(layer) - first_panel);
    int64_t first = p->first + task / groups * p->share, end = smaller(first + p->share, p->end);

    const Columns *weights[GROUP_COLUMNS / PANEL] = {0};
    for (int64_t i = 0; i < panels; i++) {
        weights[i] = panel_at(layer, first_panel + i)->weights;
        if (format != FLOAT32 || !is_halved(layer)) continue;
        Columns *widened = (Columns *)(p->scratch + linear_scratch_bytes(layer, worker)) + i * weights_length(layer);
        widen(weights[i], widened, weights_length(layer));
        weights[i] = widened;
    }
    /* The last strips each fetch their part of the next group from memory. */
    const char *upcoming = (const char *)panel_at(layer, first_panel + group);
    int64_t part = 64 * lines_of(layer), fetching_rows = parts_of(panel_bytes(layer), part) * TILE_ROWS;
    for (int64_t row = first; row < end; row += TILE_ROWS)
        for (int64_t i = 0; i < panels; i++) {
            run_tile(p, row, first_panel + i, weights[i], upcoming, format);
            if (end - row <= fetching_rows) upcoming += part;
        }
}

KERNEL void run_group(const void *product, int64_t task, int worker) {
    const Product *p = product;
    WITH_FORMAT(format_of(p->layer), run_strips, p, task, worker);
}

static void linear(const Layer *layer, Matrix x, Norm norm, Matrix out, bool add, void *scratch, int threads) {
    Product p = {layer, x, out, norm, add, scratch};
    if (x.rows <= GEMV_ROWS) return gemv(&p, threads);
    int64_t groups = parts_of(panel_count(layer), group_panels(layer));
    int64_t shares = smaller(parts_of(8 * threads, groups), 8); /* with few groups, rows are shared out too */
    for (p.first = 0; p.first < x.rows; p.first = p.end) {
        p.end = smaller(p.first + CHUNK_ROWS, x.rows);
        p.share = parts_of(p.end - p.first, shares * TILE_ROWS) * TILE_ROWS;
        run_tasks(prepare_strip, &p, parts_of(p.end - p.first, TILE_ROWS), threads);
        run_tasks(run_group, &p, parts_of(p.end - p.first, p.share) * groups, threads);
    }
}
