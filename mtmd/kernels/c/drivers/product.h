/* What surrounds a linear layer's product, whether it is a GEMM or a GEMV: preparing a row, and finishing one. */
#pragma once

#include "panel.h"

typedef struct {
    float unit[LINE];
    Line lines[][TILE_ROWS];
} Strip;

typedef struct {
    const Layer *layer;
    Matrix x, out;
    Norm norm;
    bool add;
    char *scratch;
    int64_t first, end, share; /* the chunk's rows, and how many of them a task takes */
} Product;

static size_t strip_bytes(const Layer *layer) { return sizeof(Strip) + lines_of(layer) * sizeof(Line[TILE_ROWS]); }

static Strip *strip_at(const Product *p, int64_t row) {
    return (Strip *)(p->scratch + (row - p->first) / TILE_ROWS * strip_bytes(p->layer));
}

INLINE void prepare_input(const Product *p, int64_t row, int64_t source) {
    Strip *strip = strip_at(p, row);
    int r = (row - p->first) % TILE_ROWS;
    strip->unit[r] = prepare_row(p->x, source, p->norm, format_of(p->layer), ROW, &strip->lines[0][r], TILE_ROWS);
}

INLINE Floats sigmoid(Floats x) { return reciprocal(1.0f + exp2_of(x * -LOG2_E)); }

/* Abramowitz and Stegun's 7.1.26 gives the normal distribution's tail. */
INLINE Floats gelu(Floats x) {
    Floats size = absolute(x), t = reciprocal(1.0f + 0.23164189f * size);
    Floats series = (((0.53070271f * t - 0.72657601f) * t + 0.71070687f) * t - 0.14224837f) * t + 0.12741480f;
    return maximum(splat(0), x) - size * series * t * exp2_of(x * x * (-0.5f * LOG2_E));
}

INLINE void activate(Floats y[TILE_VECTORS], Activation activation) {
    if (activation == SWIGLU)
        UNROLLED for (int v = 0; v < TILE_VECTORS / 2; v++) y[v] *= sigmoid(y[v]) * y[v + TILE_VECTORS / 2];
    else if (activation == GELU_TANH)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            y[v] *= sigmoid(y[v] * (1.59576912f + 0.07135482f * y[v] * y[v]));
    else if (activation == QUICK_GELU)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) y[v] *= sigmoid(1.702f * y[v]);
    else if (activation == GELU)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) y[v] = gelu(y[v]);
}

INLINE void store_row(const Product *p, const Floats y[TILE_VECTORS], int64_t at, int64_t width) {
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
        int64_t left = width - v * LANES;
        if (left <= 0) break;
#ifdef HAS_BFLOAT16
        if (p->out.bfloat16) {
            store_bfloat16((uint16_t *)p->out.data + at + v * LANES, y[v], left);
            continue;
        }
#endif
        float *to = (float *)p->out.data + at + v * LANES;
        store_floats(to, p->add ? y[v] + load_floats(to, left) : y[v], left);
    }
}

/* From the sums of a strip against a panel to the layer's output. */
INLINE void store_tile(const Product *p, Tile sums, int64_t row, int64_t index, Format format) {
    const Layer *layer = p->layer;
    const Panel *panel = panel_at(layer, index);
    const Strip *strip = strip_at(p, row);
    int64_t column = index * panel_outputs(layer), width = smaller(panel_outputs(layer), layer->outputs - column);
    finish_tile(sums, format);

    Floats y[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int r = 0; r < TILE_ROWS; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            Floats sum = (Floats)sums[r][v];
            if (is_integer(format)) sum = floats_of(sums[r][v]) * (panel->unit[v] * strip->unit[r]);
            y[r][v] = sum + panel->bias[v];
        }
    for (int64_t r = 0; r < smaller(TILE_ROWS, p->end - row); r++) {
        activate(y[r], layer->activation);
        store_row(p, y[r], (row + r) * layer->outputs + column, width);
    }
}
