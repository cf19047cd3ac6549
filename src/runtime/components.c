/* Components: named sets of weights that share a role and can be evicted together. */
#include <stdlib.h>
#include <string.h>

#include "runtime/internal.h"

noria_status noria_component_check(const noria_runtime *rt, uint32_t component, noria_error *err) {
    if (component < rt->component_count) return NORIA_OK;
    return noria_fail(err, NORIA_E_INVALID,
                      "there is no component %u; pass an id from noria_component_add()", component);
}

noria_status noria_component_add(noria_runtime *rt, const char *name, noria_role role,
                                 uint32_t *component, noria_error *err) {
    if (!name || !component || (unsigned)role > NORIA_ROLE_RESIDENT)
        return noria_fail(err, NORIA_E_INVALID,
                          "a component needs a name and one of the four roles");
    NORIA_TRY(noria_enter(rt, err));
    char *copy = strdup(name);
    if (!copy || !noria_grow(&rt->components, &rt->component_capacity, rt->component_count + 1,
                             sizeof *rt->components)) {
        free(copy);
        return noria_leave(rt, noria_fail_nomem(err));
    }
    rt->components[rt->component_count] = (noria_component){.name = copy, .role = role};
    *component = (uint32_t)rt->component_count++;
    return noria_leave(rt, NORIA_OK);
}

/* One pass over the component's slots. True if some are still on their way out. */
static bool evict_once(noria_runtime *rt, uint32_t component) {
    noria_pool *pool = &rt->pools[rt->top];
    noria_link *lists[] = {&pool->kept, &pool->loose, &pool->ring};
    bool leaving = false;
    for (int i = 0; i < 3; i++) {
        NORIA_EACH(link, lists[i]) {
            noria_slot *slot = noria_slot_of(link);
            if (slot->unit->component == component)
                leaving |= noria_slot_evict(rt, slot) == ROOM_SOON;
        }
    }
    if (noria_list_empty(&pool->ring)) noria_pool_retire_window(pool);
    return leaving;
}

static noria_status evict(noria_runtime *rt, uint32_t component, noria_error *err) {
    NORIA_TRY(noria_component_check(rt, component, err));
    noria_hints_clear(rt);
    noria_ahead_restart(rt);
    rt->ahead_of.resting = true;
    rt->clearing++;
    while (!rt->fatal.status && evict_once(rt, component)) noria_await(rt);
    rt->clearing--;
    NORIA_TRY(noria_check_device(rt, err));
    return rt->failures[MOVE_SAVE].status ? noria_move_report(rt, MOVE_SAVE, err) : NORIA_OK;
}

noria_status noria_component_evict(noria_runtime *rt, uint32_t component, noria_error *err) {
    NORIA_TRY(noria_enter(rt, err));
    noria_status status = noria_leave(rt, evict(rt, component, err));
    uint64_t start_ns = noria_now_ns();
    noria_backing_sweep(rt);
    noria_spill_trim(rt->spill);
    if (status != NORIA_OK) return status;
    pthread_mutex_lock(&rt->lock);
    NORIA_COUNT(rt, component, unload_ns, noria_now_ns() - start_ns);
    return noria_leave(rt, NORIA_OK);
}
