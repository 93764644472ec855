/* The Python module. It checks every type, shape, stride and index before a kernel runs. */
#include "arrays.h"

enum { MOST_ROWS = 1 << 30, MOST_SETS = 16, MOST_BLOCKS = 1024 };

static const char *const FORMAT_NAMES[] = {"float32", "bfloat16", "int16", "int8"};
static bool present[MOST_SETS]; /* asked once, since a virtual machine traps CPUID */

static int to_set(PyObject *object, void *address) {
    const char *name = PyUnicode_AsUTF8AndSize(object, NULL);
    for (int i = 0; name && INSTRUCTION_SETS[i]; i++)
        if (!strcmp(INSTRUCTION_SETS[i]->name, name)) {
            *(const InstructionSet **)address = INSTRUCTION_SETS[i];
            return require(present[i], "this CPU", "lacks the instructions");
        }
    return require(false, "the instruction set", "is unknown");
}

/* The struct format of the values between two products. */
static const char *values_of(const InstructionSet *set) { return set->format == BFLOAT16 ? "H" : "f"; }

static int to_layer(PyObject *object, void *address) {
    long long inputs, outputs;
    int activation, precision, bfloat16;
    if (!PyArg_Parse(object, "(LLiip)", &inputs, &outputs, &activation, &precision, &bfloat16)) return 0;
    *(Layer *)address = (Layer){inputs, outputs, activation, precision, bfloat16, NULL};
    return require(1 <= inputs && inputs <= MOST_INPUTS && 1 <= outputs && outputs <= MOST_ROWS && 0 <= activation &&
                       activation < ACTIVATION_COUNT && 0 <= precision && precision < PRECISION_COUNT,
                   "the layer", "is out of range");
}

static PyObject *py_instruction_sets(PyObject *self, PyObject *args) {
    PyObject *list = PyList_New(0);
    for (int i = 0; list && INSTRUCTION_SETS[i]; i++) {
        const InstructionSet *set = INSTRUCTION_SETS[i];
        PyObject *entry = Py_BuildValue("ssO", set->name, FORMAT_NAMES[set->format], present[i] ? Py_True : Py_False);
        if (!entry || PyList_Append(list, entry)) Py_CLEAR(list);
        Py_XDECREF(entry);
    }
    return list;
}

static PyObject *py_layer_bytes(PyObject *self, PyObject *args) {
    const InstructionSet *set;
    Layer layer;
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&i", to_set, &set, to_layer, &layer, &threads)) return NULL;
    Py_ssize_t packed = set->packed_bytes(&layer), scratch = set->layer_scratch_bytes(&layer, threads);
    return Py_BuildValue("nn", packed, scratch);
}

static PyObject *py_pack(PyObject *self, PyObject *args) {
    const InstructionSet *set;
    Layer layer;
    PyObject *packed, *weight, *bias, *scratch;
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&OOOOi", to_set, &set, to_layer, &layer, &packed, &weight, &bias, &scratch,
                          &threads))
        return NULL;
    Held held = {0};
    int64_t rows = layer.outputs * (layer.activation == SWIGLU ? 2 : 1);
    layer.packed = hold_bytes(&held, packed, "packed", set->packed_bytes(&layer), WRITE);
    Matrix weights = hold(&held, weight, "weight", layer.bfloat16 ? "H" : "f", rows, layer.inputs, READ);
    const float *biases = hold(&held, bias, "bias", "f", rows, 0, OPTIONAL).data;
    void *memory = hold_bytes(&held, scratch, "scratch", set->layer_scratch_bytes(&layer, threads), WRITE);
    if (ready_to_run(&held, threads)) {
        Py_BEGIN_ALLOW_THREADS
        set->pack(&layer, weights, biases, memory, threads);
        Py_END_ALLOW_THREADS
    }
    return finish(&held);
}

static PyObject *py_linear(PyObject *self, PyObject *args) {
    const InstructionSet *set;
    Layer layer;
    PyObject *packed, *x, *norm_weight, *norm_bias, *out, *scratch;
    float eps;
    int centred, add, threads;
    if (!PyArg_ParseTuple(args, "O&O&OO(OOfp)OpOi", to_set, &set, to_layer, &layer, &packed, &x, &norm_weight,
                          &norm_bias, &eps, &centred, &out, &add, &scratch, &threads))
        return NULL;
    Held held = {0};
    layer.packed = hold_bytes(&held, packed, "packed", set->packed_bytes(&layer), READ);
    Matrix inputs = hold(&held, x, "x", "fH", ANY, layer.inputs, READ);
    const char *out_formats = add || set->format != BFLOAT16 ? "f" : "fH";
    Matrix outputs = hold(&held, out, "out", out_formats, inputs.rows, layer.outputs, WRITE);
    Norm norm = {.eps = eps, .centred = centred};
    norm.weight = hold(&held, norm_weight, "the norm's weight", "f", layer.inputs, 0, OPTIONAL).data;
    norm.bias = hold(&held, norm_bias, "the norm's bias", "f", layer.inputs, 0, OPTIONAL).data;
    void *memory = hold_bytes(&held, scratch, "scratch", set->layer_scratch_bytes(&layer, threads), WRITE);
    if (ready_to_run(&held, threads)) {
        Py_BEGIN_ALLOW_THREADS
        set->linear(&layer, inputs, norm, outputs, add, memory, threads);
        Py_END_ALLOW_THREADS
    }
    return finish(&held);
}

static bool heads_are_sound(int heads, int kv_heads, int size) {
    return 1 <= kv_heads && kv_heads <= heads && heads <= MOST_INPUTS && heads % kv_heads == 0 && 4 <= size &&
           size <= MOST_HEAD_SIZE && size % 4 == 0;
}

static int to_attention(PyObject *object, void *address) {
    int patches, heads, kv_heads, size, int8;
    if (!PyArg_Parse(object, "(iiiip)", &patches, &heads, &kv_heads, &size, &int8)) return 0;
    *(Attention *)address =
        (Attention){.patches = patches, .heads = heads, .kv_heads = kv_heads, .head_size = size, .int8 = int8};
    return require(1 <= patches && patches <= MOST_ROWS && heads_are_sound(heads, kv_heads, size),
                   "the attention's shape", "is out of range");
}

static void check_reach(const Attention *a) {
    int64_t left = a->patches;
    for (int64_t i = 0; i < a->segments; left -= a->lengths[i++])
        if (!require(1 <= a->lengths[i] && a->lengths[i] <= left, "lengths", "do not add up")) return;
    require(left == 0, "lengths", "do not add up");
    bool inside = true;
    for (int64_t i = 0; i < a->patches; i++) inside &= 0 <= a->order[i] && a->order[i] < a->patches;
    require(inside, "order", "is out of range");
}

static PyObject *py_attention_bytes(PyObject *self, PyObject *args) {
    const InstructionSet *set;
    Attention attention;
    if (!PyArg_ParseTuple(args, "O&O&", to_set, &set, to_attention, &attention)) return NULL;
    return PyLong_FromSize_t(set->attention_scratch_bytes(&attention));
}

static PyObject *py_attend(PyObject *self, PyObject *args) {
    const InstructionSet *set;
    Attention a;
    PyObject *qkv, *order, *lengths, *cos, *sin, *sinks, *out, *scratch;
    int radius, threads;
    if (!PyArg_ParseTuple(args, "O&O&OOOi(OO)OOOi", to_set, &set, to_attention, &a, &qkv, &order, &lengths, &radius,
                          &cos, &sin, &sinks, &out, &scratch, &threads))
        return NULL;
    Held held = {0};
    a.qkv = hold(&held, qkv, "qkv", values_of(set), a.patches, (a.heads + 2 * a.kv_heads) * a.head_size, READ).data;
    a.out = hold(&held, out, "out", values_of(set), a.patches, a.heads * a.head_size, WRITE).data;
    a.order = hold(&held, order, "order", "lq", a.patches, 0, READ).data;
    Matrix segments = hold(&held, lengths, "lengths", "lq", ANY, 0, READ);
    a.lengths = segments.data, a.segments = segments.rows, a.radius = radius;
    a.cos = hold(&held, cos, "cos", "f", a.patches, a.head_size / 2, OPTIONAL).data;
    a.sin = hold(&held, sin, "sin", "f", a.patches, a.head_size / 2, a.cos ? READ : OPTIONAL).data;
    a.sinks = hold(&held, sinks, "sinks", "f", a.heads, 0, OPTIONAL).data;
    void *memory = hold_bytes(&held, scratch, "scratch", set->attention_scratch_bytes(&a), WRITE);
    if (require(radius >= 0, "radius", "is negative")) check_reach(&a);
    if (ready_to_run(&held, threads)) {
        Py_BEGIN_ALLOW_THREADS
        set->attend(&a, memory, threads);
        Py_END_ALLOW_THREADS
    }
    return finish(&held);
}

static int to_decoder(PyObject *object, void *address) {
    Decoder *d = address;
    int blocks, heads, kv_heads, size;
    if (!PyArg_Parse(object, "(iiiifO&O&O&O&O&)", &blocks, &heads, &kv_heads, &size, &d->eps, to_layer, &d->qkv,
                     to_layer, &d->proj, to_layer, &d->up, to_layer, &d->down, to_layer, &d->head))
        return 0;
    d->blocks = blocks, d->heads = heads, d->kv_heads = kv_heads, d->head_size = size;
    int64_t width = d->qkv.inputs;
    return require(1 <= blocks && blocks <= MOST_BLOCKS && heads_are_sound(heads, kv_heads, size) &&
                       d->qkv.outputs == (d->heads + 2 * d->kv_heads) * size && d->proj.inputs == d->heads * size &&
                       d->proj.outputs == width && d->up.inputs == width && d->down.inputs == d->up.outputs &&
                       d->down.outputs == width && d->head.inputs == width,
                   "the decoder's shape", "is out of range");
}

static PyObject *py_decoder_bytes(PyObject *self, PyObject *args) {
    const InstructionSet *set;
    Decoder decoder;
    int rows, threads;
    if (!PyArg_ParseTuple(args, "O&O&ii", to_set, &set, to_decoder, &decoder, &rows, &threads)) return NULL;
    Py_ssize_t cache = set->cache_bytes(&decoder), scratch = set->step_scratch_bytes(&decoder, rows, threads);
    return Py_BuildValue("nn", cache, scratch);
}

static void check_indexes(const int64_t *indexes, int64_t count, int64_t limit, const char *name) {
    for (int64_t i = 0; i < count; i++) require(0 <= indexes[i] && indexes[i] < limit, name, "is out of range");
}

static void hold_spans(Held *held, PyObject *list, int64_t page_count, Span *spans, Step *step) {
    step->spans = spans, step->span_count = PyList_Size(list);
    int64_t left = step->x.rows;
    for (int64_t i = 0; require(step->span_count <= MOST_SPANS, "spans", "are too many") && i < step->span_count; i++) {
        PyObject *object;
        int start, rows;
        if (!PyArg_Parse(PyList_GetItem(list, i), "(Oii)", &object, &start, &rows) ||
            !require(0 <= start && start <= MOST_ROWS && 1 <= rows && rows <= left, "spans", "do not add up"))
            return;
        Matrix table = hold(held, object, "a block table", "lq", parts_of((int64_t)start + rows, PAGE), 0, READ);
        check_indexes(table.data, table.rows, page_count, "a block table");
        spans[i] = (Span){table.data, start, rows};
        left -= rows;
    }
    require(left == 0, "spans", "do not add up");
}

static PyObject *py_decode(PyObject *self, PyObject *args) {
    const InstructionSet *set;
    Decoder d;
    PyObject *packed[5], *norms, *qk_norms, *head_rows, *x, *deepstack, *cos, *sin, *pages, *list;
    PyObject *output_indexes, *logits, *scratch;
    int threads;
    if (!PyArg_ParseTuple(args, "O&O&(OOOOOOOO)OO(OO)OO!(OO)Oi", to_set, &set, to_decoder, &d, packed, packed + 1,
                          packed + 2, packed + 3, packed + 4, &norms, &qk_norms, &head_rows, &x, &deepstack, &cos, &sin,
                          &pages, &PyList_Type, &list, &output_indexes, &logits, &scratch, &threads))
        return NULL;
    Held held = {0};
    Layer *layers[] = {&d.qkv, &d.proj, &d.up, &d.down, &d.head};
    for (int i = 0; i < 5; i++) {
        size_t bytes = set->packed_bytes(layers[i]) * (layers[i] == &d.head ? 1 : d.blocks);
        layers[i]->packed = hold_bytes(&held, packed[i], "packed", bytes, READ);
    }
    int64_t width = d.qkv.inputs;
    d.norms = hold(&held, norms, "norms", "f", 2 * d.blocks + 1, width, READ).data;
    d.qk_norms = hold(&held, qk_norms, "qk_norms", "f", 2 * d.blocks, d.head_size, OPTIONAL).data;
    d.head_rows = hold(&held, head_rows, "head_rows", "fH", d.head.outputs, width, READ);

    Step step = {.x = hold(&held, x, "x", "f", ANY, width, WRITE)};
    Span spans[MOST_SPANS];
    step.deepstack = hold(&held, deepstack, "deepstack", "f", ANY, width, OPTIONAL);
    step.cos = hold(&held, cos, "cos", "f", step.x.rows, d.head_size / 2, READ).data;
    step.sin = hold(&held, sin, "sin", "f", step.x.rows, d.head_size / 2, READ).data;
    step.logits = hold(&held, logits, "logits", "f", ANY, d.head.outputs, WRITE | OPTIONAL);
    require(step.logits.rows <= step.x.rows, "logits", "has the wrong shape");
    int use = step.logits.rows ? READ : OPTIONAL;
    Matrix outputs = hold(&held, output_indexes, "output_indexes", "lq", step.logits.rows, 0, use);
    check_indexes(step.output_indexes = outputs.data, outputs.rows, step.x.rows, "output_indexes");
    require(step.deepstack.rows % larger(1, step.x.rows) == 0, "deepstack", "has the wrong shape");
    Matrix pool = hold(&held, pages, "pages", "B", ANY, 0, WRITE);
    require((uintptr_t)(step.pages = pool.data) % ALIGNMENT == 0, "pages", "is not aligned");
    hold_spans(&held, list, pool.rows / set->cache_bytes(&d), spans, &step);
    void *memory = hold_bytes(&held, scratch, "scratch", set->step_scratch_bytes(&d, step.x.rows, threads), WRITE);
    if (ready_to_run(&held, threads)) {
        Py_BEGIN_ALLOW_THREADS
        set->decode(&d, &step, memory, threads);
        Py_END_ALLOW_THREADS
    }
    return finish(&held);
}

static PyMethodDef methods[] = {
    {"instruction_sets", py_instruction_sets, METH_NOARGS, NULL},
    {"layer_bytes", py_layer_bytes, METH_VARARGS, NULL},
    {"pack", py_pack, METH_VARARGS, NULL},
    {"linear", py_linear, METH_VARARGS, NULL},
    {"attention_bytes", py_attention_bytes, METH_VARARGS, NULL},
    {"attend", py_attend, METH_VARARGS, NULL},
    {"decoder_bytes", py_decoder_bytes, METH_VARARGS, NULL},
    {"decode", py_decode, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    for (int i = 0; INSTRUCTION_SETS[i]; i++) present[i] = INSTRUCTION_SETS[i]->supported();
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntMacro(module, MOST_INPUTS) || PyModule_AddIntMacro(module, MOST_HEAD_SIZE) ||
                   PyModule_AddIntMacro(module, ALIGNMENT) || PyModule_AddIntMacro(module, PAGE)))
        Py_CLEAR(module);
    return module;
}
