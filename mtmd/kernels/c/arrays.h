/* Borrowing Python's arrays, with a check of each one's type, shape and stride. */
#pragma once

#define Py_LIMITED_API 0x030C0000
#include <Python.h>
#include <string.h>

#include "kernels.h"

enum { MOST_SPANS = 256, MOST_ARRAYS = MOST_SPANS + 24, MOST_THREADS = 1024, ANY = -1 };
enum { READ = 0, WRITE = 1, OPTIONAL = 2 };

/* The buffers that one call holds. Once a check fails, the later ones do nothing. */
typedef struct {
    Py_buffer views[MOST_ARRAYS];
    int count;
} Held;

static bool require(bool condition, const char *name, const char *complaint) {
    if (!condition && !PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "%s %s", name, complaint);
    return !PyErr_Occurred();
}

/* Holds an array of one of the struct `formats`: a vector when `cols` is 0, or else a matrix.
 * bfloat16 has no format, so it comes as 'H'. */
static Matrix hold(Held *held, PyObject *object, const char *name, const char *formats, int64_t rows,
                   int64_t cols, int use) {
    Py_buffer *view = &held->views[held->count];
    if (PyErr_Occurred() || (use & OPTIONAL && object == Py_None) ||
        PyObject_GetBuffer(object, view, use & WRITE ? PyBUF_RECORDS : PyBUF_RECORDS_RO))
        return (Matrix){0};
    held->count++;
    bool sound =
        require(strlen(view->format) == 1 && strchr(formats, view->format[0]), name, "has the wrong type") &&
        require(view->ndim == (cols ? 2 : 1) && (rows == ANY || view->shape[0] == rows) &&
                    (cols <= 0 || view->shape[1] == cols) && view->len > 0, name, "has the wrong shape") &&
        require(PyBuffer_IsContiguous(view, 'C'), name, "is not contiguous") &&
        require((uintptr_t)view->buf % view->itemsize == 0, name, "is not aligned");
    if (!sound) return (Matrix){0};
    return (Matrix){view->buf, view->shape[0], cols ? view->shape[1] : 1, view->format[0] == 'H'};
}

static void *hold_bytes(Held *held, PyObject *object, const char *name, size_t least, int use) {
    Matrix bytes = hold(held, object, name, "B", ANY, 0, use);
    require((size_t)bytes.rows >= least, name, "is too small");
    require((uintptr_t)bytes.data % ALIGNMENT == 0, name, "is not aligned");
    return bytes.data;
}

static bool ready_to_run(const Held *held, int threads) {
    for (const Py_buffer *a = held->views; a < held->views + held->count; a++)
        for (const Py_buffer *b = held->views; b < a; b++)
            require((char *)a->buf + a->len <= (char *)b->buf || (char *)b->buf + b->len <= (char *)a->buf,
                    "an array", "overlaps another");
    return require(1 <= threads && threads <= MOST_THREADS, "threads", "is out of range");
}

static PyObject *finish(Held *held) {
    while (held->count) PyBuffer_Release(&held->views[--held->count]);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}
