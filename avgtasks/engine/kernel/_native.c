/* The kernel as a Python module. __init__.py is its one caller, and _native.pyi has its types. */

#include <Python.h>
#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if FLT_EVAL_METHOD > 0 && FLT_EVAL_METHOD != 16 || __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "This platform would give other bits than torch."
#endif

#include "halves.h"

/* A block's values and sums stay in the first-level cache. */
enum { BLOCK = 64, MOST_TERMS = 8 };
/* How many sums a sign election keeps for each element. Anything else keeps one. */
enum { ELECTION_SUMS = 5 };
enum { FP16, BF16, FP32, FP64, KINDS };
enum { KEEP_ALL, CUTOFF, DRAW };
static const int ITEM_SIZE[KINDS] = {2, 2, 4, 8};
static const double LARGEST[KINDS] = {65504, 0x1.FEp127, FLT_MAX, DBL_MAX};
/* As in jobs.py. */
static const uint32_t DRAW_STEP = 0x9E3779B9, DRAW_MIXERS[2] = {0x7FEB352D, 0x846CA68B};

typedef struct {
    void *data;
    int kind;
} Array;

typedef struct {
    Array input;
    double weight;
    int thinning;
    double magnitude; /* of a cutoff */
    long long limit;  /* a cutoff's end, or a draw's bound */
    unsigned int key; /* of a draw */
} Term;

/* Some of a chunk's terms. The call with the last of them has the result. */
typedef struct {
    Py_ssize_t count;
    long long start;
    Term terms[MOST_TERMS];
    int term_count, is_first, is_wide, elects, divides;
    Array base, result; /* a mean has no base */
    void *carried;      /* the sums between calls, if there are several */
    /* The divisor of a mean, or the least one of an election. */
    double divisor, scale, base_factor;
} Call;

/* A look at the magnitudes of some differences. A magnitude's bin is its bits >> shift. */
typedef struct {
    Py_ssize_t count, found;
    Array input, base;
    int is_wide, shift;
    long long chosen;
    /* Either the count of each bin, or the indexes and bits of what is in the chosen one. */
    int64_t *counts, *indexes;
    void *bits;
} Scan;

#define REAL float
#define REAL_MAX FLT_MAX
#define MASK int32_t
#define ABS fabsf
#define FOR_16_BITS(value) (value)
#define NAME(name) name##_32
#include "arithmetic.h"

#define REAL double
#define REAL_MAX DBL_MAX
#define MASK int64_t
#define ABS fabs
#define FOR_16_BITS rounded_to_odd
#define NAME(name) name##_64
#include "arithmetic.h"

/* Everything above is inlined into each of these, and so compiled once more for AVX2. */

static bool combine_portable(const Call *call) {
    return call->is_wide ? combine_64(call, false) : combine_32(call, false);
}

WITH_AVX2 static bool combine_avx2(const Call *call) {
    return call->is_wide ? combine_64(call, true) : combine_32(call, true);
}

static void widen_portable(Array from, Array to, Py_ssize_t count) {
    to.kind == FP64 ? widen_64(from, count, to.data, false) : widen_32(from, count, to.data, false);
}

WITH_AVX2 static void widen_avx2(Array from, Array to, Py_ssize_t count) {
    to.kind == FP64 ? widen_64(from, count, to.data, true) : widen_32(from, count, to.data, true);
}

static void scan_portable(Scan *scan) {
    scan->is_wide ? scan_64(scan, false) : scan_32(scan, false);
}

WITH_AVX2 static void scan_avx2(Scan *scan) {
    scan->is_wide ? scan_64(scan, true) : scan_32(scan, true);
}

/* Whether the AVX2 variant can run. It is set when the module is loaded. */
static bool can_use_avx2;

static bool has_avx2_and_f16c(void) {
#ifdef __x86_64__
    /* A virtual machine may offer one without the other. Not every compiler knows F16C by name. */
    unsigned int eax, ebx, ecx, edx;
    bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    return has_f16c && __builtin_cpu_supports("avx2");
#else
    return false;
#endif
}

/* The buffers that a call holds while it runs without the GIL. */
typedef struct {
    Py_buffer views[MOST_TERMS + 3];
    int count;
} Held;

static void *hold(Held *held, PyObject *buffer, Py_ssize_t items, Py_ssize_t size, int flags) {
    Py_buffer *view = &held->views[held->count];
    if (PyObject_GetBuffer(buffer, view, flags) < 0) return NULL;
    held->count++;
    if (items < 0 || items > view->len / size || (uintptr_t)view->buf % (size < 8 ? size : 8)) {
        PyErr_SetString(PyExc_ValueError, "a buffer is too short, or not aligned");
        return NULL;
    }
    return view->buf;
}

/* Takes an array from a (buffer, kind) pair. */
static bool hold_array(Held *held, PyObject *pair, Py_ssize_t count, int flags, Array *array) {
    PyObject *buffer;
    if (!PyArg_ParseTuple(pair, "Oi", &buffer, &array->kind)) return false;
    if (array->kind < 0 || array->kind >= KINDS) {
        PyErr_SetString(PyExc_ValueError, "an unknown kind of array");
        return false;
    }
    return (array->data = hold(held, buffer, count, ITEM_SIZE[array->kind], flags)) != NULL;
}

static void release(Held *held) {
    while (held->count) PyBuffer_Release(&held->views[--held->count]);
}

static bool hold_terms(Held *held, PyObject *terms, Call *call) {
    if (PyList_Size(terms) < 1 || PyList_Size(terms) > MOST_TERMS) {
        PyErr_SetString(PyExc_ValueError, "no terms, or too many");
        return false;
    }
    for (; call->term_count < PyList_Size(terms); call->term_count++) {
        Term *term = &call->terms[call->term_count];
        PyObject *input, *given = PyList_GetItem(terms, call->term_count);
        if (!PyArg_ParseTuple(given, "Od|idLI", &input, &term->weight, &term->thinning,
                              &term->magnitude, &term->limit, &term->key) ||
            !hold_array(held, input, call->count, PyBUF_SIMPLE, &term->input))
            return false;
    }
    return true;
}

static bool hold_all(Held *held, Call *call, PyObject *terms, PyObject *base, PyObject *carried,
                     PyObject *result) {
    if (!hold_terms(held, terms, call)) return false;
    if (base != Py_None && !hold_array(held, base, call->count, PyBUF_SIMPLE, &call->base))
        return false;
    if (result != Py_None && !hold_array(held, result, call->count, PyBUF_WRITABLE, &call->result))
        return false;
    if (call->is_first && result != Py_None) return true;
    Py_ssize_t sums = (call->count + BLOCK - 1) / BLOCK * BLOCK * (call->elects ? ELECTION_SUMS : 1);
    call->carried = hold(held, carried, sums, call->is_wide ? 8 : 4, PyBUF_WRITABLE);
    return call->carried != NULL;
}

static PyObject *combine(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Call call = {0};
    Held held = {0};
    PyObject *terms, *base, *carried, *result;
    int avx2;
    if (!PyArg_ParseTuple(arguments, "pnLO!pOOO(pdddpp)", &avx2, &call.count, &call.start,
                          &PyList_Type, &terms, &call.is_first, &base, &carried, &result,
                          &call.is_wide, &call.divisor, &call.scale, &call.base_factor,
                          &call.elects, &call.divides))
        return NULL;
    bool is_ready = hold_all(&held, &call, terms, base, carried, result), is_done = false;
    if (is_ready) {
        Py_BEGIN_ALLOW_THREADS
        is_done = avx2 && can_use_avx2 ? combine_avx2(&call) : combine_portable(&call);
        Py_END_ALLOW_THREADS
    }
    release(&held);
    return is_ready ? PyBool_FromLong(is_done) : NULL;
}

static PyObject *widen(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Held held = {0};
    PyObject *source, *target;
    Py_ssize_t count;
    Array from, to;
    int avx2, is_wide;
    if (!PyArg_ParseTuple(arguments, "pnOOp", &avx2, &count, &source, &target, &is_wide))
        return NULL;
    to.kind = is_wide ? FP64 : FP32;
    bool is_ready = hold_array(&held, source, count, PyBUF_SIMPLE, &from) &&
                    (to.data = hold(&held, target, count, ITEM_SIZE[to.kind], PyBUF_WRITABLE));
    if (is_ready) {
        Py_BEGIN_ALLOW_THREADS
        avx2 && can_use_avx2 ? widen_avx2(from, to, count) : widen_portable(from, to, count);
        Py_END_ALLOW_THREADS
    }
    release(&held);
    return is_ready ? Py_NewRef(Py_None) : NULL;
}

static bool hold_for_scan(Held *held, Scan *scan, PyObject *input, PyObject *base,
                          PyObject *counts, PyObject *indexes, PyObject *bits) {
    int size = scan->is_wide ? 8 : 4, bits_in_bin = 8 * size - 1 - scan->shift;
    if (scan->shift < 0 || bits_in_bin < 0 || (counts != Py_None && bits_in_bin > 24)) {
        PyErr_SetString(PyExc_ValueError, "the shift is out of range");
        return false;
    }
    if (!hold_array(held, input, scan->count, PyBUF_SIMPLE, &scan->input) ||
        !hold_array(held, base, scan->count, PyBUF_SIMPLE, &scan->base))
        return false;
    if (counts != Py_None)
        return (scan->counts = hold(held, counts, 1 << bits_in_bin, 8, PyBUF_WRITABLE)) != NULL;
    return (scan->indexes = hold(held, indexes, scan->count, 8, PyBUF_WRITABLE)) &&
           (scan->bits = hold(held, bits, scan->count, size, PyBUF_WRITABLE));
}

static PyObject *scan(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Scan scan = {0};
    Held held = {0};
    PyObject *input, *base, *counts, *indexes, *bits;
    int avx2;
    if (!PyArg_ParseTuple(arguments, "pnOOpiOLOO", &avx2, &scan.count, &input, &base,
                          &scan.is_wide, &scan.shift, &counts, &scan.chosen, &indexes, &bits))
        return NULL;
    bool is_ready = hold_for_scan(&held, &scan, input, base, counts, indexes, bits);
    if (is_ready) {
        Py_BEGIN_ALLOW_THREADS
        avx2 && can_use_avx2 ? scan_avx2(&scan) : scan_portable(&scan);
        Py_END_ALLOW_THREADS
    }
    release(&held);
    return is_ready ? PyLong_FromSsize_t(scan.found) : NULL;
}

static PyMethodDef functions[] = {
    {"scan", scan, METH_VARARGS, NULL},
    {"combine", combine, METH_VARARGS, NULL},
    {"widen", widen, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    can_use_avx2 = has_avx2_and_f16c();
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntMacro(module, BLOCK) < 0 ||
                   PyModule_AddIntMacro(module, MOST_TERMS) < 0 ||
                   PyModule_AddIntMacro(module, ELECTION_SUMS) < 0 ||
                   PyModule_AddIntConstant(module, "HAS_AVX2", can_use_avx2) < 0))
        Py_CLEAR(module);
    return module;
}
