/* Devices whose every entry can fail, as FAULT_DEVICE. */
#ifndef FAULTS_DEVICES_H
#define FAULTS_DEVICES_H

#include "noria.h"

typedef enum {
    ON_HOST,
    ON_SYNCHRONOUS_DEVICE, /* the CPU's entries, as a device tier */
    ON_FAKE_CUDA
} device_kind;

/* Starts the fake driver afresh. */
void devices_reset(void);

/* The host can read the device's memory, as if it were the NULL stream. Open one kind at a time. */
noria_status devices_open(device_kind kind, noria_device *out, noria_error *err);

#endif
