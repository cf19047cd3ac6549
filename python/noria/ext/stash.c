/* The binding of the stash. */
#include "binding.h"

int noria_py_add_stash(PyObject *module) {
    (void)module;
    return 0;
}
