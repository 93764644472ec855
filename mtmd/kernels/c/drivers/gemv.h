/* A linear layer over so few rows that memory bounds it. Each weight is read once, in the order that it lies.
 *
 * The weights, the rows and the order of the sums are the GEMM's, so both give a row the same bits. */
#pragma once

#include "product.h"

enum { GEMV_ROWS = 3 * TILE_ROWS, FETCH_AHEAD = 2048 /* bytes */ };

INLINE void multiply_panel(const Product *p, int64_t row, const Panel *panel, Tile out, Format format, int height) {
    const Strip *strip = strip_at(p, row);
    bool halved = format == FLOAT32 && is_halved(p->layer);
    int64_t lines = row_lines(p->layer->inputs, format), length = halved ? LINE / 2 : line_length(format);
    Tile sums;
    UNROLLED for (int r = 0; r < TILE_ROWS; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) sums[r][v] = panel->start[v];
    for (int64_t i = 0; i < lines; i++) {
        const Columns *weights = panel->weights + i * length;
        Columns widened[LINE];
        prefetch((const char *)weights + FETCH_AHEAD, length * sizeof(Columns));
        if (halved) widen(weights, widened, LINE);
        multiply_line(sums, height, strip->lines[i], halved ? widened : weights, format);
    }
    UNROLLED for (int r = 0; r < TILE_ROWS; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) out[r][v] = sums[r][v];
}

INLINE void run_panel(const Product *p, int64_t index, Format format) {
    for (int64_t row = 0; row < p->end; row += TILE_ROWS) {
        Tile sums;
        WITH_HEIGHT(p->end - row, multiply_panel, p, row, panel_at(p->layer, index), sums, format);
        store_tile(p, sums, row, index, format);
    }
}

KERNEL void panel_task(const void *product, int64_t index, int worker) {
    const Product *p = product;
    WITH_FORMAT(format_of(p->layer), run_panel, p, index);
}

KERNEL void input_task(const void *product, int64_t row, int worker) { prepare_input(product, row, row); }

static void gemv(Product *p, int threads) {
    p->end = p->x.rows;
    run_tasks(input_task, p, p->end, threads);
    run_tasks(panel_task, p, panel_count(p->layer), threads);
}
