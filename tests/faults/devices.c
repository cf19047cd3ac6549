/* Devices whose every entry can fail, as FAULT_DEVICE. */
#include "faults/devices.h"

#include <stdlib.h>

#include "base/base.h"
#include "fake_cuda/fake_cuda.h"
#include "faults/faults.h"

static noria_device_ops real, wrapped;

static noria_status attempt(noria_status refusal, noria_error *err) {
    if (!faults_strike(FAULT_DEVICE)) return NORIA_OK;
    return noria_fail(err, refusal, "the test's device failed; try again");
}

/* A device that reports a failure has dropped its queued work. The fake has not, so the
 * work is waited for first. */
static noria_status fail_when_idle(void *self, noria_error *err) {
    if (attempt(NORIA_E_DEVICE, err) == NORIA_OK) return NORIA_OK;
    (void)real.synchronize(self, NULL);
    return NORIA_E_DEVICE;
}

static noria_status my_alloc(void *self, uint64_t bytes, void **buffer, noria_error *err) {
    NORIA_TRY(attempt(NORIA_E_NOMEM, err));
    return real.alloc(self, bytes, buffer, err);
}

static noria_status my_memory(void *self, uint64_t *free_bytes, uint64_t *total_bytes,
                              noria_error *err) {
    NORIA_TRY(fail_when_idle(self, err));
    return real.memory(self, free_bytes, total_bytes, err);
}

static noria_status my_upload(void *self, void *buffer, uint64_t offset, const void *src,
                              uint64_t bytes, noria_error *err) {
    NORIA_TRY(fail_when_idle(self, err));
    return real.upload(self, buffer, offset, src, bytes, err);
}

static noria_status my_download(void *self, void *dst, void *buffer, uint64_t offset,
                                uint64_t bytes, noria_error *err) {
    NORIA_TRY(fail_when_idle(self, err));
    return real.download(self, dst, buffer, offset, bytes, err);
}

static noria_status my_pin(void *self, void *host, uint64_t bytes, noria_error *err) {
    NORIA_TRY(attempt(NORIA_E_NOMEM, err));
    return real.pin(self, host, bytes, err);
}

static noria_status my_fence_create(void *self, int timed, void **fence, noria_error *err) {
    NORIA_TRY(attempt(NORIA_E_NOMEM, err));
    return real.fence_create(self, timed, fence, err);
}

static noria_status my_synchronize(void *self, noria_error *err) {
    NORIA_TRY(fail_when_idle(self, err));
    return real.synchronize(self, err);
}

static noria_status my_fence_record(void *self, void *fence, void *stream, noria_error *err) {
    NORIA_TRY(fail_when_idle(self, err));
    return real.fence_record(self, fence, stream, err);
}

static noria_status my_fence_wait(void *self, void *fence, noria_error *err) {
    NORIA_TRY(fail_when_idle(self, err));
    return real.fence_wait(self, fence, err);
}

static noria_status my_stream_wait(void *self, void *stream, void *fence, noria_error *err) {
    NORIA_TRY(fail_when_idle(self, err));
    return real.stream_wait(self, stream, fence, err);
}

void devices_reset(void) {
    setenv("NORIA_LIBCUDA", NORIA_TEST_LIB_DIR "/libfake_cuda.so", 1);
    fake_cuda_reset(&(fake_cuda_settings){.host_computes = 1});
}

#define WRAP(entry) wrapped.entry = real.entry ? my_##entry : NULL

noria_status devices_open(device_kind kind, noria_device *out, noria_error *err) {
    *out = (noria_device){.size = sizeof *out};
    NORIA_TRY(kind == ON_FAKE_CUDA ? noria_device_open_cuda(0, out, err)
                                   : noria_device_open_cpu(out, err));
    if (kind == ON_HOST) return NORIA_OK;
    wrapped = real = *out->ops;
    WRAP(alloc);
    WRAP(memory);
    WRAP(upload);
    WRAP(download);
    WRAP(pin);
    WRAP(fence_create);
    WRAP(synchronize);
    WRAP(fence_record);
    WRAP(fence_wait);
    WRAP(stream_wait);
    out->ops = &wrapped;
    out->flags = 0;
    return NORIA_OK;
}
