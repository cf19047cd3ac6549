/* The fake driver reports each broken rule. Without this, a clean run on it would prove nothing. */
#include <dlfcn.h>

#include "device/cuda_driver.h"
#include "fake_cuda/testing.h"

enum { BYTES = 4096 };

static noria_device gpu;
static void *buffer, *fence, *compute;
static _Alignas(4096) unsigned char host[2 * BYTES];

static int open_rig(void **state) {
    (void)state;
    start_fake((fake_cuda_settings){0});
    gpu = open_gpu(0);
    compute = fake_cuda_stream(0);
    assert_ok(gpu.ops->alloc(gpu.self, sizeof host, &buffer, NULL));
    assert_ok(gpu.ops->fence_create(gpu.self, 0, &fence, NULL));
    assert_null(fake_cuda_violation());
    return 0;
}

static int close_rig(void **state) {
    (void)state;
    gpu.ops->close(gpu.self);
    fake_cuda_reset(NULL);
    return 0;
}

static void upload(void) { assert_ok(gpu.ops->upload(gpu.self, buffer, 0, host, BYTES, NULL)); }
static void record(void *stream) {
    assert_ok(gpu.ops->fence_record(gpu.self, fence, stream, NULL));
}
static void await(void *stream) { assert_ok(gpu.ops->stream_wait(gpu.self, stream, fence, NULL)); }

static void read_on_compute(void) {
    fake_cuda_launch(compute, &(fake_cuda_kernel){.address = buffer, .bytes = BYTES});
}

static void test_work_ordered_both_ways_breaks_no_rule(void **state) {
    (void)state;
    for (int i = 0; i < 3; i++) {
        upload();
        record(gpu.upload_stream);
        await(compute);
        read_on_compute();
        record(compute);
        await(gpu.upload_stream);
    }
    assert_null(fake_cuda_violation());
}

static void test_use_before_the_copy_is_reported(void **state) {
    (void)state;
    upload();
    read_on_compute();
    assert_contains(fake_cuda_violation(), "use before the copy");
}

static void test_a_wait_on_an_earlier_record_does_not_cover_a_later_copy(void **state) {
    (void)state;
    record(gpu.upload_stream);
    await(compute);
    upload();
    record(gpu.upload_stream);
    read_on_compute();
    assert_contains(fake_cuda_violation(), "use before the copy");
}

static void test_reuse_before_the_last_reader_is_reported(void **state) {
    (void)state;
    read_on_compute();
    upload();
    assert_contains(fake_cuda_violation(), "reuse before the last reader");
}

static void test_a_wait_for_an_unrecorded_event_is_reported(void **state) {
    (void)state;
    await(compute);
    assert_contains(fake_cuda_violation(), "unrecorded event");
}

static void test_an_event_on_another_devices_stream_is_reported(void **state) {
    (void)state;
    assert_int_equal(gpu.ops->fence_record(gpu.self, fence, fake_cuda_stream(1), NULL),
                     NORIA_E_DEVICE);
    assert_contains(fake_cuda_violation(), "wrong context");
}

static void test_a_call_with_no_current_context_is_reported(void **state) {
    (void)state;
    noria_cuda_driver cu;
    assert_ok(noria_cuda_driver_load(&cu, NULL));
    cu_address address;
    assert_int_equal(cu.cuMemAlloc(&address, BYTES), CU_E_INVALID_CONTEXT);
    assert_contains(fake_cuda_violation(), "no current context");
}

static void test_asking_for_another_abi_is_reported(void **state) {
    (void)state;
    void *symbol = dlsym(RTLD_DEFAULT, "cuGetProcAddress_v2");
    cu_lookup lookup;
    memcpy(&lookup, &symbol, sizeof lookup);
    assert_int_equal(lookup("cuCtxSynchronize", &symbol, 13000, 0, NULL), CU_E_INVALID_VALUE);
    assert_contains(fake_cuda_violation(), "wrong ABI");
}

static void test_a_copy_across_registrations_is_reported(void **state) {
    (void)state;
    assert_ok(gpu.ops->pin(gpu.self, host, BYTES, NULL));
    assert_ok(gpu.ops->pin(gpu.self, host + BYTES, BYTES, NULL));
    assert_int_equal(gpu.ops->upload(gpu.self, buffer, 0, host + 1, BYTES, NULL), NORIA_E_DEVICE);
    assert_contains(fake_cuda_violation(), "copy across registrations");
}

static void test_a_copy_past_an_allocation_is_reported(void **state) {
    (void)state;
    assert_int_equal(gpu.ops->upload(gpu.self, buffer, 1, host, sizeof host, NULL), NORIA_E_DEVICE);
    assert_contains(fake_cuda_violation(), "not device memory");
}

static void test_refilling_a_host_buffer_before_its_upload_is_reported(void **state) {
    (void)state;
    fake_cuda_hold(gpu.upload_stream, 1);
    upload();
    memset(host, host[0] + 1, BYTES);
    fake_cuda_hold(gpu.upload_stream, 0);
    fake_cuda_wait(gpu.upload_stream);
    assert_contains(fake_cuda_violation(), "host buffer reused");
}

static void test_freeing_under_a_kernel_is_reported(void **state) {
    (void)state;
    read_on_compute();
    gpu.ops->free(gpu.self, buffer, sizeof host);
    assert_contains(fake_cuda_violation(), "freed while in use");
}

static void test_unpinning_under_a_copy_is_reported(void **state) {
    (void)state;
    assert_ok(gpu.ops->pin(gpu.self, host, BYTES, NULL));
    upload();
    gpu.ops->unpin(gpu.self, host);
    assert_contains(fake_cuda_violation(), "unpinned while in use");
}

static void test_an_unrelaxed_call_during_a_capture_is_reported(void **state) {
    (void)state;
    noria_cuda_driver cu;
    cu_context context;
    assert_ok(noria_cuda_driver_load(&cu, NULL));
    assert_int_equal(cu.cuDevicePrimaryCtxRetain(&context, 0), CU_OK);
    assert_int_equal(cu.cuCtxPushCurrent(context), CU_OK);
    record(gpu.upload_stream);
    fake_cuda_capture(compute, 1);
    assert_int_equal(cu.cuEventSynchronize(fence), CU_E_CAPTURE_UNSUPPORTED);
    assert_int_equal(cu.cuCtxPopCurrent(&context), CU_OK);
    assert_contains(fake_cuda_violation(), "broken capture");
}

static void test_a_leak_is_reported(void **state) {
    (void)state;
    assert_contains(fake_cuda_finish(), "leak: device memory");
}

#define ON_RIG(test) cmocka_unit_test_setup_teardown(test, open_rig, close_rig)

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_RIG(test_work_ordered_both_ways_breaks_no_rule),
        ON_RIG(test_use_before_the_copy_is_reported),
        ON_RIG(test_a_wait_on_an_earlier_record_does_not_cover_a_later_copy),
        ON_RIG(test_reuse_before_the_last_reader_is_reported),
        ON_RIG(test_a_wait_for_an_unrecorded_event_is_reported),
        ON_RIG(test_an_event_on_another_devices_stream_is_reported),
        ON_RIG(test_a_call_with_no_current_context_is_reported),
        ON_RIG(test_asking_for_another_abi_is_reported),
        ON_RIG(test_a_copy_across_registrations_is_reported),
        ON_RIG(test_a_copy_past_an_allocation_is_reported),
        ON_RIG(test_refilling_a_host_buffer_before_its_upload_is_reported),
        ON_RIG(test_freeing_under_a_kernel_is_reported),
        ON_RIG(test_unpinning_under_a_copy_is_reported),
        ON_RIG(test_an_unrelaxed_call_during_a_capture_is_reported),
        ON_RIG(test_a_leak_is_reported),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
