/* A runtime with its threads, over one file of equal weights. */
#include "support/rig.h"

noria_runtime *rig_open(uint64_t slots, const noria_config *config, uint32_t weight_flags) {
    disk_write(RIG_FILE, RIG_WEIGHTS * RIG_WEIGHT_BYTES, RIG_SEED);
    noria_config full = config ? *config : (noria_config){0};
    full.size = sizeof full;
    full.ram_bytes = slots * RIG_WEIGHT_BYTES + RIG_STAGING_BYTES;
    full.flags |= NORIA_AUDIT;
    full.spill_dir = ".";
    noria_runtime *rt;
    assert_ok(noria_runtime_open(&full, &rt, NULL));
    noria_range range = {.bytes = RIG_WEIGHT_BYTES};
    assert_ok(noria_source_open(rt, RIG_FILE, &range.source, NULL));
    for (uint32_t i = 0, id; i < RIG_WEIGHTS; i++, range.offset += RIG_WEIGHT_BYTES) {
        NORIA_INIT(noria_weight_desc, desc);
        desc.name = "a \"weight\"\x1b\xff";
        desc.ranges = &range;
        desc.range_count = 1;
        desc.block = 1 + i / 2;
        desc.flags = weight_flags;
        desc.row_bytes = weight_flags ? RIG_WEIGHT_BYTES / RIG_ROWS : 0;
        assert_ok(noria_weight_add(rt, &desc, &id, NULL));
    }
    return rt;
}

noria_lease *rig_lease(noria_runtime *rt, uint32_t weight, uint32_t flags, noria_view *view) {
    noria_request request = {.weight = weight, .flags = flags};
    noria_lease *lease = NULL;
    noria_error err;
    if (noria_lease_acquire(rt, &request, 1, NULL, view, &lease, &err)) fail_msg("%s", err.message);
    return lease;
}

noria_status rig_try(noria_runtime *rt, uint32_t weight, noria_error *err) {
    noria_request request = {.weight = weight};
    noria_lease *lease;
    noria_view view;
    NORIA_TRY(noria_lease_acquire(rt, &request, 1, NULL, &view, &lease, err));
    return noria_lease_release(lease, err);
}

bool rig_is_original(const noria_view *view, uint32_t weight) {
    return disk_matches(view->data, (weight - 1) * RIG_WEIGHT_BYTES, RIG_WEIGHT_BYTES, RIG_SEED);
}

void rig_step(noria_runtime *rt) {
    for (uint32_t weight = 1; weight <= RIG_WEIGHTS; weight++) {
        noria_view view;
        noria_lease *lease = rig_lease(rt, weight, 0, &view);
        assert_true(rig_is_original(&view, weight));
        assert_ok(noria_lease_release(lease, NULL));
    }
}

noria_stats rig_stats(noria_runtime *rt) {
    NORIA_INIT(noria_stats, stats);
    assert_ok(noria_stats_get(rt, 0, &stats, NULL));
    return stats;
}
