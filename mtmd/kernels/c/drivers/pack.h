/* Laying out a layer's weights, once, at load. */
#pragma once

#include "panel.h"

typedef struct {
    const Layer *layer;
    Matrix weight;
    const float *bias;
    char *scratch;
} Packing;

static size_t packed_bytes(const Layer *layer) { return panel_count(layer) * panel_bytes(layer); }
static size_t pack_scratch_bytes(const Layer *layer, int threads) {
    return threads * lines_of(layer) * sizeof(Line[PANEL]);
}

/* Prepares the rows that vector `v` of a panel holds. */
INLINE void prepare_weights(const Packing *p, int64_t index, int v, Line (*lines)[PANEL]) {
    const Layer *layer = p->layer;
    int64_t span = panel_outputs(layer), output = index * span + v * LANES % span;
    int64_t first_row = output + v * LANES / span * layer->outputs, rows = smaller(LANES, layer->outputs - output);
    Panel *panel = panel_at(layer, index);
    float units[LANES] = {0};
    for (int64_t r = 0; r < rows; r++)
        units[r] =
            prepare_row(p->weight, first_row + r, (Norm){0}, format_of(layer), COLUMN, *lines + v * LANES + r, PANEL);
    panel->unit[v] = load_floats(units, LANES);
    panel->bias[v] = p->bias ? load_floats(p->bias + first_row, rows) : splat(0);
    panel->start[v] = splat_word(0);
}

INLINE void transpose_line(const Line rows[PANEL], Columns *to) {
    for (int v = 0; v < TILE_VECTORS; v++)
        for (int part = 0; part < LINE / LANES; part++) {
            Floats block[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) block[i] = (Floats)rows[v * LANES + i].vectors[part];
            transpose(block);
            UNROLLED for (int i = 0; i < LANES; i++) to[part * LANES + i][v] = (Words)block[i];
        }
}

KERNEL void pack_panel(const void *packing, int64_t index, int worker) {
    const Packing *p = packing;
    const Layer *layer = p->layer;
    Panel *panel = panel_at(layer, index);
    Line(*lines)[PANEL] = (void *)(p->scratch + pack_scratch_bytes(layer, worker));
    if (index == panel_count(layer) - 1) __builtin_memset(lines, 0, pack_scratch_bytes(layer, 1));
    for (int v = 0; v < TILE_VECTORS; v++) prepare_weights(p, index, v, lines);
    for (int64_t i = 0; i < lines_of(layer); i++) {
        Columns whole[LINE], *to = is_halved(layer) ? whole : panel->weights + i * line_length(format_of(layer));
        transpose_line(lines[i], to);
        arrange_line(to, panel->start, format_of(layer));
        if (is_halved(layer)) halve(whole, panel->weights + i * LINE / 2, LINE);
    }
}

static void pack(const Layer *layer, Matrix weight, const float *bias, void *scratch, int threads) {
    run_tasks(pack_panel, &(Packing){layer, weight, bias, scratch}, panel_count(layer), threads);
}
