/* Budgets: what they must cover, and changing them while the runtime is in use. */
#include "runtime/internal.h"

uint64_t noria_staging_bytes(const noria_runtime *rt, uint64_t ram_bytes) {
    /* On the CPU only casts and ragged edges are staged, and a piece should stay in the cache. */
    bool device = noria_has_device(rt);
    uint64_t page = rt->pools[NORIA_TIER_HOST].granule_bytes;
    uint64_t share = noria_min(ram_bytes / (device ? 128 : 256), (device ? 8 : 2) * NORIA_MIB);
    share =
        noria_max(noria_round_down(share, page), noria_max(page, (device ? 4 : 2) * NORIA_PAGE));
    return share * rt->worker_count;
}

uint64_t noria_budget_for(const noria_runtime *rt, noria_tier tier, uint64_t room_bytes) {
    const noria_pool *pool = &rt->pools[tier];
    uint64_t bytes = room_bytes + pool->reserved_bytes + pool->claimed_bytes;
    if (tier == NORIA_TIER_DEVICE) return bytes;
    /* Staging grows with the budget in steps, so a little more than the least may be too little. */
    uint64_t staging = noria_staging_bytes(rt, pool->budget_bytes);
    if (bytes + staging <= pool->budget_bytes) staging = 0;
    while (noria_staging_bytes(rt, bytes + staging) > staging)
        staging = noria_staging_bytes(rt, bytes + staging);
    return bytes + staging;
}

noria_status noria_fail_budget(const noria_runtime *rt, noria_tier tier, uint64_t budget_bytes,
                               uint64_t needed_bytes, const noria_unit *unit, noria_error *err) {
    if (!err) return NORIA_E_BUDGET;
    const char *option = tier == NORIA_TIER_HOST ? "ram" : "vram";
    const noria_weight *weight = unit ? noria_origin(unit->weights) : NULL;
    bool held = false;
    NORIA_EACH(link, &rt->leases) held |= NORIA_OWNER(link, noria_lease, link)->granted;
    /* The size that is shown is rounded up, and must do as well. */
    uint64_t shown = needed_bytes;
    if (tier == NORIA_TIER_HOST) shown += rt->worker_count * rt->pools[tier].granule_bytes;
    noria_describe(err, NORIA_E_BUDGET, 0, "%s=%s is too small for %s%s; set %s to %s or more",
                   option, noria_size_text(budget_bytes).text,
                   weight ? weight->name : "the buffers and tensors that must stay in memory",
                   held ? ", beside the weights that are in use or were kept from a scope" : "",
                   option, noria_size_text(shown).text);
    err->tier = tier;
    err->needed_bytes = needed_bytes;
    return NORIA_E_BUDGET;
}

uint64_t noria_least_budget(noria_runtime *rt, noria_tier tier, const noria_unit **largest) {
    uint64_t room = noria_least_room(rt, tier, largest);
    if (tier == rt->top)
        room = noria_max(room, noria_held_bytes(rt, HELD_FOR_GOOD, noria_this_thread()));
    return noria_budget_for(rt, tier, room);
}

static noria_status check_least(noria_runtime *rt, noria_tier tier, noria_error *err) {
    const noria_unit *largest;
    uint64_t least = noria_least_budget(rt, tier, &largest);
    uint64_t budget = rt->pools[tier].budget_bytes;
    return least <= budget ? NORIA_OK : noria_fail_budget(rt, tier, budget, least, largest, err);
}

static noria_status set_staging(noria_runtime *rt, uint64_t bytes, noria_error *err) {
    noria_pool *pool = &rt->pools[NORIA_TIER_HOST];
    if (rt->staging && rt->staging->bytes == bytes) return NORIA_OK;
    noria_segment *staging = noria_pool_charge(pool, 0);
    if (!staging) return noria_fail_nomem(err);
    rt->pauses++;
    while (rt->running_jobs) noria_await(rt);
    rt->pauses--;
    if (rt->staging) noria_pool_doom(pool, rt->staging);
    noria_pool_extend(pool, staging, bytes);
    staging->wants_pin = true;
    rt->staging = staging;
    rt->staging_bytes = bytes / rt->worker_count;
    for (int lane = 0; lane < LANES; lane++) pthread_cond_broadcast(&rt->work[lane]);
    return NORIA_OK;
}

static noria_status clear(noria_runtime *rt, noria_tier tier, uint64_t bytes, noria_error *err) {
    noria_pool *pool = &rt->pools[tier];
    for (uint64_t idle_ns = 0;;) {
        noria_outcome outcome = noria_make_room(rt, tier, bytes, true);
        if (outcome == ROOM_DONE) return NORIA_OK;
        NORIA_TRY(noria_check_device(rt, err));
        if (outcome == ROOM_NEVER && rt->failures[MOVE_SAVE].status)
            return noria_move_report(rt, MOVE_SAVE, err);
        NORIA_TRY(check_least(rt, tier, err));
        if (idle_ns > rt->config.patience_ms * (uint64_t)1000000)
            return noria_fail_budget(rt, tier, pool->budget_bytes,
                                     pool->used_bytes + pool->claimed_bytes + bytes, NULL, err);
        idle_ns = noria_await(rt) || rt->open_moves ? 0 : idle_ns + NORIA_POLL_NS;
    }
}

noria_status noria_budget_settle(noria_runtime *rt, noria_tier tier, noria_error *err) {
    NORIA_TRY(check_least(rt, tier, err));
    uint64_t staging = noria_staging_bytes(rt, rt->pools[NORIA_TIER_HOST].budget_bytes);
    if (staging < rt->staging->bytes) NORIA_TRY(set_staging(rt, staging, err));
    rt->plan.outdated = true;
    if (!noria_plan_update(rt)) return noria_fail_nomem(err);
    uint64_t growth = tier == NORIA_TIER_HOST ? staging - rt->staging->bytes : 0;
    noria_pool *pool = &rt->pools[tier];
    rt->clearing++;
    noria_status status = clear(rt, tier, growth, err);
    if (status == NORIA_OK && growth) {
        pool->claimed_bytes += growth;
        status = set_staging(rt, staging, err);
        pool->claimed_bytes -= growth;
    }
    rt->clearing--;
    pthread_cond_broadcast(&rt->changed);
    return status;
}

static noria_status budget_from(noria_runtime *rt, noria_tier tier, uint64_t given, uint64_t *bytes,
                                noria_error *err) {
    *bytes = noria_min(given, INT64_MAX / 2);
    return given == NORIA_AUTO ? noria_survey_measure(rt, tier, bytes, err) : NORIA_OK;
}

noria_status noria_budgets_open(noria_runtime *rt, noria_error *err) {
    uint64_t given[] = {rt->config.vram_bytes, rt->config.ram_bytes};
    for (noria_tier tier = rt->top; tier <= NORIA_TIER_HOST; tier++) {
        rt->survey.automatic[tier] = given[tier] == NORIA_AUTO;
        NORIA_TRY(budget_from(rt, tier, given[tier], &rt->pools[tier].budget_bytes, err));
    }
    rt->survey.warming = rt->survey.automatic[NORIA_TIER_DEVICE];
    /* A budget below the staging is refused later, when the size that would do is known. */
    return set_staging(rt, noria_staging_bytes(rt, rt->pools[NORIA_TIER_HOST].budget_bytes), err);
}

/* One thread at a time changes a budget. The memory has really been returned at the end. */
static noria_status begin_adjusting(noria_runtime *rt, noria_tier tier, noria_error *err) {
    NORIA_TRY(noria_enter(rt, err));
    if (tier != rt->top && tier != NORIA_TIER_HOST)
        return noria_leave(rt, noria_fail(err, NORIA_E_INVALID,
                                          "that tier has no budget; on the CPU there is only ram"));
    while (rt->adjusting) noria_await(rt);
    rt->adjusting = true;
    return NORIA_OK;
}

static noria_status end_adjusting(noria_runtime *rt, noria_status status) {
    rt->adjusting = false;
    rt->plan.outdated |= status != NORIA_OK;
    pthread_cond_broadcast(&rt->changed);
    pthread_mutex_unlock(&rt->lock);
    noria_backing_sweep(rt);
    noria_spill_trim(rt->spill);
    return status;
}

static noria_status resize(noria_runtime *rt, noria_tier tier, uint64_t given, noria_error *err) {
    uint64_t bytes;
    NORIA_TRY(budget_from(rt, tier, given, &bytes, err));
    noria_pool *pool = &rt->pools[tier];
    uint64_t before = pool->budget_bytes;
    bool was_warming = rt->survey.warming;
    pool->budget_bytes = bytes;
    if (tier == NORIA_TIER_DEVICE && given != NORIA_AUTO) rt->survey.warming = false;
    noria_status status = noria_budget_settle(rt, tier, err);
    if (status == NORIA_OK) {
        rt->survey.automatic[tier] = given == NORIA_AUTO;
    } else {
        pool->budget_bytes = noria_max(before, status == NORIA_E_BUDGET ? 0 : pool->used_bytes);
        rt->survey.warming = was_warming;
    }
    return status;
}

noria_status noria_runtime_resize(noria_runtime *rt, noria_tier tier, uint64_t bytes,
                                  noria_error *err) {
    NORIA_TRY(begin_adjusting(rt, tier, err));
    return end_adjusting(rt, resize(rt, tier, bytes, err));
}

static noria_status reserve(noria_runtime *rt, uint32_t component, noria_tier tier, int64_t bytes,
                            noria_error *err) {
    NORIA_TRY(noria_component_check(rt, component, err));
    noria_pool *pool = &rt->pools[tier];
    if (bytes > INT64_MAX / 4 || bytes < -(int64_t)rt->components[component].reserved_bytes[tier])
        return noria_fail(err, NORIA_E_INVALID, "give back no more than was reserved");
    if (bytes > 0) {
        pool->claimed_bytes += (uint64_t)bytes;
        noria_status status = noria_budget_settle(rt, tier, err);
        pool->claimed_bytes -= (uint64_t)bytes;
        NORIA_TRY(status);
    }
    noria_pool_reserve(pool, bytes);
    rt->plan.outdated |= bytes < 0;
    rt->components[component].reserved_bytes[tier] += (uint64_t)bytes;
    if (component) NORIA_COUNT(rt, component, weight_bytes, (uint64_t)bytes);
    return NORIA_OK;
}

noria_status noria_reserve(noria_runtime *rt, uint32_t component, noria_tier tier, int64_t bytes,
                           noria_error *err) {
    NORIA_TRY(begin_adjusting(rt, tier, err));
    return end_adjusting(rt, reserve(rt, component, tier, bytes, err));
}

noria_status noria_runtime_plan(noria_runtime *rt, noria_error *err) {
    NORIA_TRY(noria_enter(rt, err));
    noria_status status = check_least(rt, rt->top, err);
    if (status == NORIA_OK) status = check_least(rt, NORIA_TIER_HOST, err);
    rt->plan.outdated = true;
    if (status == NORIA_OK && !noria_plan_update(rt)) status = noria_fail_nomem(err);
    return noria_leave(rt, status);
}

static noria_status drain(noria_runtime *rt, uint32_t timeout_ms, noria_error *err) {
    uint64_t deadline_ns = noria_now_ns() + timeout_ms * (uint64_t)1000000;
    while (rt->open_moves && !rt->fatal.status)
        if (!noria_cond_wait_until(&rt->changed, &rt->lock, deadline_ns) && rt->open_moves)
            return noria_fail(err, NORIA_E_BUSY,
                              "weights were still moving after %u ms; wait with a longer timeout",
                              timeout_ms);
    if (rt->fatal.status) {
        noria_error cause = rt->fatal;
        noria_report_device(rt, &cause);
        return noria_fail_as(err, &cause);
    }
    if (rt->failures[MOVE_SAVE].status) return noria_move_report(rt, MOVE_SAVE, err);
    return rt->failures[MOVE_LOAD].status ? noria_move_report(rt, MOVE_LOAD, err) : NORIA_OK;
}

noria_status noria_runtime_drain(noria_runtime *rt, uint32_t timeout_ms, noria_error *err) {
    NORIA_TRY(noria_enter(rt, err));
    NORIA_TRY(noria_leave(rt, drain(rt, timeout_ms, err)));
    noria_backing_sweep(rt);
    noria_spill_trim(rt->spill);
    return NORIA_OK;
}
