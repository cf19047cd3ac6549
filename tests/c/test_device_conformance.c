/* The conformance suite on the devices that C can open. Python runs it on the others. */
#include "fake_cuda/testing.h"
#include "support/conformance.h"

static void assert_conforms(noria_device device) {
    for (int i = 0; conformance_name(i); i++) {
        const char *failure = conformance_run(i, &device);
        if (failure) fail_msg("%s: %s", conformance_name(i), failure);
    }
    device.ops->close(device.self);
}

static void test_the_cpu_conforms(void **state) {
    (void)state;
    NORIA_INIT(noria_device, device);
    assert_ok(noria_device_open_cpu(&device, NULL));
    assert_int_equal(device.flags, NORIA_DEVICE_IS_HOST);
    assert_conforms(device);
}

static void test_cuda_conforms_at_every_index(void **state) {
    (void)state;
    start_fake((fake_cuda_settings){.latency_ns = 1000, .jitter_ns = 300000, .seed = 1});
    assert_conforms(open_gpu(0));
    assert_conforms(open_gpu(1));
    assert_driver_clean();
}

static void test_cuda_conforms_where_nothing_can_be_pinned(void **state) {
    (void)state;
    start_fake((fake_cuda_settings){.latency_ns = 1000, .pin_limit_bytes = 1});
    assert_conforms(open_gpu(0));
    assert_int_equal(driver_counts().peak_pinned_bytes, 0);
    assert_driver_clean();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_cpu_conforms),
        cmocka_unit_test(test_cuda_conforms_at_every_index),
        cmocka_unit_test(test_cuda_conforms_where_nothing_can_be_pinned),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
