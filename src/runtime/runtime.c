/* The runtime's life, its lock and its worker threads. */
#include <stdlib.h>

#include "memory/host.h"
#include "memory/machine.h"
#include "runtime/internal.h"

/* Two reads in flight saturate a disk; a third covers casts, and waits for uploads. */
enum { DISK_WORKERS = 3, LINK_WORKERS = 2, DEFAULT_PATIENCE_MS = 120000 };

bool noria_await(noria_runtime *rt) {
    return noria_cond_wait_until(&rt->changed, &rt->lock, noria_now_ns() + NORIA_POLL_NS);
}

noria_status noria_latch(noria_runtime *rt, noria_status status, const noria_error *cause) {
    if (status != NORIA_E_DEVICE || rt->fatal.status) return status;
    rt->fatal = *cause;
    pthread_cond_broadcast(&rt->changed);
    return status;
}

noria_status noria_check_device(noria_runtime *rt, noria_error *err) {
    return rt->fatal.status ? noria_fail_as(err, &rt->fatal) : NORIA_OK;
}

noria_status noria_report_device(noria_runtime *rt, noria_error *cause) {
    noria_latch(rt, NORIA_E_DEVICE, cause);
    if (rt->fatal_reported)
        return noria_fail_native(
            cause, NORIA_E_DEVICE, rt->fatal.native_code,
            "the device failed earlier and cannot be used; restart the process");
    rt->fatal_reported = true;
    return noria_fail_as(cause, &rt->fatal);
}

static void *work(void *argument) {
    noria_worker *worker = argument;
    noria_runtime *rt = worker->rt;
    if (rt->ops.thread_start) rt->ops.thread_start(rt->device.self);
    noria_job jobs[NORIA_BATCH];
    pthread_mutex_lock(&rt->lock);
    while (!rt->closed) {
        size_t count = noria_batch_take(rt, worker, jobs);
        if (count) {
            pthread_mutex_unlock(&rt->lock);
            noria_batch_run(rt, jobs, count);
            pthread_mutex_lock(&rt->lock);
            for (size_t i = 0; i < count; i++) noria_job_finish(rt, &jobs[i]);
        } else if (rt->pools[0].doomed || rt->pools[1].doomed) {
            pthread_mutex_unlock(&rt->lock);
            noria_backing_sweep(rt);
            pthread_mutex_lock(&rt->lock);
        } else {
            pthread_cond_wait(&rt->work[worker->lane], &rt->lock);
        }
    }
    pthread_mutex_unlock(&rt->lock);
    noria_ring_close(worker->ring);
    return NULL;
}

static void destroy(noria_runtime *rt) {
    /* Parts point at their wholes, but noria_unit_free() does not follow them. */
    NORIA_EACH(link, &rt->units) noria_unit_free(rt, NORIA_OWNER(link, noria_unit, link));
    noria_backing_sweep(rt);
    noria_fences_close(rt);
    rt->ops.close(rt->device.self);
    if (rt->lender) noria_lender_close(rt->lender);
    for (size_t i = 0; i < rt->source_count; i++) noria_file_close(rt->sources[i]);
    if (rt->spill) noria_spill_close(rt->spill);
    for (size_t i = 0; i < rt->component_count; i++) free(rt->components[i].name);
    noria_order_free(&rt->ahead_of.order);
    free((void *)rt->ahead_of.hints);
    free((void *)rt->sources);
    free((void *)rt->weights);
    free((void *)rt->ordered);
    free(rt->components);
    noria_fork_guard_close(&rt->fork_guard);
    pthread_mutex_destroy(&rt->lock);
    pthread_mutex_destroy(&rt->backing.lock);
    pthread_mutex_destroy(&rt->fences.lock);
    pthread_cond_destroy(&rt->changed);
    for (int lane = 0; lane < LANES; lane++) pthread_cond_destroy(&rt->work[lane]);
    free(rt);
}

void noria_let_go(noria_runtime *rt) {
    if (rt->closed && (rt->pools[0].doomed || rt->pools[1].doomed)) {
        pthread_mutex_unlock(&rt->lock);
        noria_backing_free(rt);
        pthread_mutex_lock(&rt->lock);
    }
    bool last = --rt->holders == 0;
    pthread_mutex_unlock(&rt->lock);
    if (last) destroy(rt);
}

void noria_runtime_close(noria_runtime *rt) {
    if (noria_enter(rt, NULL) != NORIA_OK) return;
    rt->closed = true;
    for (int lane = 0; lane < LANES; lane++) pthread_cond_broadcast(&rt->work[lane]);
    pthread_mutex_unlock(&rt->lock);
    for (size_t i = 0; i < rt->started_workers; i++) pthread_join(rt->workers[i].thread, NULL);

    pthread_mutex_lock(&rt->lock);
    (void)noria_trace_finish(rt, NULL);
    noria_hints_clear(rt);
    for (size_t id = 1; id < rt->weight_count; id++)
        if (rt->weights[id]) noria_weight_forget(rt, rt->weights[id]);
    noria_pool_retire_window(&rt->pools[rt->top]);
    if (rt->staging) noria_pool_doom(&rt->pools[NORIA_TIER_HOST], rt->staging);
    noria_let_go(rt);
}

static noria_status take_device(noria_runtime *rt, const noria_device *given, noria_error *err) {
    NORIA_INIT(noria_device, cpu);
    if (!given) NORIA_TRY(noria_device_open_cpu(&cpu, err));
    NORIA_TRY(noria_struct_in(&rt->device, sizeof rt->device, given ? given : &cpu, err));
    NORIA_TRY(noria_struct_in(&rt->ops, sizeof rt->ops, rt->device.ops, err));
    const noria_device_ops *ops = &rt->ops;
    bool whole = ops->close && ops->alloc && ops->free && ops->memory && ops->upload &&
                 ops->download && ops->synchronize && !ops->pin == !ops->unpin;
    bool fenced = ops->fence_destroy && ops->fence_record && ops->fence_wait && ops->stream_wait;
    if (!whole || (ops->fence_create && !fenced)) {
        if (ops->close) ops->close(rt->device.self);
        return noria_fail(err, NORIA_E_INVALID,
                          "the device lacks a required entry; see noria_device_ops");
    }
    rt->top = rt->device.flags & NORIA_DEVICE_IS_HOST ? NORIA_TIER_HOST : NORIA_TIER_DEVICE;
    if (!noria_has_device(rt)) rt->ops = (noria_device_ops){.close = ops->close};
    if (!ops->fence_create) rt->ops.fence_elapsed = NULL;
    return NORIA_OK;
}

static void initialize(noria_runtime *rt) {
    pthread_mutex_init(&rt->lock, NULL);
    pthread_mutex_init(&rt->backing.lock, NULL);
    pthread_mutex_init(&rt->fences.lock, NULL);
    noria_cond_init(&rt->changed);
    for (int lane = 0; lane < LANES; lane++) {
        noria_cond_init(&rt->work[lane]);
        noria_list_init(&rt->urgent[lane]);
        noria_list_init(&rt->ahead[lane]);
    }
    noria_list_init(&rt->units);
    noria_list_init(&rt->leases);
    noria_fork_guard_open(&rt->fork_guard);
    noria_pool_init(&rt->pools[NORIA_TIER_HOST], NORIA_TIER_HOST, noria_host_page_bytes());
    noria_pool_init(&rt->pools[NORIA_TIER_DEVICE], NORIA_TIER_DEVICE,
                    noria_round_up(noria_max(rt->device.granule_bytes, 1), 256));
    rt->worker_count = DISK_WORKERS + (noria_has_device(rt) ? LINK_WORKERS : 0);
    for (size_t i = 0; i < rt->worker_count; i++)
        rt->workers[i] = (noria_worker){.rt = rt, .lane = i < DISK_WORKERS ? LANE_DISK : LANE_LINK};
    rt->holders = rt->era = rt->ahead_of.walk = 1;
    rt->weight_count = rt->ordered_count = 1;
    rt->ahead_of.resting = true;
    rt->survey.ceiling_bytes = UINT64_MAX;
    if (!rt->config.sharers) rt->config.sharers = 1;
    if (!rt->config.patience_ms) rt->config.patience_ms = DEFAULT_PATIENCE_MS;
    uint64_t pinned = rt->config.pinned_bytes;
    if (pinned == NORIA_AUTO && noria_has_device(rt)) /* the staging ring is always worth pinning */
        pinned = noria_max(noria_auto_pinned(noria_ram_read(NULL), rt->config.sharers),
                           noria_staging_bytes(rt, INT64_MAX));
    rt->backing.pin_budget_bytes = pinned == NORIA_NONE ? 0 : pinned;
}

static noria_status equip(noria_runtime *rt, noria_error *err) {
    NORIA_TRY(noria_spill_open(rt->config.spill_dir, &rt->spill, err));
    rt->config.spill_dir = NULL;
    rt->config.device = NULL;
    if (!noria_has_device(rt) && !(rt->config.flags & NORIA_NO_PAGE_CACHE))
        NORIA_TRY(noria_lender_open(&rt->lender, err));
    NORIA_TRY(noria_fences_open(rt, err));
    uint32_t nameless;
    NORIA_TRY(noria_component_add(rt, "", NORIA_ROLE_MAIN, &nameless, err));
    pthread_mutex_lock(&rt->lock);
    return noria_leave(rt, noria_budgets_open(rt, err));
}

noria_status noria_runtime_create(const noria_config *config, noria_runtime **out,
                                  noria_error *err) {
    /* The device is ours from here on, so it is taken before anything else can fail. */
    noria_runtime first = {0};
    NORIA_TRY(noria_struct_in(&first.config, sizeof first.config, config, err));
    NORIA_TRY(take_device(&first, first.config.device, err));
    noria_runtime *rt = out ? calloc(1, sizeof *rt) : NULL;
    if (!rt) {
        first.ops.close(first.device.self);
        return out ? noria_fail_nomem(err) : noria_fail(err, NORIA_E_INVALID, "out is NULL");
    }
    *rt = first;
    initialize(rt);
    noria_status status = equip(rt, err);
    if (status == NORIA_OK)
        *out = rt;
    else
        noria_runtime_close(rt);
    return status;
}

noria_status noria_runtime_open(const noria_config *config, noria_runtime **out, noria_error *err) {
    noria_runtime *rt = NULL;
    NORIA_TRY(noria_runtime_create(config, out ? &rt : NULL, err));
    for (; rt->started_workers < rt->worker_count; rt->started_workers++) {
        noria_worker *worker = &rt->workers[rt->started_workers];
        const char *name = worker->lane == LANE_DISK ? "noria-disk" : "noria-link";
        noria_status status = noria_thread_start(&worker->thread, name, work, worker, err);
        if (status == NORIA_OK) continue;
        noria_runtime_close(rt);
        return status;
    }
    *out = rt;
    return NORIA_OK;
}
