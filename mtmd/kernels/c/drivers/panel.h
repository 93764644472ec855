/* A packed layer is a run of panels, each with the weights of a tile's columns in the order that the product
 * reads them. With SwiGLU, the first half of the columns are gates and the second half their ups. */
#pragma once

#include "rows.h"

typedef struct {
    Floats bias[TILE_VECTORS], unit[TILE_VECTORS];
    Columns start; /* of the sums */
    Columns weights[];
} Panel;

static inline Format format_of(const Layer *layer) {
    return layer->precision == BYTES ? INT8_FORMAT : layer->precision == FLOATS ? FLOAT_FORMAT : USUAL_FORMAT;
}

static inline int64_t lines_of(const Layer *layer) { return row_lines(layer->inputs, format_of(layer)); }

/* The entries of `weights` that one line takes. */
static inline int64_t line_length(Format format) {
#if NARROW_SUMS
    if (format == INT8) return LINE + LINE / RUN;
#endif
    return LINE;
}

/* Weights that came as bfloat16 are kept so under a float32 product, two to a word, which loses nothing. */
static inline bool is_halved(const Layer *layer) { return format_of(layer) == FLOAT32 && layer->bfloat16; }

static inline int64_t weights_length(const Layer *layer) { return lines_of(layer) * line_length(format_of(layer)); }
static inline int64_t panel_outputs(const Layer *layer) { return layer->activation == SWIGLU ? PANEL / 2 : PANEL; }
static inline int64_t panel_count(const Layer *layer) { return parts_of(layer->outputs, panel_outputs(layer)); }

static inline size_t panel_bytes(const Layer *layer) {
    return sizeof(Panel) + weights_length(layer) * sizeof(Columns) / (is_halved(layer) ? 2 : 1);
}

static inline Panel *panel_at(const Layer *layer, int64_t index) {
    return (Panel *)((char *)layer->packed + index * panel_bytes(layer));
}

INLINE void halve(const Columns *from, Columns *to, int64_t length) {
    for (int64_t i = 0; i < length; i += 2)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) to[i / 2][v] = (Words)((Bits)from[i][v] >> 16) | from[i + 1][v];
}

INLINE void widen(const Columns *from, Columns *to, int64_t length) {
    for (int64_t i = 0; i < length; i += 2)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            to[i][v] = (Words)((Bits)from[i / 2][v] << 16), to[i + 1][v] = from[i / 2][v] & ~0xffff;
}
