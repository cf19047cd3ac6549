/* Runs a script again and again, with the first, second, third... call of one kind failing. */
#include "faults/sweep.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "fake_cuda/fake_cuda.h"
#include "support/disk.h"

enum { CUDA_UNKNOWN_ERROR = 999, CUDA_ILLEGAL_ADDRESS = 700, HANG_SECONDS = 60 };

typedef enum { ONCE, UNTIL_MENDED, UNTIL_CLOSED } duration;

static struct {
    bool running;
    sweep_device device;
    fault_kind kind;
    duration lasts;
    int failures;
    char name[96];
} now;

/* ---- Devices -------------------------------------------------------------------------------- */

static noria_device_ops cpu;

static noria_status device_call(noria_status refusal, noria_error *err) {
    if (!faults_strike(FAULT_DEVICE)) return NORIA_OK;
    return noria_fail(err, refusal, "the test's device failed; try again");
}

static noria_status my_alloc(void *self, uint64_t bytes, void **buffer, noria_error *err) {
    NORIA_TRY(device_call(NORIA_E_NOMEM, err));
    return cpu.alloc(self, bytes, buffer, err);
}

static noria_status my_memory(void *self, uint64_t *free_bytes, uint64_t *total_bytes,
                              noria_error *err) {
    (void)self;
    *free_bytes = *total_bytes = NORIA_GIB;
    return device_call(NORIA_E_DEVICE, err);
}

static noria_status my_upload(void *self, void *buffer, uint64_t offset, const void *src,
                              uint64_t bytes, noria_error *err) {
    NORIA_TRY(device_call(NORIA_E_DEVICE, err));
    return cpu.upload(self, buffer, offset, src, bytes, err);
}

static noria_status my_download(void *self, void *dst, void *buffer, uint64_t offset,
                                uint64_t bytes, noria_error *err) {
    NORIA_TRY(device_call(NORIA_E_DEVICE, err));
    return cpu.download(self, dst, buffer, offset, bytes, err);
}

static noria_status my_synchronize(void *self, noria_error *err) {
    (void)self;
    return device_call(NORIA_E_DEVICE, err);
}

static noria_status my_pin(void *self, void *host, uint64_t bytes, noria_error *err) {
    (void)self, (void)host, (void)bytes;
    return device_call(NORIA_E_NOMEM, err);
}

static void my_unpin(void *self, void *host) { (void)self, (void)host; }

noria_status sweep_open_device(sweep_device kind, noria_device *out, noria_error *err) {
    *out = (noria_device){.size = sizeof *out};
    if (kind == ON_FAKE_CUDA) {
        setenv("NORIA_LIBCUDA", NORIA_TEST_LIB_DIR "/libfake_cuda.so", 1);
        if (!now.running) fake_cuda_reset(&(fake_cuda_settings){.host_computes = 1});
        return noria_device_open_cuda(0, out, err);
    }
    NORIA_TRY(noria_device_open_cpu(out, err));
    if (kind == ON_HOST) return NORIA_OK;
    static noria_device_ops wrapped;
    if (!wrapped.size) {
        wrapped = cpu = *out->ops;
        wrapped.alloc = my_alloc;
        wrapped.memory = my_memory;
        wrapped.upload = my_upload;
        wrapped.download = my_download;
        wrapped.synchronize = my_synchronize;
        wrapped.pin = my_pin;
        wrapped.unpin = my_unpin;
    }
    out->ops = &wrapped;
    out->flags = 0;
    return NORIA_OK;
}

/* ---- Judging failures ----------------------------------------------------------------------- */

static bool fails_the_driver(void) {
    return now.kind == FAULT_DEVICE && now.device == ON_FAKE_CUDA;
}

static bool has_struck(void) {
    fake_cuda_counts counts;
    fake_cuda_count(&counts);
    return (fails_the_driver() ? counts.faults : faults_fired()) > 0;
}

void sweep_require(bool holds, const char *what) {
    if (holds) return;
    faults_stop();
    alarm(0);
    bool named = now.running;
    now.running = false;
    fail_msg("%s [%s]", what, named ? now.name : "no sweep");
}

static bool is_explained_by_fault(noria_status status) {
    switch (status) {
    case NORIA_E_NOMEM:
        return now.kind == FAULT_ALLOC || now.kind == FAULT_DEVICE;
    case NORIA_E_SOURCE:
        return now.kind == FAULT_READ || now.kind == FAULT_OPEN;
    case NORIA_E_SPILL:
        return now.kind != FAULT_DEVICE;
    case NORIA_E_DEVICE:
        return now.kind == FAULT_DEVICE;
    default:
        return false;
    }
}

bool sweep_goes_on(const char *call, noria_status status, const noria_error *err, int tries) {
    char what[1200];
    (void)snprintf(what, sizeof what, "%s gave status %d at try %d: %s", call, status, tries,
                   err->message);
    /* A driver that will not tell its granule is taken to have the usual, far larger one. */
    if (status == NORIA_E_BUDGET && now.running && fails_the_driver() && has_struck()) return false;
    sweep_require(now.running && has_struck() && is_explained_by_fault(status), what);
    sweep_require(err->status == status && strstr(err->message, "; "), what);
    /* Nothing works after a device has failed, and what only it held is gone. */
    if (now.lasts == UNTIL_CLOSED || status == NORIA_E_DEVICE) return false;
    now.failures++;
    /* Work that failed in the background before the mending may still be reported once. */
    sweep_require(now.failures <= (now.lasts == ONCE ? 1 : 3), what);
    if (now.failures == 2) faults_stop();
    return true;
}

/* ---- The sweep ------------------------------------------------------------------------------ */

static void report_hang(int number) {
    (void)number;
    (void)!write(STDERR_FILENO, now.name, strlen(now.name));
    abort();
}

/* Returns whether the fault struck. */
static bool run_once(void (*script)(sweep_device), uint64_t nth, duration lasts) {
    static const char *const kinds[] = {"allocation", "read", "write", "open", "device call"};
    static const char *const durations[] = {"once", "until mended", "until closed"};
    (void)snprintf(now.name, sizeof now.name, "%s %llu failing %s on device %d", kinds[now.kind],
                   (unsigned long long)nth, durations[lasts], now.device);
    now.lasts = lasts;
    now.failures = 0;
    fake_cuda_reset(&(fake_cuda_settings){.host_computes = 1});
    faults_held before = faults_count_held();
    alarm(HANG_SECONDS);
    if (fails_the_driver())
        fake_cuda_fail(nth, now.lasts == ONCE ? CUDA_UNKNOWN_ERROR : CUDA_ILLEGAL_ADDRESS);
    else
        faults_fail(now.kind, nth, now.lasts != ONCE);
    script(now.device);
    faults_stop();
    alarm(0);

    faults_held after = faults_count_held();
    sweep_require(after.heap_blocks == before.heap_blocks, "heap memory leaked");
    sweep_require(after.mapped_bytes == before.mapped_bytes, "a mapping leaked");
    sweep_require(after.descriptors == before.descriptors, "a descriptor leaked");
    sweep_require(after.threads == before.threads, "a thread leaked");
    /* A driver that fails its own waits and frees cannot be left clean. */
    const char *violation = fails_the_driver() ? NULL : fake_cuda_finish();
    sweep_require(!violation, violation);
    return has_struck();
}

void sweep(void (*script)(sweep_device), sweep_device device, fault_kind kind, uint64_t least) {
    (void)signal(SIGALRM, report_hang);
    now.running = true;
    now.device = device;
    now.kind = kind;
    uint64_t nth = 0;
    for (bool struck = true; struck;) {
        nth++;
        struck = run_once(script, nth, ONCE);
        /* A ruined context cannot be mended. */
        struck |=
            run_once(script, nth, nth % 2 || fails_the_driver() ? UNTIL_CLOSED : UNTIL_MENDED);
    }
    now.running = false;
    print_message("swept up to %s\n", now.name);
    assert_true(nth > least);
}
