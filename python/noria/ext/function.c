/* Ghost.__torch_function__: the fast path, which skips PyTorch's dispatch into Python when an
 * operation needs no gradient. It is in C because every use of a ghost comes through it. */
#include "objects.h"

py_hooks noria_py_hooks;

static PyObject *enter_name;
static PyObject *exit_name;
static PyObject *out_name;
static PyObject *max_norm_name;
static PyObject *no_arguments;

/* A callable without arguments. Where it is a plain C function, that is called directly: the fast
 * path asks PyTorch five things, and Python's calling machinery would cost as much as they do. */
typedef struct {
    PyObject *callable;
    PyCFunction function;
    PyObject *self, *args;
} question;

static question grad_mode, autocast_mode, dispatch_modes;
/* The two ends of one guard that turns __torch_function__ off. Threads can share it because the
 * GIL is never given up between them. */
static question guard_enter, guard_exit;
static PyObject *requires_grad_property;
static descrgetfunc read_property;

/* Steals `callable`. */
static bool prepare(question *out, PyObject *callable) {
    *out = (question){.callable = callable};
    int flags = callable && PyCFunction_Check(callable) ? PyCFunction_GetFlags(callable) : 0;
    if (flags == METH_NOARGS || flags == METH_VARARGS) {
        out->function = PyCFunction_GetFunction(callable);
        out->self = PyCFunction_GetSelf(callable);
        out->args = flags == METH_VARARGS ? no_arguments : NULL;
    }
    return callable != NULL;
}

static PyObject *ask(const question *asked) {
    return asked->function ? asked->function(asked->self, asked->args)
                           : PyObject_CallNoArgs(asked->callable);
}

bool noria_py_configured(void) {
    if (!read_property) noria_py_refuse("noria.ghost has not been imported; import it first");
    return read_property != NULL;
}

/* Steals `answer`. Gives 1, 0 or -1. */
static int is_true(PyObject *answer) {
    if (!answer) return -1;
    int truth = answer == Py_True;
    Py_DECREF(answer);
    return truth;
}

static int requires_grad(PyObject *tensor) {
    return is_true(read_property(requires_grad_property, tensor, NULL));
}

int noria_py_ghost_requires_grad(PyObject *ghost) {
    if (is_true(ask(&guard_enter)) < 0) return -1;
    int answer = requires_grad(ghost);
    Py_XDECREF(ask(&guard_exit)); /* it cannot fail */
    return answer;
}

/* The general path: PyTorch carries on as for a plain tensor, down to __torch_dispatch__. */
static PyObject *call_through(PyObject *function, PyObject *args, PyObject *kwargs) {
    PyObject *guard = PyObject_CallNoArgs(noria_py_hooks.no_subclasses);
    if (!guard) return NULL;
    PyObject *exit = PyObject_GetAttr(guard, exit_name);
    PyObject *result = NULL;
    if (exit && is_true(PyObject_CallMethodObjArgs(guard, enter_name, NULL)) >= 0) {
        result = PyObject_Call(function, args, kwargs);
        PyObject *type = NULL;
        PyObject *value = NULL;
        PyObject *traceback = NULL;
        PyErr_Fetch(&type, &value, &traceback);
        Py_XDECREF(PyObject_Call(exit, no_arguments, NULL));
        PyErr_Restore(type, value, traceback);
    }
    Py_XDECREF(exit);
    Py_DECREF(guard);
    return result;
}

/* Whether an argument that is no ghost rules the fast path out. Gives 1, 0 or -1. */
static int argument_needs_dispatch(PyObject *value, bool grad_enabled) {
    PyObject *type = (PyObject *)Py_TYPE(value);
    if (type == noria_py_hooks.tensor_type || type == noria_py_hooks.parameter_type)
        return grad_enabled ? requires_grad(value) : 0;
    return value != Py_None && type != noria_py_hooks.ghost_type &&
           PyObject_TypeCheck(value, (PyTypeObject *)noria_py_hooks.tensor_type);
}

static bool has_option(PyObject *kwargs, PyObject *name) {
    PyObject *value = PyDict_GetItem(kwargs, name);
    return value && value != Py_None;
}

/* Gives 1, 0 or -1. */
static int needs_dispatch(operands *found, PyObject *args, PyObject *kwargs) {
    if (!found->count) return 1;
    if (kwargs && (has_option(kwargs, out_name) || has_option(kwargs, max_norm_name))) return 1;
    int grad_enabled = is_true(ask(&grad_mode));
    if (grad_enabled < 0) return -1;
    int needed = 0;
    for (size_t i = 0; i < found->count; i++) needed |= found->items[i].requires_grad;
    /* Autocast caches the cast of a trainable weight, and that choice changes matmul's kernel. */
    if (needed && !grad_enabled) needed = is_true(ask(&autocast_mode));
    Py_ssize_t count = PyTuple_Size(args);
    for (Py_ssize_t i = 0; !needed && i < count; i++)
        needed = argument_needs_dispatch(PyTuple_GetItem(args, i), grad_enabled);
    PyObject *value = NULL;
    for (Py_ssize_t at = 0; !needed && kwargs && PyDict_Next(kwargs, &at, NULL, &value);)
        needed = argument_needs_dispatch(value, grad_enabled);
    if (needed || grad_enabled) return needed;
    PyObject *modes = ask(&dispatch_modes);
    if (!modes) return -1;
    found->unobserved = PyObject_Not(modes) == 1;
    Py_DECREF(modes);
    return 0;
}

/* A weight with rows goes to its handler, unless all of it is there for the taking. */
static PyObject *call_direct(operands *found, PyObject *function, PyObject *args,
                             PyObject *kwargs) {
    bool has_rows = false;
    bool kept = true;
    for (size_t i = 0; i < found->count; i++) {
        const py_weight *weight = found->items[i].place->weight;
        has_rows = has_rows || weight->row_bytes;
        kept = kept && weight->id && weight->kept;
    }
    PyObject *handler = has_rows ? PyDict_GetItem(noria_py_hooks.row_handlers, function) : NULL;
    if (handler) {
        PyObject *result =
            kept ? noria_py_operands_call(found, function, args, kwargs, NORIA_LEASE_NOWAIT) : NULL;
        if (result || PyErr_Occurred()) return result;
        result = PyObject_Call(handler, args, kwargs);
        if (result != Py_NotImplemented) return result;
        Py_DECREF(result);
        for (size_t i = 0; i < found->count; i++) found->items[i].view = (noria_view){0};
    }
    return noria_py_operands_call(found, function, args, kwargs, 0);
}

static PyObject *call_general(PyObject *function, PyObject *args, PyObject *kwargs) {
    PyObject *replacement = PyDict_GetItem(noria_py_hooks.replaced_functions, function);
    return call_through(replacement ? replacement : function, args, kwargs);
}

static PyObject *call_fast_if_possible(PyObject *function, PyObject *args, PyObject *kwargs) {
    operands found;
    int needed = noria_py_operands_find(&found, args, kwargs);
    if (needed == 0) needed = needs_dispatch(&found, args, kwargs);
    PyObject *result = needed == 0 ? call_direct(&found, function, args, kwargs) : NULL;
    noria_py_operands_clear(&found);
    return needed > 0 ? call_general(function, args, kwargs) : result;
}

/* Functions that are written in Python, such as embedding, list the plain Tensor too. */
static bool has_other_subclass(PyObject *types) {
    if (!PyTuple_Check(types)) return true;
    for (Py_ssize_t i = PyTuple_Size(types); i-- > 0;) {
        PyObject *type = PyTuple_GetItem(types, i);
        if (type != noria_py_hooks.ghost_type && type != noria_py_hooks.tensor_type) return true;
    }
    return false;
}

static PyObject *torch_function(PyObject *module, PyObject *const *argv, Py_ssize_t argc) {
    (void)module;
    if (!noria_py_configured()) return NULL;
    PyObject *args = argc > 2 ? argv[2] : no_arguments;
    PyObject *kwargs = argc > 3 && argv[3] != Py_None ? argv[3] : NULL;
    if (argc < 2 || !PyTuple_Check(args) || (kwargs && !PyDict_Check(kwargs))) {
        PyErr_SetString(PyExc_TypeError, "expected a function, types, a tuple and a dict");
        return NULL;
    }
    PyObject *function = argv[0];
    if (has_other_subclass(argv[1]))
        return PyObject_CallFunctionObjArgs(noria_py_hooks.defer, function, argv[1], args,
                                            kwargs ? kwargs : Py_None, NULL);
    if (kwargs && !PyDict_Size(kwargs)) kwargs = NULL;
    int direct = PySet_Contains(noria_py_hooks.direct_functions, function);
    if (direct) return direct < 0 ? NULL : call_fast_if_possible(function, args, kwargs);
    return call_general(function, args, kwargs);
}

static PyObject *configure(PyObject *module, PyObject *args, PyObject *kwargs) {
    (void)module;
    (void)args;
#define HOOK(name)                                                                                 \
    { #name, &noria_py_hooks.name }
    static const struct {
        const char *name;
        PyObject **slot;
    } hooks[] = {HOOK(ghost_type),       HOOK(tensor_type),
                 HOOK(parameter_type),   HOOK(from_dlpack),
                 HOOK(storage_of),       HOOK(storage_users),
                 HOOK(mode_count),       HOOK(grad_enabled),
                 HOOK(autocast_enabled), HOOK(no_subclasses),
                 HOOK(direct_functions), HOOK(replaced_functions),
                 HOOK(row_handlers),     HOOK(defer),
                 HOOK(restore_aliases)};
#undef HOOK
    for (size_t i = 0; i < sizeof hooks / sizeof *hooks; i++) {
        PyObject *value = kwargs ? PyDict_GetItemString(kwargs, hooks[i].name) : NULL;
        if (!value) return PyErr_Format(PyExc_TypeError, "configure() needs %s", hooks[i].name);
        *hooks[i].slot = Py_NewRef(value);
    }
    PyObject *guard = PyObject_CallNoArgs(noria_py_hooks.no_subclasses);
    if (!guard) return NULL;
    bool ready = prepare(&guard_enter, PyObject_GetAttr(guard, enter_name)) &&
                 prepare(&guard_exit, PyObject_GetAttr(guard, exit_name)) &&
                 prepare(&grad_mode, noria_py_hooks.grad_enabled) &&
                 prepare(&autocast_mode, noria_py_hooks.autocast_enabled) &&
                 prepare(&dispatch_modes, noria_py_hooks.mode_count);
    Py_DECREF(guard);
    if (!ready) return NULL;
    requires_grad_property = PyObject_GetAttrString(noria_py_hooks.tensor_type, "requires_grad");
    if (!requires_grad_property) return NULL;
    read_property = (descrgetfunc)PyType_GetSlot(Py_TYPE(requires_grad_property), Py_tp_descr_get);
    if (read_property) Py_RETURN_NONE;
    return PyErr_Format(PyExc_TypeError, "Tensor.requires_grad is no property");
}

int noria_py_add_function(PyObject *module) {
    static PyMethodDef functions[] = {
        {"torch_function", NORIA_PY_METHOD(torch_function), METH_FASTCALL, NULL},
        {"configure", NORIA_PY_METHOD(configure), METH_VARARGS | METH_KEYWORDS, NULL},
        {0}};
    enter_name = PyUnicode_InternFromString("__enter__");
    exit_name = PyUnicode_InternFromString("__exit__");
    out_name = PyUnicode_InternFromString("out");
    max_norm_name = PyUnicode_InternFromString("max_norm");
    no_arguments = PyTuple_New(0);
    return PyErr_Occurred() ? -1 : PyModule_AddFunctions(module, functions);
}
