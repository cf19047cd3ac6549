/* Lets "auto" budgets follow what the machine and the device have free.
 *
 * A framework's allocator keeps the device memory of its peak. So what is free after a full cycle
 * is what that peak leaves, and until then the device holds the window alone. */
#include "memory/machine.h"
#include "runtime/internal.h"

#define SURVEY_EVERY_NS ((uint64_t)250000000)

static uint64_t device_margin(const noria_runtime *rt, uint64_t total) {
    /* A decoder's activations can dwarf the denoiser's, and come without warning. */
    if (rt->survey.unproven && !rt->survey.warming) return total / 2;
    return noria_min(noria_max(total / 16, NORIA_GIB), total / 8);
}

noria_status noria_survey_measure(noria_runtime *rt, noria_tier tier, uint64_t *bytes,
                                  noria_error *err) {
    const noria_pool *pool = &rt->pools[tier];
    if (tier == NORIA_TIER_HOST) {
        /* Lent pages count as available although we use them. */
        uint64_t held =
            noria_less(rt->backing.host_bytes, rt->backing.lent_bytes) + pool->reserved_bytes;
        pthread_mutex_unlock(&rt->lock);
        *bytes = noria_auto_ram(noria_ram_read(NULL), held, rt->config.sharers);
        pthread_mutex_lock(&rt->lock);
        return NORIA_OK;
    }
    uint64_t free_bytes = 0;
    uint64_t total = 0;
    pthread_mutex_unlock(&rt->lock);
    pthread_mutex_lock(&rt->backing.lock);
    noria_status status = rt->ops.memory(rt->device.self, &free_bytes, &total, err);
    uint64_t held = rt->backing.device_bytes;
    pthread_mutex_unlock(&rt->backing.lock);
    pthread_mutex_lock(&rt->lock);
    uint64_t usable =
        noria_less(held + pool->reserved_bytes + free_bytes, device_margin(rt, total));
    *bytes = noria_max(noria_min(usable, rt->survey.ceiling_bytes), 1);
    return status;
}

void noria_survey_note_use(noria_runtime *rt, const noria_unit *unit) {
    if (!rt->survey.automatic[NORIA_TIER_DEVICE] || noria_is_part(unit)) return;
    noria_component *component = &rt->components[unit->component];
    if (!component->first_used) {
        component->first_used = unit->index;
        rt->survey.unproven = unit->component + 1;
        rt->survey.due_ns = 0;
    }
    component->seen_units += !unit->first_use;
    bool came_round = unit->first_use && unit->index == component->first_used &&
                      unit->index != rt->ahead_of.last_index &&
                      (2 * component->seen_units >= component->units || unit->rhythm.uses > 2);
    if (!came_round || !(rt->survey.warming || rt->survey.unproven)) return;
    rt->survey.unproven = 0;
    rt->survey.proven = true;
    rt->survey.due_ns = 0;
}

bool noria_survey_due(const noria_runtime *rt) {
    return (rt->survey.automatic[0] || rt->survey.automatic[1]) && !rt->adjusting &&
           noria_now_ns() >= rt->survey.due_ns;
}

/* Small changes are noise, and each would cost a plan and some reading. */
static void follow(noria_runtime *rt, noria_tier tier, bool insist) {
    noria_pool *pool = &rt->pools[tier];
    uint64_t bytes;
    noria_error ignored;
    if (noria_survey_measure(rt, tier, &bytes, &ignored) != NORIA_OK) return;
    uint64_t before = pool->budget_bytes;
    bool cramped =
        !rt->plan.spare_bytes || bytes < before - noria_min(before, rt->plan.spare_bytes);
    bool far = bytes < before - before / 32 || bytes > before + before / 8;
    if (!insist && !(far && (cramped || bytes < pool->used_bytes))) return;
    const noria_unit *largest;
    uint64_t least = noria_least_budget(rt, tier, &largest);
    if (tier == rt->top)
        least =
            noria_max(least, noria_budget_for(rt, tier, noria_held_bytes(rt, HELD_BY_ANYONE, 0)));
    /* Even on a full machine, room for a few units is better than an error. */
    pool->budget_bytes = noria_max(bytes, noria_min(before, 3 * least));
    if (noria_budget_settle(rt, tier, &ignored) == NORIA_OK) return;
    pool->budget_bytes = noria_max(before, pool->used_bytes);
    rt->plan.outdated = true;
}

void noria_survey(noria_runtime *rt) {
    rt->adjusting = true;
    bool grows = rt->survey.warming && rt->survey.proven;
    if (grows) rt->survey.warming = false;
    rt->plan.outdated |= grows;
    for (noria_tier tier = rt->top; tier <= NORIA_TIER_HOST; tier++)
        if (rt->survey.automatic[tier]) follow(rt, tier, grows && tier == NORIA_TIER_DEVICE);
    rt->survey.due_ns = noria_now_ns() + SURVEY_EVERY_NS;
    rt->adjusting = false;
    pthread_cond_broadcast(&rt->changed);
    if (!rt->pools[NORIA_TIER_DEVICE].doomed) return;
    pthread_mutex_unlock(&rt->lock);
    noria_backing_sweep(rt);
    pthread_mutex_lock(&rt->lock);
}

bool noria_survey_refused(noria_runtime *rt) {
    noria_pool *pool = &rt->pools[NORIA_TIER_DEVICE];
    if (!rt->survey.automatic[NORIA_TIER_DEVICE] || rt->adjusting) return false;
    const noria_unit *largest;
    uint64_t least = noria_least_budget(rt, NORIA_TIER_DEVICE, &largest);
    uint64_t lower = noria_max(least, rt->backing.device_bytes + pool->reserved_bytes);
    if (lower >= pool->budget_bytes) return pool->used_bytes > pool->budget_bytes;
    rt->survey.ceiling_bytes = pool->budget_bytes = lower;
    rt->plan.outdated = true;
    (void)noria_plan_update(rt);
    return true;
}
