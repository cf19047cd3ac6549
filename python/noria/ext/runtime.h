/* What the files behind _core.Runtime's methods share. */
#ifndef NORIA_EXT_RUNTIME_H
#define NORIA_EXT_RUNTIME_H

#include "objects.h"

/* Runs `call`, an expression in `rt` and `err`, off the GIL, and sets `ok`. */
#define CALL(ok, self, call)                                                                       \
    do {                                                                                           \
        noria_error err;                                                                           \
        noria_status status = NORIA_E_STATE;                                                       \
        noria_runtime *rt = noria_py_enter(self);                                                  \
        if (rt) {                                                                                  \
            NORIA_PY_UNLOCKED(status = (call));                                                    \
            noria_py_leave(self);                                                                  \
            if (status != NORIA_OK) noria_py_raise(&err);                                          \
        }                                                                                          \
        (ok) = status == NORIA_OK;                                                                 \
    } while (0)

static inline PyObject *none_if(bool ok) { return ok ? Py_NewRef(Py_None) : NULL; }

extern PyMethodDef noria_py_registry_methods[];
extern PyMethodDef noria_py_report_methods[];

#endif
