/* Step time against the floor on the fake GPU's simulated link, when compute, the upload or the
 * disk is the limit. The runtime and the CUDA device are real, and so is the disk unless a row sets
 * its rate. Copies and kernels only take time, so it is the tests that show right bytes.
 *
 * usage: bench_link [FOLDER]   where a 512 MiB file is written; not a tmpfs */
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "fake_cuda/fake_cuda.h"
#include "memory/host.h"
#include "support/gpu_model.h"

enum { WEIGHTS = 256, ROUNDS = 5, STEPS = 2, READERS = 2 };
#define WEIGHT_BYTES (2 * NORIA_MIB)
#define MODEL_BYTES (WEIGHTS * WEIGHT_BYTES)
#define READ_BYTES (4 * NORIA_MIB)

typedef struct {
    const char *name;
    double step_seconds; /* of the kernels alone */
    double link_rate;
    uint64_t vram_bytes, ram_bytes;
    double disk_rate; /* 0: the real disk */
} regime;

static const regime regimes[] = {
    {"compute-bound", 0.40, 1.5e9, MODEL_BYTES / 4, MODEL_BYTES, 0},
    {"upload-bound", 0.10, 1.0e9, MODEL_BYTES / 4, MODEL_BYTES, 0},
    {"upload, 3 tiers", 0.30, 1.0e9, MODEL_BYTES / 4, MODEL_BYTES / 2, 1e9},
    {"disk-bound", 0.02, 16e9, MODEL_BYTES / 4, MODEL_BYTES / 8, 1e9},
    {"the real disk", 0.02, 16e9, MODEL_BYTES / 4, MODEL_BYTES / 8, 0},
};

static gpu_model model = {.count = WEIGHTS, .weight_bytes = WEIGHT_BYTES, .blind = true};

static double seconds_since(uint64_t ns) { return (double)(noria_now_ns() - ns) / 1e9; }
static double larger(double a, double b) { return a > b ? a : b; }

static _Atomic double simulated_disk_rate;

/* Replaces the C library's. The simulated disk serves one read at a time, and moves no bytes. */
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
ssize_t pread(int fd, void *buffer, size_t bytes, off_t offset) {
    static _Atomic uint64_t busy_until_ns;
    double rate = simulated_disk_rate;
    if (rate == 0) return syscall(SYS_pread64, fd, buffer, bytes, offset);
    uint64_t before = busy_until_ns;
    uint64_t done;
    do {
        done = noria_max(before, noria_now_ns()) + (uint64_t)((double)bytes * 1e9 / rate);
    } while (!atomic_compare_exchange_weak(&busy_until_ns, &before, done));
    struct timespec until = {(time_t)(done / 1000000000), (long)(done % 1000000000)};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
    return (ssize_t)bytes;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

typedef struct {
    pthread_t thread;
    uint64_t first;
    bool failed;
} reader;

static void *read_share(void *argument) {
    reader *r = argument;
    void *buffer = NULL;
    int fd = open(model.path, O_RDONLY | O_DIRECT);
    r->failed = fd < 0 || noria_host_alloc(READ_BYTES, &buffer, NULL) != NORIA_OK;
    for (uint64_t at = r->first; !r->failed && at < MODEL_BYTES; at += READERS * READ_BYTES)
        r->failed = pread(fd, buffer, READ_BYTES, (off_t)at) != READ_BYTES;
    if (buffer) noria_host_free(buffer, READ_BYTES);
    if (fd >= 0) close(fd);
    return NULL;
}

/* Raw direct reads of the whole file, in bytes a second. */
static noria_status measure_disk(double *rate, noria_error *err) {
    reader readers[READERS];
    uint64_t began = noria_now_ns();
    int started = 0;
    for (; started < READERS; started++) {
        readers[started].first = started * READ_BYTES;
        if (pthread_create(&readers[started].thread, NULL, read_share, &readers[started])) break;
    }
    bool failed = started < READERS;
    for (int i = 0; i < started; i++) {
        pthread_join(readers[i].thread, NULL);
        failed |= readers[i].failed;
    }
    *rate = (double)MODEL_BYTES / seconds_since(began);
    return failed ? noria_fail(err, NORIA_E_SOURCE, "no direct reads here; name another folder")
                  : NORIA_OK;
}

/* The first step is not timed, because it starts from a window that had time to fill. */
static noria_status time_steps(double *seconds, noria_error *err) {
    uint64_t began = 0;
    for (int i = 0; i <= STEPS; i++) {
        NORIA_TRY(gpu_model_step(&model, NULL, err));
        fake_cuda_wait(NULL); /* as a sampler does */
        if (i == 0) began = noria_now_ns();
    }
    *seconds = seconds_since(began) / STEPS;
    return NORIA_OK;
}

static noria_status measure(const regime *r, noria_error *err) {
    simulated_disk_rate = r->disk_rate;
    fake_cuda_reset(&(fake_cuda_settings){.link_rate = (uint64_t)r->link_rate,
                                          .granule_bytes = 2 * NORIA_MIB,
                                          .hollow_above_bytes = 64 * NORIA_KIB});
    NORIA_INIT(noria_device, device);
    NORIA_TRY(noria_device_open_cuda(0, &device, err));
    fake_cuda_counts before, after;
    fake_cuda_count(&before);
    NORIA_INIT(noria_config, config);
    config.device = &device;
    config.vram_bytes = r->vram_bytes;
    config.ram_bytes = config.pinned_bytes = r->ram_bytes;
    model.kernel_ns = (uint64_t)(r->step_seconds * 1e9 / WEIGHTS);
    NORIA_TRY(gpu_model_open(&model, &config, err));

    double uploaded = (double)noria_less(MODEL_BYTES, r->vram_bytes);
    double read = (double)noria_less(MODEL_BYTES, r->vram_bytes + r->ram_bytes);
    double steps[ROUNDS], floors[ROUNDS], ratios[ROUNDS];
    NORIA_TRY(time_steps(&steps[0], err));
    for (int i = 0; i < ROUNDS; i++) {
        double disk_rate = 1;
        NORIA_TRY(noria_runtime_drain(model.rt, 30000, err));
        if (read > 0) NORIA_TRY(measure_disk(&disk_rate, err));
        NORIA_TRY(time_steps(&steps[i], err));
        floors[i] = larger(r->step_seconds, larger(uploaded / r->link_rate, read / disk_rate));
        ratios[i] = steps[i] / floors[i];
    }
    qsort(steps, ROUNDS, sizeof *steps, by_value);
    qsort(floors, ROUNDS, sizeof *floors, by_value);
    qsort(ratios, ROUNDS, sizeof *ratios, by_value);
    fake_cuda_count(&after);
    printf("%-15s %8.1f %9.1f %7.3f  (%.3f to %.3f) %12llu\n", r->name, steps[ROUNDS / 2] * 1e3,
           floors[ROUNDS / 2] * 1e3, ratios[ROUNDS / 2], ratios[0], ratios[ROUNDS - 1],
           (unsigned long long)(after.downloaded_bytes - before.downloaded_bytes));
    const char *violation = fake_cuda_violation();
    return violation ? noria_fail(err, NORIA_E_STATE, "%s", violation) : NORIA_OK;
}

int main(int argc, char **argv) {
    /* NOLINTNEXTLINE(concurrency-mt-unsafe): there is one thread so far */
    setenv("NORIA_LIBCUDA", NORIA_TEST_LIB_DIR "/libfake_cuda.so", 1);
    noria_error err;
    noria_status status = NORIA_OK;
    if (gpu_model_create(&model, argc > 1 ? argv[1] : NORIA_TEST_LIB_DIR))
        puts("regime           step ms  floor ms   ratio  (spread)           downloaded");
    else
        status =
            noria_fail(&err, NORIA_E_SPILL, "cannot write %s; name another folder", model.path);
    for (size_t i = 0; status == NORIA_OK && i < sizeof regimes / sizeof *regimes; i++) {
        status = measure(&regimes[i], &err);
        noria_runtime_close(model.rt);
        model.rt = NULL;
    }
    gpu_model_delete(&model);
    if (status != NORIA_OK) (void)fprintf(stderr, "bench_link: %s\n", err.message);
    return status != NORIA_OK;
}
