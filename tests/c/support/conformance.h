/* What every device must do, as cases that need only noria.h, so that Python can run them too. */
#ifndef TEST_CONFORMANCE_H
#define TEST_CONFORMANCE_H

#include "noria.h"

/* The name of case `index`, or NULL past the last. */
const char *conformance_name(int index);

/* Returns NULL, or what went wrong (static). The device stays open. */
const char *conformance_run(int index, const noria_device *device);

#endif
