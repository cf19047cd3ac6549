/* Opens and closes a stash, sizes its budgets, and lets callers wait on it. */
#include "runtime/stash.h"

#include <stdlib.h>

#include "memory/host.h"
#include "memory/machine.h"

/* Bytes on their way that hide a link's latency many times over. */
#define WINDOW_BYTES (256 * NORIA_MIB)
#define PIECE_BYTES (4 * NORIA_MIB)
#define POLL_NS ((uint64_t)50000000)

static noria_status check_usable(const noria_stash *stash, noria_error *err) {
    if (!stash) return noria_fail(err, NORIA_E_INVALID, "the stash is NULL; open one first");
    if (!noria_forked(&stash->guard)) return NORIA_OK;
    return noria_fail(err, NORIA_E_STATE,
                      "a stash cannot be used in the child of a fork; open a new one there");
}

/* ---- Budgets ---- */

static uint64_t least_bytes(void) { return 16 * noria_host_page_bytes(); }

static noria_status read_runtime(noria_runtime *rt, uint64_t *budget_bytes, uint64_t *spare_bytes,
                                 noria_error *err) {
    NORIA_INIT(noria_stats, stats);
    NORIA_INIT(noria_plan_summary, plan);
    NORIA_TRY(noria_stats_get(rt, 0, &stats, err));
    NORIA_TRY(noria_plan_preview(rt, 0, 0, &plan, err));
    *budget_bytes = stats.ram_budget_bytes;
    *spare_bytes = noria_less(stats.ram_budget_bytes, plan.least_ram_bytes);
    return NORIA_OK;
}

static noria_status choose_budgets(noria_stash *stash, noria_error *err) {
    noria_stash_config *config = &stash->config;
    uint32_t sharers = config->sharers ? config->sharers : 1;
    noria_ram ram = noria_ram_read(NULL);
    uint64_t shared_bytes = 0, spare_bytes = noria_auto_ram(ram, 0, sharers);
    if (config->runtime) NORIA_TRY(read_runtime(config->runtime, &shared_bytes, &spare_bytes, err));

    /* Parking is meant to free the device, and on the CPU that is the very memory we hold. */
    uint64_t budget = config->ram_bytes;
    if (budget == NORIA_AUTO) {
        budget = stash->on_host ? noria_min(spare_bytes / 4, WINDOW_BYTES) : spare_bytes / 2;
        budget = noria_max(budget, least_bytes());
    }
    if (budget < least_bytes()) {
        noria_describe(err, NORIA_E_BUDGET, 0, "ram=%s is too small for a stash; pass %s or more",
                       noria_size_text(budget).text, noria_size_text(least_bytes()).text);
        if (err) err->tier = NORIA_TIER_HOST, err->needed_bytes = least_bytes();
        return NORIA_E_BUDGET;
    }
    config->ram_bytes = budget = noria_min(budget, INT64_MAX);
    if (!config->vram_bytes) config->vram_bytes = WINDOW_BYTES;
    stash->stay_limit_bytes = budget - noria_min(budget / 2, 2 * WINDOW_BYTES);

    /* On a device, four pieces fit in the half that nothing stays in: two out and two back. */
    stash->piece_bytes = PIECE_BYTES;
    while (!stash->on_host && stash->piece_bytes > budget / 8) stash->piece_bytes /= 2;

    uint64_t pinned = config->pinned_bytes;
    if (pinned == NORIA_AUTO) pinned = noria_auto_pinned(ram, sharers);
    if (pinned == NORIA_NONE || stash->on_host || !stash->ops.pin) pinned = 0;
    /* The runtime may come to pin all that is left to it. */
    stash->pin_limit_bytes = noria_less(pinned, noria_less(shared_bytes, budget));
    return NORIA_OK;
}

static void refund_runtime(noria_stash *stash) {
    noria_stash_config *config = &stash->config;
    if (config->runtime)
        (void)noria_reserve(config->runtime, 0, NORIA_TIER_HOST, -(int64_t)config->ram_bytes, NULL);
    config->runtime = NULL;
}

/* ---- Opening and closing ---- */

static noria_status read_device(const noria_device *given, noria_device *device,
                                noria_device_ops *ops, noria_error *err) {
    *device = (noria_device){.size = sizeof *device};
    if (given)
        NORIA_TRY(noria_struct_in(device, sizeof *device, given, err));
    else
        NORIA_TRY(noria_device_open_cpu(device, err));
    return noria_struct_in(ops, sizeof *ops, device->ops, err);
}

static noria_status check_device(const noria_stash *stash, noria_error *err) {
    const noria_device_ops *ops = &stash->ops;
    if (stash->on_host) return NORIA_OK;
    bool fenced = ops->fence_destroy && ops->fence_record && ops->fence_wait && ops->stream_wait;
    if (!ops->upload || !ops->download || !ops->synchronize || (ops->pin && !ops->unpin) ||
        (ops->fence_create && !fenced))
        return noria_fail(err, NORIA_E_INVALID, "the device lacks entries; see noria_device_ops");
    if (stash->config.allocate) return NORIA_OK;
    return noria_fail(err, NORIA_E_INVALID,
                      "a stash on a device needs memory to return bytes to; set `allocate`");
}

static noria_status start_workers(noria_stash *stash, noria_error *err) {
    /* Two on each link, so that one's transfer covers the other's waking up. */
    static const stash_link links[STASH_MAX_WORKERS] = {STASH_DISK, STASH_DISK, STASH_DOWN,
                                                        STASH_DOWN, STASH_UP,   STASH_UP};
    for (size_t count = stash->on_host ? 2 : STASH_MAX_WORKERS; stash->worker_count < count;) {
        stash_worker *worker = &stash->workers[stash->worker_count];
        *worker = (stash_worker){.stash = stash, .link = links[stash->worker_count]};
        NORIA_TRY(
            noria_thread_start(&worker->thread, "noria-stash", noria_stash_work, worker, err));
        stash->worker_count++;
    }
    return NORIA_OK;
}

static void init_state(noria_stash *stash) {
    noria_fork_guard_open(&stash->guard);
    pthread_mutex_init(&stash->lock, NULL);
    noria_cond_init(&stash->changed);
    for (int link = 0; link < STASH_LINKS; link++) noria_cond_init(&stash->work[link]);
    for (int lane = 0; lane < STASH_LANES; lane++)
        stash_list_init(&stash->lanes[lane].entries, NULL);
    stash_list_init(&stash->staying, NULL);
    stash_list_init(&stash->leaving, NULL);
    stash_list_init(&stash->arriving, NULL);
    stash_list_init(&stash->returning, NULL);
    stash->owners = 1;
}

/* Whatever this has done when it fails, closing undoes. */
static noria_status set_up(noria_stash *stash, const noria_stash_config *config, noria_error *err) {
    stash->config = *config;
    stash->on_host = stash->device.flags & NORIA_DEVICE_IS_HOST;
    noria_status status = check_device(stash, err);
    if (status == NORIA_OK) status = choose_budgets(stash, err);
    if (status == NORIA_OK && config->runtime)
        status = noria_reserve(config->runtime, 0, NORIA_TIER_HOST,
                               (int64_t)stash->config.ram_bytes, err);
    if (status != NORIA_OK) {
        stash->config.runtime = NULL;
        return status;
    }
    stash->table = calloc(STASH_MAX_AHEAD, sizeof(stash_entry *));
    if (!stash->table) return noria_fail_nomem(err);
    stash->table_size = STASH_MAX_AHEAD;
    NORIA_TRY(noria_spill_open(config->spill_dir, &stash->spill, err));
    return start_workers(stash, err);
}

noria_status noria_stash_open(const noria_stash_config *config, noria_stash **out,
                              noria_error *err) {
    noria_stash_config ours;
    noria_device device;
    noria_device_ops ops;
    NORIA_TRY(noria_struct_in(&ours, sizeof ours, config, err));
    NORIA_TRY(read_device(ours.device, &device, &ops, err));
    noria_stash *stash = out ? calloc(1, sizeof *stash) : NULL;
    if (!stash) {
        if (ops.close) ops.close(device.self);
        if (out) return noria_fail_nomem(err);
        return noria_fail(err, NORIA_E_INVALID, "`out` is NULL; pass a place for the stash");
    }
    stash->device = device;
    stash->ops = ops;
    init_state(stash);
    noria_status status = set_up(stash, &ours, err);
    if (status == NORIA_OK)
        *out = stash;
    else
        noria_stash_close(stash);
    return status;
}

void noria_stash_close(noria_stash *stash) {
    if (check_usable(stash, NULL) != NORIA_OK) return;
    stash_worker *self = NULL;
    for (size_t i = 0; i < stash->worker_count; i++)
        if (pthread_equal(stash->workers[i].thread, pthread_self())) self = &stash->workers[i];
    /* A garbage collector can run in a callback, and so close us on one of our own threads. That
     * one finishes after its job, by when the runtime may be gone. */
    if (self) refund_runtime(stash);
    pthread_mutex_lock(&stash->lock);
    stash->closing = true;
    stash->closer = self;
    for (int link = 0; link < STASH_LINKS; link++) pthread_cond_broadcast(&stash->work[link]);
    pthread_mutex_unlock(&stash->lock);
    if (!self) noria_stash_finish(stash);
}

void noria_stash_finish(noria_stash *stash) {
    for (size_t i = 0; i < stash->worker_count; i++) {
        if (&stash->workers[i] == stash->closer)
            pthread_detach(stash->workers[i].thread);
        else
            pthread_join(stash->workers[i].thread, NULL);
    }
    noria_stash_clear(stash);
    if (stash->spill) noria_spill_close(stash->spill);
    if (stash->ops.close) stash->ops.close(stash->device.self);
    refund_runtime(stash);
    pthread_mutex_lock(&stash->lock);
    noria_stash_disown(stash);
}

void noria_stash_disown(noria_stash *stash) {
    bool last = --stash->owners == 0;
    pthread_mutex_unlock(&stash->lock);
    if (!last) return;
    for (int link = 0; link < STASH_LINKS; link++) pthread_cond_destroy(&stash->work[link]);
    pthread_cond_destroy(&stash->changed);
    pthread_mutex_destroy(&stash->lock);
    noria_fork_guard_close(&stash->guard);
    free((void *)stash->table);
    free(stash);
}

/* ---- Waiting and watching ---- */

noria_status noria_stash_begin(noria_stash *stash, const noria_stash_options *options,
                               stash_call *call, noria_error *err) {
    NORIA_TRY(check_usable(stash, err));
    *call = (stash_call){.poll_at_ns = noria_now_ns() + POLL_NS};
    if (options) NORIA_TRY(noria_struct_in(&call->options, sizeof call->options, options, err));
    if (call->options.flags & ~(uint32_t)NORIA_STASH_STACKED)
        return noria_fail(err, NORIA_E_INVALID, "unknown flags; use NORIA_STASH_STACKED or 0");
    if (call->options.next_count && !call->options.next)
        return noria_fail(err, NORIA_E_INVALID, "`next` is NULL; set `next_count` to 0");
    if (!stash->ops.stream_check) return NORIA_OK;
    return stash->ops.stream_check(stash->device.self, call->options.stream, err);
}

noria_status noria_stash_wait(noria_stash *stash, stash_call *call, noria_error *err) {
    uint64_t start = noria_now_ns();
    (void)noria_cond_wait_until(&stash->changed, &stash->lock, call->poll_at_ns);
    uint64_t now = noria_now_ns();
    stash->stats.stall_ns += now - start;
    if (now < call->poll_at_ns) return NORIA_OK;
    call->poll_at_ns = now + POLL_NS;
    if (!call->options.interrupted) return NORIA_OK;
    pthread_mutex_unlock(&stash->lock);
    int stop = call->options.interrupted(call->options.context);
    pthread_mutex_lock(&stash->lock);
    if (!stop) return NORIA_OK;
    return noria_fail(err, NORIA_E_INTERRUPTED, "interrupted while waiting for the stash");
}

void noria_stash_resume(noria_stash *stash) {
    if (!stash->paused || stash->failure.status != NORIA_OK) return;
    stash->paused = false;
    stash->attempts++;
    noria_stash_wake(stash);
}

noria_status noria_stash_report(noria_stash *stash, noria_error *err) {
    if (stash->failure.status == NORIA_OK) return NORIA_OK;
    noria_status status = noria_fail_as(err, &stash->failure);
    stash->failure.status = NORIA_OK;
    pthread_cond_broadcast(&stash->changed); /* whoever else waits for room will try again */
    return status;
}

noria_status noria_stash_drain(noria_stash *stash, uint32_t timeout_ms, noria_error *err) {
    NORIA_TRY(check_usable(stash, err));
    uint64_t deadline = noria_now_ns() + (uint64_t)timeout_ms * 1000000U;
    pthread_mutex_lock(&stash->lock);
    noria_stash_resume(stash);
    bool in_time = timeout_ms > 0;
    while (in_time && !noria_stash_is_idle(stash))
        in_time = noria_cond_wait_until(&stash->changed, &stash->lock, deadline);
    bool idle = noria_stash_is_idle(stash);
    noria_status status = noria_stash_report(stash, err);
    pthread_mutex_unlock(&stash->lock);
    if (status != NORIA_OK || idle) return status;
    return noria_fail(err, NORIA_E_BUSY, "the stash is still moving bytes after %u ms; wait longer",
                      (unsigned)timeout_ms);
}

noria_status noria_stash_stats_get(noria_stash *stash, noria_stash_stats *out, noria_error *err) {
    NORIA_TRY(check_usable(stash, err));
    pthread_mutex_lock(&stash->lock);
    noria_stash_stats stats = stash->stats;
    stats.ram_bytes = stash->used_bytes + stash->idle_bytes;
    stats.vram_bytes = noria_stash_vram_bytes(stash);
    stats.ram_budget_bytes = stash->config.ram_bytes;
    pthread_mutex_unlock(&stash->lock);
    return noria_struct_out(out, &stats, sizeof stats, err);
}

void noria_stash_drop(noria_stash *stash, uint64_t key) {
    if (check_usable(stash, NULL) != NORIA_OK) return;
    pthread_mutex_lock(&stash->lock);
    stash_entry *entry = noria_stash_find(stash, key);
    if (entry) {
        /* A step that is given up must not fail the next one too. */
        if (key == stash->failed_key) stash->failure.status = NORIA_OK;
        noria_stash_forget(stash, entry);
        noria_stash_settle(stash, entry);
    }
    pthread_mutex_unlock(&stash->lock);
}

void noria_stash_clear(noria_stash *stash) {
    if (check_usable(stash, NULL) != NORIA_OK) return;
    pthread_mutex_lock(&stash->lock);
    for (int lane = 0; lane < STASH_LANES; lane++) {
        for (stash_entry *entry; (entry = stash->lanes[lane].entries.next->entry);) {
            noria_stash_forget(stash, entry);
            noria_stash_settle(stash, entry);
        }
    }
    stash->failure.status = NORIA_OK;
    noria_stash_trim(stash, 0);
    noria_stash_wake(stash);
    bool closing = stash->closing;
    pthread_mutex_unlock(&stash->lock);
    if (!closing) noria_spill_trim(stash->spill);
}
