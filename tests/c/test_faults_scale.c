/* Many tensors and many leases: nothing is left behind, and memory stays flat.
 * bench/scale.c has the times. */
#include <malloc.h>

#include "faults/fixture.h"

#define TENSOR_BYTES NORIA_PAGE

static uint32_t ids[100000];

/* Tensors overlap in the file, so that it can be small. */
static noria_runtime *set_up(uint32_t count, uint64_t ram_bytes) {
    disk_write("weights", 256 * TENSOR_BYTES, 1);
    noria_config config = {.size = sizeof config, .ram_bytes = ram_bytes};
    noria_runtime *rt = NULL;
    noria_range range = {.bytes = TENSOR_BYTES};
    assert_ok(noria_runtime_open(&config, &rt, NULL));
    assert_ok(noria_source_open(rt, "weights", &range.source, NULL));
    for (uint32_t i = 0; i < count; i++) {
        range.offset = i % 256 * TENSOR_BYTES;
        noria_weight_desc desc = {.size = sizeof desc, .ranges = &range, .range_count = 1};
        desc.name = "weight";
        assert_ok(noria_weight_add(rt, &desc, &ids[i], NULL));
    }
    assert_ok(noria_runtime_plan(rt, NULL));
    return rt;
}

static void use(noria_runtime *rt, uint32_t tensor) {
    noria_view view;
    noria_lease *lease = NULL;
    assert_ok(noria_lease_acquire(rt, &(noria_request){.weight = ids[tensor]}, 1, NULL, &view,
                                  &lease, NULL));
    assert_true(disk_matches(view.data, tensor % 256 * TENSOR_BYTES, 8, 1));
    assert_ok(noria_lease_release(lease, NULL));
}

static void test_a_hundred_thousand_tensors_stream_inside_the_budget(void **state) {
    (void)state;
    faults_detach(NULL); /* the ledger is not made for this many blocks */
    noria_runtime *rt = set_up(100000, 32 * NORIA_MIB);
    for (uint32_t i = 0; i < 100000; i++) use(rt, i);
    NORIA_INIT(noria_stats, stats);
    assert_ok(noria_stats_get(rt, 0, &stats, NULL));
    assert_true(stats.peak_ram_bytes <= 32 * NORIA_MIB);
    noria_runtime_close(rt);
}

static int64_t heap_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return (int64_t)(heap.uordblks + heap.hblkhd);
}

/* A cycle that fits, and now and then one of many tensors that do not, in no order. */
static void test_memory_stays_flat_over_a_million_leases(void **state) {
    (void)state;
    noria_runtime *rt = set_up(1024, NORIA_MIB);
    faults_held warm = {0};
    int64_t warm_heap_bytes = 0;
    for (uint64_t lease = 0; lease < 1000000; lease++) {
        use(rt, lease % 65 < 64 ? lease % 65 : lease * 0x9E3779B97F4A7C15U >> 54);
        if (lease != 200000) continue;
        warm = faults_count_held();
        warm_heap_bytes = heap_bytes();
    }
    faults_held late = faults_count_held();
    assert_true(late.heap_blocks <= warm.heap_blocks + 256); /* a block for each slot at most */
    assert_true(late.mapped_bytes <= warm.mapped_bytes + (int64_t)NORIA_MIB);
    assert_true(heap_bytes() <= warm_heap_bytes + 64 * (int64_t)NORIA_KIB);
    noria_runtime_close(rt);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        FAULTS_TEST(test_a_hundred_thousand_tensors_stream_inside_the_budget),
        FAULTS_TEST(test_memory_stays_flat_over_a_million_leases),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
