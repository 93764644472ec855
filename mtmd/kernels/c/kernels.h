/* What the Python module may call. Arguments are trusted here: module.c has checked them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    MOST_INPUTS = 32768, /* a row fits on the stack, and its int8 sums fit 32 bits */
    MOST_HEAD_SIZE = 128,
    ALIGNMENT = 64,
    PAGE = 64, /* the tokens in a page of the KV cache */
};

/* What a product multiplies. A 32-bit word holds one, two or four such numbers. */
typedef enum { FLOAT32, BFLOAT16, INT16, INT8 } Format;

/* What a layer asks for. Each instruction set has a format for each. */
typedef enum { USUAL, FLOATS, BYTES, PRECISION_COUNT } Precision;

typedef enum { NO_ACTIVATION, SWIGLU, GELU, GELU_TANH, QUICK_GELU, ACTIVATION_COUNT } Activation;

/* Contiguous rows of float32 or bfloat16. */
typedef struct {
    void *data;
    int64_t rows, cols;
    bool bfloat16;
} Matrix;

typedef struct {
    const float *weight, *bias; /* no weight: no norm */
    float eps;
    bool centred;
} Norm;

typedef struct {
    int64_t inputs, outputs; /* outputs after the activation */
    Activation activation;
    Precision precision;
    bool bfloat16; /* the type that the weights come in */
    void *packed;
} Layer;

typedef struct {
    const void *qkv;
    void *out;
    int64_t patches, heads, kv_heads, head_size;
    bool int8;
    const int64_t *order, *lengths;
    int64_t segments, radius;
    const float *cos, *sin, *sinks; /* each may be absent */
} Attention;

/* A Llama-shaped text model. Each of its four layers is the first block's, and the other blocks' lie behind it. */
typedef struct {
    int64_t blocks, heads, kv_heads, head_size;
    Layer qkv, proj, up, down, head;
    const float *norms;    /* two a block, and the last */
    const float *qk_norms; /* two a block, or absent */
    float eps;
    Matrix head_rows; /* the head's weights as they are stored */
} Decoder;

/* The adjacent rows of a step that continue one sequence from its token `start`. */
typedef struct {
    const int64_t *block_table; /* the index in `pages` of each of its pages */
    int64_t start, rows;
} Span;

typedef struct {
    Matrix x, logits; /* x is overwritten. The logits may have no rows. */
    Matrix deepstack; /* as many rows as x for each of the first blocks, to add to its output */
    const float *cos, *sin;
    const Span *spans;
    int64_t span_count;
    char *pages;                   /* the KV cache */
    const int64_t *output_indexes; /* for each row of the logits, its row of x, in ascending order */
} Step;

/* The drivers, compiled for one instruction set. */
typedef struct {
    const char *name;
    Format format; /* the usual one. Values between products are bfloat16 if this is, and else float32. */
    bool (*supported)(void);
    size_t (*packed_bytes)(const Layer *layer);
    size_t (*layer_scratch_bytes)(const Layer *layer, int threads);
    void (*pack)(const Layer *layer, Matrix weight, const float *bias, void *scratch, int threads);
    void (*linear)(const Layer *layer, Matrix x, Norm norm, Matrix out, bool add, void *scratch, int threads);
    size_t (*attention_scratch_bytes)(const Attention *attention);
    void (*attend)(const Attention *attention, void *scratch, int threads);
    size_t (*cache_bytes)(const Decoder *decoder); /* for one page of tokens */
    size_t (*step_scratch_bytes)(const Decoder *decoder, int64_t rows, int threads);
    void (*decode)(const Decoder *decoder, const Step *step, void *scratch, int threads);
} InstructionSet;

/* Those of this architecture, slowest first, and then NULL. */
extern const InstructionSet *const INSTRUCTION_SETS[];

/* Calls `task` for each index below `count`. A thread takes runs of neighbours, and has its own `worker`. */
typedef void Task(const void *context, int64_t index, int worker);
void run_tasks(Task *task, const void *context, int64_t count, int threads);

/* Calls `lead` once, while the other threads stand by for its `run_tasks`, which then cost almost nothing. */
void run_with_team(void (*lead)(const void *context), const void *context, int threads);

static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t parts_of(int64_t count, int64_t size) { return (count + size - 1) / size; }
static inline int64_t rounded_up(int64_t count, int64_t size) { return parts_of(count, size) * size; }
