/* _core.Weight and _core.Place: the part of a ghost's state that an operation reads in C. */
#include "objects.h"

#include <structmember.h>

static PyTypeObject *weight_type;
PyTypeObject *noria_py_place_type;

static void remove_from_runtime(py_weight *self) {
    PyObject *type = NULL;
    PyObject *value = NULL;
    PyObject *traceback = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    noria_runtime *rt = noria_py_enter(self->runtime);
    if (rt) { /* a closed runtime has forgotten it already */
        NORIA_PY_UNLOCKED((void)noria_weight_remove(rt, self->id, NULL));
        noria_py_leave(self->runtime);
    }
    PyErr_Restore(type, value, traceback);
}

static void weight_dealloc(PyObject *object) {
    py_weight *self = (py_weight *)object;
    if (self->id) remove_from_runtime(self);
    Py_XDECREF(self->borrowed);
    Py_XDECREF(self->runtime);
    noria_py_free(object);
}

static PyObject *call_on_view(PyObject *runtime, PyObject *function, const noria_view *view,
                              open_lease *lease) {
    claim *made = NULL;
    PyObject *tensor = noria_py_view_bytes(runtime, view, &made);
    PyObject *packed = view->flags & NORIA_VIEW_ROWS ? Py_True : Py_False;
    PyObject *result = tensor ? PyObject_CallFunctionObjArgs(function, tensor, packed, NULL) : NULL;
    if (!result) noria_py_clear_frames();
    Py_XDECREF(tensor);
    noria_py_claim_keep(made, lease);
    noria_py_claim_drop(made);
    return result;
}

static PyObject *weight_with_rows(PyObject *object, PyObject *args) {
    py_weight *self = (py_weight *)object;
    PyObject *sequence = NULL;
    PyObject *function = NULL;
    if (!PyArg_ParseTuple(args, "OO:with_rows", &sequence, &function)) return NULL;
    noria_request request = {.weight = self->id};
    uint64_t *rows = noria_py_parse_rows(sequence, &request.row_count);
    if (!rows) return NULL;
    request.rows = rows;
    noria_view view;
    open_lease lease;
    PyObject *result = NULL;
    PyObject *runtime = Py_XNewRef(self->runtime);
    if (noria_py_acquire(runtime, &request, 1, 0, &view, &lease) == 0) {
        self->kept = view.flags == NORIA_VIEW_KEPT;
        result = call_on_view(runtime, function, &view, &lease);
        if (noria_py_release(&lease, true) < 0) Py_CLEAR(result);
    }
    Py_XDECREF(runtime);
    PyMem_Free(rows);
    return result;
}

void noria_py_real_clear(real_tensor *real) {
    real_tensor old = *real;
    *real = (real_tensor){0};
    Py_XDECREF(old.tensor);
    Py_XDECREF(old.storage);
    noria_py_claim_drop(old.claim);
}

static int place_init(PyObject *object, PyObject *args, PyObject *kwargs) {
    (void)kwargs;
    py_place *self = (py_place *)object;
    PyObject *weight = NULL;
    PyObject *rows = NULL;
    if (!PyArg_ParseTuple(args, "O!O:Place", weight_type, &weight, &rows)) return -1;
    if (self->weight) {
        PyErr_SetString(PyExc_TypeError, "a Place cannot be changed");
        return -1;
    }
    if (rows != Py_None) {
        self->rows = noria_py_parse_rows(rows, &self->row_count);
        if (!self->rows) return -1;
    }
    self->weight = (py_weight *)Py_NewRef(weight);
    return 0;
}

/* There is no tp_clear: every cycle through a weight also passes through a dictionary. */
static int place_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((py_place *)self)->weight);
    Py_VISIT(Py_TYPE(self));
    return 0;
}

static void place_dealloc(PyObject *object) {
    py_place *self = (py_place *)object;
    PyObject_GC_UnTrack(object);
    noria_py_real_clear(&self->cached);
    Py_XDECREF((PyObject *)self->weight);
    PyMem_Free(self->rows);
    noria_py_free(object);
}

int noria_py_add_weight(PyObject *module) {
    static PyMemberDef weight_members[] = {
        {"runtime", T_OBJECT, offsetof(py_weight, runtime), 0, NULL},
        {"borrowed", T_OBJECT, offsetof(py_weight, borrowed), 0, NULL},
        {"id", T_UINT, offsetof(py_weight, id), 0, NULL},
        {"row_bytes", T_ULONGLONG, offsetof(py_weight, row_bytes), 0, NULL},
        {0}};
    static PyMethodDef weight_methods[] = {{"with_rows", weight_with_rows, METH_VARARGS, NULL},
                                           {0}};
    static PyType_Slot weight_slots[] = {{Py_tp_dealloc, (void *)weight_dealloc},
                                         {Py_tp_members, weight_members},
                                         {Py_tp_methods, weight_methods},
                                         {0}};
    static PyType_Spec weight_spec = {.name = "noria._core.Weight",
                                      .basicsize = sizeof(py_weight),
                                      .flags = Py_TPFLAGS_BASETYPE,
                                      .slots = weight_slots};
    static PyMemberDef place_members[] = {
        {"weight", T_OBJECT_EX, offsetof(py_place, weight), READONLY, NULL}, {0}};
    static PyType_Slot place_slots[] = {{Py_tp_init, (void *)place_init},
                                        {Py_tp_traverse, (void *)place_traverse},
                                        {Py_tp_dealloc, (void *)place_dealloc},
                                        {Py_tp_members, place_members},
                                        {0}};
    static PyType_Spec place_spec = {.name = "noria._core.Place",
                                     .basicsize = sizeof(py_place),
                                     .flags = Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                                     .slots = place_slots};
    weight_type = noria_py_add_type(module, &weight_spec);
    noria_py_place_type = weight_type ? noria_py_add_type(module, &place_spec) : NULL;
    return noria_py_place_type ? 0 : -1;
}
