/* The synchronous device whose entries call a noria.torch_memory.TorchMemory. */
#ifndef NORIA_PY_DEVICE_TORCH_H
#define NORIA_PY_DEVICE_TORCH_H

#include "binding.h"

/* `self` is a strong reference to the TorchMemory, which `close` drops. */
extern const noria_device_ops noria_py_torch_ops;

/* Makes the entries fail, instead of taking the GIL, once Python begins to exit.
 * Returns -1 with an exception set. */
int noria_py_torch_watch_exit(void);

#endif
