/* Measures how long an asynchronous device stands idle for want of weights.
 *
 * The host runs far ahead of the kernels, so its own waits say nothing. Instead a timed fence goes
 * into the caller's stream before a wait and another after it. A sample that fails is dropped: the
 * lease that it belongs to meets the same fault and reports it. */
#include "runtime/internal.h"

enum { EXACT_WAITS = 256, SAMPLE_EVERY = 11 /* a prime, unlike the weights in most blocks */ };

static bool can_sample(const noria_runtime *rt) { return rt->ops.fence_elapsed; }

void noria_stalls_collect(noria_runtime *rt) {
    for (size_t i = 0; i < STALL_SAMPLES && can_sample(rt); i++) {
        noria_stall *stall = &rt->fences.stalls[i];
        uint64_t ns = 0;
        pthread_mutex_lock(&rt->fences.lock);
        noria_stall seen = *stall;
        noria_status status = NORIA_E_BUSY;
        if (seen.complete)
            status = rt->ops.fence_elapsed(rt->device.self, seen.from, seen.to, &ns, NULL);
        if (status != NORIA_E_BUSY) *stall = (noria_stall){.from = seen.from, .to = seen.to};
        pthread_mutex_unlock(&rt->fences.lock);
        if (status != NORIA_OK) continue;
        pthread_mutex_lock(&rt->lock);
        NORIA_COUNT(rt, seen.component, stall_ns, ns * seen.stands_for);
        pthread_mutex_unlock(&rt->lock);
    }
}

static bool record(noria_runtime *rt, void **fence, void *stream) {
    if (!*fence && rt->ops.fence_create(rt->device.self, 1, fence, NULL) != NORIA_OK) return false;
    return rt->ops.fence_record(rt->device.self, *fence, stream, NULL) == NORIA_OK;
}

noria_stall *noria_stall_begin(noria_runtime *rt, void *stream, uint32_t component) {
    if (!can_sample(rt)) return NULL;
    noria_stall *stall = NULL;
    pthread_mutex_lock(&rt->fences.lock);
    uint64_t waits = ++rt->fences.waits;
    bool due = waits <= EXACT_WAITS || waits % SAMPLE_EVERY == 0;
    for (size_t i = 0; i < STALL_SAMPLES && due && !stall; i++)
        if (!rt->fences.stalls[i].stands_for) stall = &rt->fences.stalls[i];
    if (stall && record(rt, &stall->from, stream)) {
        stall->component = component;
        stall->stands_for = (uint32_t)(waits - rt->fences.sampled_waits);
        rt->fences.sampled_waits = waits;
    } else {
        stall = NULL;
    }
    pthread_mutex_unlock(&rt->fences.lock);
    if (due) noria_stalls_collect(rt);
    return stall;
}

void noria_stall_end(noria_runtime *rt, noria_stall *stall, void *stream) {
    if (!stall) return;
    pthread_mutex_lock(&rt->fences.lock);
    stall->complete = record(rt, &stall->to, stream);
    if (!stall->complete) stall->stands_for = 0;
    pthread_mutex_unlock(&rt->fences.lock);
}
