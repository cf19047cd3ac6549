/* A round trip through an asynchronous device, to run before it is trusted with weights. */
#ifndef NORIA_SELF_TEST_H
#define NORIA_SELF_TEST_H

#include "base/base.h"

/* Uses only the device's own streams, so it neither waits for nor disturbs the caller's work. */
noria_status noria_device_self_test(const noria_device *device, noria_error *err);

#endif
