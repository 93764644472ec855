/* Checks each instruction set that this CPU has against plain C in double precision, and prints its name.
 * It needs no Python, so it can be cross-compiled and run under an emulator. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../../mtmd/kernels/c/kernels.h"

enum { CASES = 48, THREADS = 3 };
static const double TOLERANCES[] = {[FLOAT32] = 1e-5, [BFLOAT16] = 1e-2, [INT16] = 2e-3, [INT8] = 4e-2};

static uint64_t seed;
static int64_t below(int64_t count) {
    return ((seed = seed * 6364136223846793005u + 1442695040888963407u) >> 33) % count;
}
#define ONE_OF(...) ((int64_t[]){__VA_ARGS__})[below(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))]

static void *blocks[64];
static int block_count;

/* Memory starts as NaNs, so that what a kernel forgets to write shows. */
static void *allocate(size_t bytes) {
    void *memory = blocks[block_count++] = aligned_alloc(ALIGNMENT, rounded_up(bytes, ALIGNMENT));
    return memset(memory, 0xff, bytes);
}

static Matrix matrix(int64_t rows, int64_t cols, bool bfloat16) {
    return (Matrix){allocate(rows * cols * (bfloat16 ? 2 : 4)), rows, cols, bfloat16};
}

static double at(Matrix m, int64_t row, int64_t col) {
    float value;
    int64_t i = row * m.cols + col;
    uint32_t bits = m.bfloat16 ? (uint32_t)((uint16_t *)m.data)[i] << 16 : ((uint32_t *)m.data)[i];
    memcpy(&value, &bits, 4);
    return value;
}

static Matrix noise(int64_t rows, int64_t cols, bool bfloat16, double deviation) {
    Matrix m = matrix(rows, cols, bfloat16);
    for (int64_t i = 0; i < rows * cols; i++) {
        float value = (below(2001) + below(2001) + below(2001) - 3000) * 1e-3 * deviation;
        memcpy((char *)m.data + i * (bfloat16 ? 2 : 4), (char *)&value + (bfloat16 ? 2 : 0), bfloat16 ? 2 : 4);
    }
    return m;
}

static double relative_error(Matrix ours, const double *expected) {
    double error = 0, size = 0;
    for (int64_t i = 0; i < ours.rows * ours.cols; i++)
        error += pow(at(ours, 0, i) - expected[i], 2), size += pow(expected[i], 2);
    return sqrt(error / size);
}

static void plain_norm(Matrix x, int64_t row, Norm norm, double *to) {
    double mean = 0, squares = 0;
    for (int64_t i = 0; i < x.cols; i++) mean += (to[i] = at(x, row, i)) / x.cols * norm.centred;
    for (int64_t i = 0; i < x.cols; i++) squares += pow(to[i] - mean, 2) / x.cols;
    for (int64_t i = 0; i < x.cols && norm.weight; i++)
        to[i] = (to[i] - mean) / sqrt(squares + norm.eps) * norm.weight[i] + (norm.bias ? norm.bias[i] : 0);
}

static double plain_product(const double *x, Matrix weight, const float *bias, int64_t output) {
    double sum = bias ? bias[output] : 0;
    for (int64_t i = 0; i < weight.cols; i++) sum += x[i] * at(weight, output, i);
    return sum;
}

static double linear_error(const InstructionSet *set, Precision precision) {
    int64_t rows = ONE_OF(1, 5, 6, 7, 40, 1031), inputs = rows > 40 ? 24 : ONE_OF(24, 64, 75, 588, 1300);
    Layer layer = {inputs, ONE_OF(15, 16, 64, 100), below(ACTIVATION_COUNT), precision, below(2)};
    bool add = !layer.activation && below(2), bfloat16 = set->format == BFLOAT16;
    Matrix weight =
        noise(layer.outputs * (layer.activation == SWIGLU ? 2 : 1), inputs, layer.bfloat16, 1 / sqrt(inputs));
    Matrix x = noise(rows, inputs, bfloat16 && below(2), 1);
    Matrix out = add ? noise(rows, layer.outputs, false, 1) : matrix(rows, layer.outputs, bfloat16 && below(2));
    const float *bias = below(2) ? noise(1, weight.rows, false, 1).data : NULL;
    Norm norm = {0};
    if (below(3))
        norm = (Norm){noise(1, inputs, false, 1).data, bias ? noise(1, inputs, false, 1).data : NULL, 1e-6, below(2)};

    double *expected = allocate(rows * layer.outputs * 8), *normed = allocate(inputs * 8);
    for (int64_t row = 0; row < rows; row++) {
        plain_norm(x, row, norm, normed);
        for (int64_t col = 0; col < layer.outputs; col++) {
            double y = plain_product(normed, weight, bias, col);
            if (layer.activation == SWIGLU)
                y *= plain_product(normed, weight, bias, col + layer.outputs) / (1 + exp(-y));
            if (layer.activation == GELU) y *= (1 + erf(y / sqrt(2))) / 2;
            if (layer.activation == QUICK_GELU) y /= 1 + exp(-1.702 * y);
            if (layer.activation == GELU_TANH) y *= (1 + tanh(sqrt(2 / M_PI) * (y + 0.044715 * y * y * y))) / 2;
            expected[row * layer.outputs + col] = y + (add ? at(out, row, col) : 0);
        }
    }
    layer.packed = allocate(set->packed_bytes(&layer));
    void *scratch = allocate(set->layer_scratch_bytes(&layer, THREADS));
    set->pack(&layer, weight, bias, scratch, THREADS);
    set->linear(&layer, x, norm, out, add, scratch, THREADS);
    return relative_error(out, expected);
}

/* Returns the heads of every patch, with queries and keys rotated. */
static double *plain_rope(const Attention *a, Matrix qkv) {
    double *heads = allocate(qkv.rows * qkv.cols * 8);
    for (int64_t i = 0, half = a->head_size / 2; i < qkv.rows * qkv.cols; i++) {
        int64_t angle = i / qkv.cols * half + i % half, sign = i % a->head_size < half ? -1 : 1;
        bool turns = a->cos && i % qkv.cols < (a->heads + a->kv_heads) * a->head_size;
        heads[i] =
            turns ? at(qkv, 0, i) * a->cos[angle] + sign * at(qkv, 0, i - sign * half) * a->sin[angle] : at(qkv, 0, i);
    }
    return heads;
}

static void plain_query(const Attention *a, const double *heads, int64_t query, int64_t first, int64_t end,
                        double *out) {
    int64_t size = a->head_size, width = (a->heads + 2 * a->kv_heads) * size;
    for (int64_t head = 0; head < a->heads; head++) {
        const double *q = heads + a->order[query] * width + head * size;
        double total = a->sinks ? exp(a->sinks[head]) : 0, *sums = out + (a->order[query] * a->heads + head) * size;
        memset(sums, 0, size * 8);
        for (int64_t key = larger(first, query - a->radius); key < smaller(end, query + a->radius + 1); key++) {
            const double *k = heads + a->order[key] * width + (a->heads + head / (a->heads / a->kv_heads)) * size;
            double logit = 0;
            for (int64_t d = 0; d < size; d++) logit += q[d] * k[d];
            double weight = exp(logit / sqrt(size));
            total += weight;
            for (int64_t d = 0; d < size; d++) sums[d] += weight * k[a->kv_heads * size + d];
        }
        for (int64_t d = 0; d < size; d++) sums[d] /= total;
    }
}

static double attention_error(const InstructionSet *set, bool int8) {
    int64_t lengths[] = {ONE_OF(1, 15, 65, 150), ONE_OF(1, 2, 17), ONE_OF(3, 40)};
    Attention a = {
        .kv_heads = ONE_OF(1, 1, 2), .head_size = ONE_OF(8, 64, 72, 80, 128), .int8 = int8, .lengths = lengths};
    a.heads = a.kv_heads * ONE_OF(1, 2, 3), a.segments = ONE_OF(1, 2, 3), a.radius = ONE_OF(0, 1, 24, 64, 999, 999);
    for (int64_t i = 0; i < a.segments; i++) a.patches += lengths[i];
    int64_t *order = allocate(a.patches * 8), angles = a.patches * a.head_size / 2;
    for (int64_t i = 0; i < a.patches; i++) {
        int64_t other = below(i + 1);
        order[i] = order[other], order[other] = i;
    }
    float *cosines = allocate(angles * 4), *sines = allocate(angles * 4);
    for (int64_t i = 0; i < angles; i++) {
        double angle = below(1000);
        cosines[i] = cos(angle), sines[i] = sin(angle);
    }
    if (below(2)) a.cos = cosines, a.sin = sines;
    if (below(2)) a.sinks = noise(1, a.heads, false, 3).data;
    Matrix qkv = noise(a.patches, (a.heads + 2 * a.kv_heads) * a.head_size, set->format == BFLOAT16, 1);
    Matrix out = matrix(a.patches, a.heads * a.head_size, qkv.bfloat16);
    a.order = order, a.qkv = qkv.data, a.out = out.data;

    double *expected = allocate(out.rows * out.cols * 8), *heads = plain_rope(&a, qkv);
    for (int64_t i = 0, first = 0; i < a.segments; first += lengths[i++])
        for (int64_t query = first; query < first + lengths[i]; query++)
            plain_query(&a, heads, query, first, first + lengths[i], expected);
    set->attend(&a, allocate(set->attention_scratch_bytes(&a)), THREADS);
    return relative_error(out, expected);
}

static Layer packed_noise(const InstructionSet *set, Layer layer, Matrix *weight) {
    int64_t rows = layer.outputs * (layer.activation == SWIGLU ? 2 : 1);
    *weight = noise(rows, layer.inputs, layer.bfloat16, 1 / sqrt(layer.inputs));
    layer.packed = allocate(set->packed_bytes(&layer));
    set->pack(&layer, *weight, NULL, allocate(set->layer_scratch_bytes(&layer, THREADS)), THREADS);
    return layer;
}

/* The logits of a decoder of one block. `weights` has its five layers, and `x` is overwritten. */
static double *plain_decoder(const Decoder *d, const Matrix *weights, Matrix x, const float *cos, const float *sin) {
    Matrix qkv = matrix(x.rows, d->qkv.outputs, false);
    int64_t *order = allocate(x.rows * 8), heads_width = d->proj.inputs, ffn_width = d->up.outputs;
    double normed[x.cols], hidden[ffn_width], *attended = allocate(x.rows * heads_width * 8);
    double *logits = allocate(x.rows * d->head.outputs * 8);
    for (int64_t row = 0; row < x.rows; row++) {
        order[row] = row;
        plain_norm(x, row, (Norm){d->norms, NULL, d->eps}, normed);
        for (int64_t i = 0; i < qkv.cols; i++)
            ((float *)qkv.data)[row * qkv.cols + i] = plain_product(normed, weights[0], NULL, i);
    }
    Attention a = {.heads = d->heads, .kv_heads = d->kv_heads, .head_size = d->head_size, .cos = cos, .sin = sin};
    a.order = order, a.radius = x.rows;
    double *heads = plain_rope(&a, qkv);
    for (int64_t row = 0; row < x.rows; row++) {
        float *own = (float *)x.data + row * x.cols;
        plain_query(&a, heads, row, 0, row + 1, attended);
        for (int64_t i = 0; i < x.cols; i++) own[i] += plain_product(attended + row * heads_width, weights[1], NULL, i);
        plain_norm(x, row, (Norm){d->norms + x.cols, NULL, d->eps}, normed);
        for (int64_t i = 0; i < ffn_width; i++) {
            double gate = plain_product(normed, weights[2], NULL, i);
            hidden[i] = gate / (1 + exp(-gate)) * plain_product(normed, weights[2], NULL, i + ffn_width);
        }
        for (int64_t i = 0; i < x.cols; i++) own[i] += plain_product(hidden, weights[3], NULL, i);
        plain_norm(x, row, (Norm){d->norms + 2 * x.cols, NULL, d->eps}, normed);
        for (int64_t i = 0; i < d->head.outputs; i++)
            logits[row * d->head.outputs + i] = plain_product(normed, weights[4], NULL, i);
    }
    return logits;
}

/* A text in steps of any length, against the plain decoder. Steps of other lengths must give the same bits. */
static double decoder_error(const InstructionSet *set, Precision precision) {
    Decoder d = {1, .kv_heads = ONE_OF(1, 2), .head_size = ONE_OF(8, 64, 72, 128), .eps = 1e-6};
    d.heads = d.kv_heads * ONE_OF(1, 3);
    int64_t rows = ONE_OF(1, 20, 70), width = ONE_OF(24, 75), ffn = 40, vocabulary = 50, half = d.head_size / 2;
    bool bfloat16 = below(2);
    Matrix weights[5];
    Layer *layers[] = {&d.qkv, &d.proj, &d.up, &d.down, &d.head};
    int64_t sizes[][2] = {
        {width, (d.heads + 2 * d.kv_heads) * d.head_size}, {d.heads * d.head_size, width}, {width, ffn}, {ffn, width},
        {width, vocabulary}};
    for (int i = 0; i < 5; i++) {
        Layer layer = {sizes[i][0], sizes[i][1], i == 2 ? SWIGLU : NO_ACTIVATION, i == 4 ? BYTES : precision, bfloat16};
        *layers[i] = packed_noise(set, layer, weights + i);
    }
    d.norms = noise(3, width, false, 1).data, d.head_rows = weights[4];
    float *cosines = allocate(rows * half * 4), *sines = allocate(rows * half * 4);
    for (int64_t i = 0; i < rows * half; i++) cosines[i] = cos(i), sines[i] = sin(i);

    Matrix x = noise(rows, width, false, 1), copy = matrix(rows, width, false), logits[2];
    size_t cache_bytes = 2 * set->cache_bytes(&d);
    int64_t output_indexes[rows];
    for (int64_t i = 0; i < rows; i++) output_indexes[i] = i;
    void *scratch = allocate(set->step_scratch_bytes(&d, rows, THREADS));
    for (int run = 0; run < 2; run++) {
        char *pages = memset(allocate(cache_bytes), 0, cache_bytes);
        Span span = {(int64_t[]){run, 1 - run}};
        logits[run] = matrix(rows, vocabulary, false);
        memcpy(copy.data, x.data, rows * width * 4);
        for (; (span.rows = smaller(ONE_OF(1, 2, 5, 13, 67), rows - span.start)); span.start += span.rows) {
            Step step = {{(float *)copy.data + span.start * width, span.rows, width},
                         {(float *)logits[run].data + span.start * vocabulary, span.rows, vocabulary},
                         .cos = cosines + span.start * half, .sin = sines + span.start * half, &span, 1,
                         pages, output_indexes};
            set->decode(&d, &step, scratch, run ? THREADS : 1);
        }
    }
    if (memcmp(logits[0].data, logits[1].data, rows * vocabulary * 4)) return INFINITY;
    return relative_error(logits[0], plain_decoder(&d, weights, x, cosines, sines));
}

static bool passes(const InstructionSet *set, const char *kernel, int number, double error, Format format) {
    while (block_count) free(blocks[--block_count]);
    if (error < TOLERANCES[format]) return true;
    fprintf(stderr, "%s: %s, case %d: a relative error of %g\n", set->name, kernel, number, error);
    return false;
}

int main(void) {
    bool sound = true;
    for (const InstructionSet *const *set = INSTRUCTION_SETS; *set; set++) {
        if (!(*set)->supported()) continue;
        for (int number = seed = 0; number < CASES; number++) {
            Precision precision = number % PRECISION_COUNT;
            Format format = precision == BYTES ? INT8 : (*set)->format;
            sound &= passes(*set, "linear", number, linear_error(*set, precision), format);
            sound &= passes(*set, "attention", number, attention_error(*set, precision == BYTES), format);
        }
        for (int number = 0; number < CASES / 4; number++) {
            bool int8 = number % 2;
            double error = decoder_error(*set, int8 ? BYTES : USUAL);
            sound &= passes(*set, "decoder", number, error, int8 ? INT8 : (*set)->format);
        }
        puts((*set)->name);
    }
    return !sound;
}
