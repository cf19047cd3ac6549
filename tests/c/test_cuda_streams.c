/* The runtime on the fake GPU: the order between streams, threads, captures and failures. */
#include <pthread.h>
#include <unistd.h>

#include "device/cuda_driver.h"
#include "support/gpu_run.h"

enum { THREADS = 3 };

typedef struct {
    pthread_t thread;
    gpu_model *model;
    void *stream;
    int steps;
    noria_error err;
} caller;

static void *take_steps(void *argument) {
    caller *c = argument;
    for (int i = 0; i < c->steps; i++)
        if (gpu_model_step(c->model, c->stream, &c->err) != NORIA_OK) break;
    return NULL;
}

static void start_callers(caller *callers, gpu_run *run, int steps) {
    for (int i = 0; i < THREADS; i++) {
        void *stream = i ? fake_cuda_stream(0) : NULL;
        callers[i] = (caller){.model = &run->model, .stream = stream, .steps = steps};
        assert_int_equal(pthread_create(&callers[i].thread, NULL, take_steps, &callers[i]), 0);
    }
}

static void test_threads_share_a_model_each_on_its_own_stream(void **state) {
    gpu_run *run = gpu_run_prepare(state, (fake_cuda_settings){LATE}, 0);
    gpu_run_open(run);
    caller callers[THREADS];
    start_callers(callers, run, 3);
    for (int i = 0; i < THREADS; i++) pthread_join(callers[i].thread, NULL);
    for (int i = 0; i < THREADS; i++) assert_string_equal(callers[i].err.message, "");
    gpu_run_close(run);
    assert_int_equal(gpu_model_kernels(), run->model.count * 3 * THREADS);
}

static void test_a_slot_waits_for_its_readers_on_every_stream(void **state) {
    gpu_run *run = gpu_run_prepare(state, (fake_cuda_settings){LATE}, 0);
    void *streams[] = {NULL, run->stream, fake_cuda_stream(0), fake_cuda_stream(0)};
    gpu_run_open(run);
    for (size_t i = 0; i < 2 * run->model.count; i++)
        for (size_t s = 0; s < 4; s++)
            assert_ok(gpu_model_use(&run->model, i % run->model.count, streams[(i + s) % 4], NULL));
    gpu_run_close(run);
}

static void test_closing_waits_for_kernels_that_are_still_queued(void **state) {
    gpu_run *run = gpu_run_prepare(state, (fake_cuda_settings){0}, 0);
    run->config.vram_bytes = 2 * run->model.total_bytes;
    gpu_run_open(run);
    gpu_run_steps(run, 2);
    run->model.kernel_ns = 500000;
    assert_ok(gpu_model_step(&run->model, run->stream, NULL));
    gpu_run_close(run);
    assert_int_equal(gpu_model_kernels(), 3 * run->model.count);
}

static void test_kept_weights_cost_no_event_and_no_wait(void **state) {
    gpu_run *run = gpu_run_prepare(state, (fake_cuda_settings){0}, 0);
    run->config.vram_bytes = 2 * run->model.total_bytes;
    gpu_run_open(run);
    gpu_run_steps(run, 3);
    uint64_t calls = driver_counts().calls;
    fake_cuda_hold(run->stream, 1);
    assert_ok(gpu_model_step(&run->model, run->stream, NULL));
    fake_cuda_hold(run->stream, 0);
    /* One call a lease asks about capture. */
    assert_in_range(driver_counts().calls - calls, 0, run->model.count + 4);
    gpu_run_close(run);
}

/* ---- Mutants: the CUDA device with one direction of its ordering taken out ------------------- */

static noria_device sound;

static bool is_callers(void *stream) {
    return stream != sound.upload_stream && stream != sound.download_stream;
}

static noria_status compute_never_waits(void *self, void *stream, void *fence, noria_error *err) {
    return is_callers(stream) ? NORIA_OK : sound.ops->stream_wait(self, stream, fence, err);
}

static noria_status compute_is_never_awaited(void *self, void *fence, void *stream,
                                             noria_error *err) {
    return sound.ops->fence_record(self, fence, is_callers(stream) ? sound.download_stream : stream,
                                   err);
}

static void assert_caught(gpu_run *run, const noria_device_ops *mutant, const char *rule) {
    sound = run->device;
    run->device.ops = mutant;
    run->model.blind = true;
    gpu_run_open(run);
    gpu_run_steps(run, 3);
    noria_runtime_close(run->model.rt);
    run->model.rt = NULL;
    assert_contains(fake_cuda_violation(), rule);
}

static void test_a_kernel_that_does_not_wait_for_its_upload_is_caught(void **state) {
    gpu_run *run = gpu_run_prepare(state, (fake_cuda_settings){.latency_ns = 1000000}, 0);
    noria_device_ops mutant = *run->device.ops;
    mutant.stream_wait = compute_never_waits;
    assert_caught(run, &mutant, "use before the copy");
}

static void test_an_upload_that_does_not_wait_for_the_last_reader_is_caught(void **state) {
    gpu_run *run = gpu_run_prepare(state, (fake_cuda_settings){0}, 0);
    noria_device_ops mutant = *run->device.ops;
    mutant.fence_record = compute_is_never_awaited;
    run->model.kernel_ns = 1000000;
    assert_caught(run, &mutant, "reuse before the last reader");
}

/* ---- Captures and failures ------------------------------------------------------------------ */

static void test_a_capture_is_refused_and_streaming_goes_on_after_it(void **state) {
    gpu_run *run = gpu_run_prepare(state, (fake_cuda_settings){LATE}, 0);
    void *capturing = fake_cuda_stream(0);
    noria_error err;
    gpu_run_open(run);
    gpu_run_steps(run, 2);
    fake_cuda_capture(capturing, 1);
    for (size_t w = 0; w < run->model.count; w++) {
        assert_int_equal(gpu_model_use(&run->model, w, capturing, &err), NORIA_E_STATE);
        assert_contains(err.message, "CUDA graph capture");
    }
    gpu_run_steps(run, 2); /* on another stream, which must not break the capture */
    fake_cuda_capture(capturing, 0);
    assert_ok(gpu_model_step(&run->model, capturing, NULL));
    assert_int_equal(gpu_run_stats(run).leases, 0);
    gpu_run_close(run);
}

static void test_a_sticky_error_wakes_every_waiter(void **state) {
    gpu_run *run = gpu_run_prepare(state, (fake_cuda_settings){0}, 0);
    gpu_run_open(run);
    /* With no upload ending, the staging buffers run out and every caller comes to wait. */
    fake_cuda_hold(run->device.upload_stream, 1);
    caller callers[THREADS];
    start_callers(callers, run, 1000);
    usleep(50000);
    fake_cuda_ruin(CU_E_ILLEGAL_ADDRESS);
    for (int i = 0; i < THREADS; i++) pthread_join(callers[i].thread, NULL);
    for (int i = 0; i < THREADS; i++) {
        assert_int_equal(callers[i].err.status, NORIA_E_DEVICE);
        assert_int_equal(callers[i].err.native_code, CU_E_ILLEGAL_ADDRESS);
    }
    assert_int_equal(gpu_model_step(&run->model, run->stream, NULL), NORIA_E_DEVICE);
    assert_int_equal(run->warnings, 0);
    gpu_run_close(run);
}

static void test_a_full_device_is_an_error_that_passes(void **state) {
    gpu_run *run = gpu_run_prepare(state, (fake_cuda_settings){0}, 0);
    noria_error err;
    fake_cuda_occupy(0, NORIA_GIB);
    noria_status status = gpu_model_open(&run->model, &run->config, &err);
    if (status == NORIA_OK) status = gpu_model_step(&run->model, run->stream, &err);
    assert_int_equal(status, NORIA_E_NOMEM);
    assert_contains(err.message, "lower the vram budget");
    fake_cuda_occupy(0, 0);
    gpu_run_steps(run, 2);
    gpu_run_close(run);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_threads_share_a_model_each_on_its_own_stream),
        cmocka_unit_test(test_a_slot_waits_for_its_readers_on_every_stream),
        cmocka_unit_test(test_closing_waits_for_kernels_that_are_still_queued),
        cmocka_unit_test(test_kept_weights_cost_no_event_and_no_wait),
        cmocka_unit_test(test_a_kernel_that_does_not_wait_for_its_upload_is_caught),
        cmocka_unit_test(test_an_upload_that_does_not_wait_for_the_last_reader_is_caught),
        cmocka_unit_test(test_a_capture_is_refused_and_streaming_goes_on_after_it),
        cmocka_unit_test(test_a_sticky_error_wakes_every_waiter),
        cmocka_unit_test(test_a_full_device_is_an_error_that_passes),
    };
    return cmocka_run_group_tests(tests, gpu_run_setup, gpu_run_teardown);
}
