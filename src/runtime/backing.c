/* Gives segments their real memory, pins it, and takes it back. Any of these calls may block, so
 * they run outside the runtime's lock, one at a time. What is no longer charged is freed before
 * anything is allocated, so the real total never passes the charged peak. */
#include <stdio.h>
#include <stdlib.h>

#include "memory/host.h"
#include "runtime/internal.h"

static void free_segment(noria_runtime *rt, noria_segment *segment) {
    if (segment->ready && segment->tier == NORIA_TIER_DEVICE) {
        rt->ops.free(rt->device.self, segment->buffer, segment->bytes);
        rt->backing.device_bytes -= segment->bytes;
    } else if (segment->ready) {
        if (segment->lent) {
            noria_lender_forget(rt->lender, segment->buffer, segment->bytes);
            rt->backing.lent_bytes -= segment->bytes;
        }
        rt->backing.host_bytes -= segment->bytes;
        if (segment->pinned) {
            rt->ops.unpin(rt->device.self, segment->buffer);
            rt->backing.pinned_bytes -= segment->bytes;
        }
        noria_host_free(segment->buffer, segment->bytes);
    }
    free(segment);
}

void noria_backing_free(noria_runtime *rt) {
    noria_segment *doomed[2];
    pthread_mutex_lock(&rt->lock);
    for (int tier = 0; tier < 2; tier++) {
        doomed[tier] = rt->pools[tier].doomed;
        rt->pools[tier].doomed = NULL;
    }
    pthread_mutex_unlock(&rt->lock);
    /* Leases on kept units record no fence, so kernels may still be reading. If this fails, the
     * device's next call says why. */
    bool readers = false;
    for (noria_segment *s = doomed[NORIA_TIER_DEVICE]; s; s = s->next_doomed) readers |= s->ready;
    if (readers) (void)rt->ops.synchronize(rt->device.self, NULL);
    for (int tier = 0; tier < 2; tier++) {
        for (noria_segment *segment = doomed[tier], *next; segment; segment = next) {
            next = segment->next_doomed;
            free_segment(rt, segment);
        }
    }
}

void noria_backing_sweep(noria_runtime *rt) {
    pthread_mutex_lock(&rt->backing.lock);
    noria_backing_free(rt);
    pthread_mutex_unlock(&rt->backing.lock);
}

static void warn_unpinned(noria_runtime *rt) {
    pthread_mutex_lock(&rt->lock);
    (void)snprintf(rt->warning, sizeof rt->warning,
                   "pinning was refused after %s; the other weights reach the device through a "
                   "staging ring, which costs one more copy in host memory for each upload and can "
                   "halve its speed. Set pinned to no more than that to silence this",
                   noria_size_text(rt->backing.pinned_bytes).text);
    pthread_mutex_unlock(&rt->lock);
}

static noria_status pin(noria_runtime *rt, noria_segment *segment, noria_error *err) {
    if (!segment->wants_pin || !rt->ops.pin || rt->backing.pin_refused ||
        segment->bytes > rt->backing.pin_budget_bytes - rt->backing.pinned_bytes)
        return NORIA_OK;
    noria_status status = rt->ops.pin(rt->device.self, segment->buffer, segment->bytes, err);
    if (status == NORIA_E_DEVICE) return status;
    segment->pinned = status == NORIA_OK;
    rt->backing.pin_refused = !segment->pinned;
    if (segment->pinned)
        rt->backing.pinned_bytes += segment->bytes;
    else
        warn_unpinned(rt);
    return NORIA_OK;
}

static noria_status allocate(noria_runtime *rt, noria_segment *segment, noria_error *err) {
    if (segment->tier == NORIA_TIER_DEVICE) {
        NORIA_TRY(rt->ops.alloc(rt->device.self, segment->bytes, &segment->buffer, err));
        rt->backing.device_bytes += segment->bytes;
        return NORIA_OK;
    }
    NORIA_TRY(noria_host_alloc(segment->bytes, &segment->buffer, err));
    noria_status status = pin(rt, segment, err);
    if (status == NORIA_OK)
        rt->backing.host_bytes += segment->bytes;
    else
        noria_host_free(segment->buffer, segment->bytes);
    return status;
}

noria_status noria_backing_ensure(noria_runtime *rt, noria_segment *segment, noria_error *err) {
    if (segment->ready) return NORIA_OK;
    noria_status status = NORIA_OK;
    pthread_mutex_lock(&rt->backing.lock);
    if (!segment->ready) {
        noria_backing_free(rt);
        status = allocate(rt, segment, err);
        if (status != NORIA_OK) err->tier = segment->tier;
        segment->ready = status == NORIA_OK;
    }
    pthread_mutex_unlock(&rt->backing.lock);
    return status;
}
