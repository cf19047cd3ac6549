/* Devices as capsules that pass from noria.devices to a runtime or a stash. */
#ifndef NORIA_PY_DEVICE_H
#define NORIA_PY_DEVICE_H

#include "binding.h"

/* Moves the device out of a capsule, which can be done once: the caller now owns *out.
 * Returns -1 with an exception set. A device from open_torch() takes the GIL in its entries, on
 * noria's threads too, so whoever waits for its runtime or stash, or closes it, must release the
 * GIL first. */
int noria_py_take_device(PyObject *capsule, noria_device *out);

#endif
