/* Feeds the residency planner with what has been seen, and decides when to take its advice. */
#include <stdlib.h>

#include "plan/residency.h"
#include "runtime/internal.h"

/* A new kept set has to be read once, so it must save clearly more than the old one. */
static const double WORTH_CHANGING = 0.97;

typedef struct {
    noria_item *top, *host; /* `host` is empty on the CPU */
    size_t top_count, host_count;
    uint64_t window_bytes, side_bytes, spare_bytes;
} draft;

static bool is_dense(const noria_unit *unit) {
    return unit->living && !noria_is_part(unit) && !noria_used_by_rows(unit);
}

static noria_role role_of(const noria_runtime *rt, const noria_unit *unit) {
    return rt->components[unit->component].role;
}

/* Small units share a granule, and large ones are rounded up to whole granules. */
static uint64_t keeping_bytes(const noria_runtime *rt, const noria_unit *unit, noria_tier tier) {
    uint64_t granule = rt->pools[tier].granule_bytes;
    uint64_t bytes = unit->slot_bytes[tier];
    if (bytes >= granule || tier == NORIA_TIER_HOST) return noria_round_up(bytes, granule);
    return granule / (granule / bytes);
}

static uint64_t room_in(const noria_runtime *rt, noria_tier tier, uint64_t budget) {
    const noria_pool *pool = &rt->pools[tier];
    uint64_t fixed = pool->reserved_bytes + pool->claimed_bytes;
    if (tier == NORIA_TIER_HOST) fixed += noria_staging_bytes(rt, budget);
    return noria_round_down(noria_less(budget, fixed), pool->granule_bytes);
}

/* What one pass over the units tells about all of them. */
typedef struct {
    uint64_t cycle;
    uint64_t dense_bytes;
    uint64_t whole_bytes; /* of everything but parts */
    uint64_t block_bytes;
} overview;

static overview look_over(const noria_runtime *rt) {
    overview seen = {0};
    double beats = 0;
    double beating_bytes = 0;
    uint64_t block_bytes = 0;
    uint32_t block = 0;
    NORIA_EACH(link, &rt->units) {
        const noria_unit *unit = NORIA_OWNER(link, noria_unit, link);
        if (!noria_is_part(unit)) seen.whole_bytes += keeping_bytes(rt, unit, rt->top);
        if (!is_dense(unit)) continue;
        seen.dense_bytes += unit->bytes;
        block_bytes = (unit->block == block ? block_bytes : 0) + unit->slot_bytes[rt->top];
        block = unit->block;
        if (block) seen.block_bytes = noria_max(seen.block_bytes, block_bytes);
        uint64_t beat = noria_rhythm_beat(&unit->rhythm, rt->plan.clock);
        beats += beat ? (double)unit->bytes / (double)beat : 0;
        beating_bytes += beat ? (double)unit->bytes : 0;
    }
    seen.cycle = beats > 0 ? (uint64_t)(beating_bytes / beats)
                           : noria_max(noria_max(rt->plan.clock, seen.dense_bytes), 1);
    return seen;
}

/* A unit without a beat is given the benefit of the doubt until it has been idle for a cycle. */
static uint64_t interval_of(const noria_runtime *rt, const noria_unit *unit, uint64_t cycle) {
    uint64_t interval = noria_rhythm_beat(&unit->rhythm, rt->plan.clock);
    if (!interval) {
        interval = noria_max(noria_rhythm_age(&unit->rhythm, rt->plan.clock), cycle);
        if (noria_is_part(unit)) interval *= unit->rhythm.uses ? 2 : 8;
    }
    return role_of(rt, unit) == NORIA_ROLE_ONDEMAND ? 2 * interval : interval;
}

static noria_rank rank_of(const noria_runtime *rt, const noria_unit *unit) {
    if (role_of(rt, unit) == NORIA_ROLE_RESIDENT) return NORIA_RANK_ALWAYS;
    if (noria_used_by_rows(unit)) return NORIA_RANK_SPARE;
    return role_of(rt, unit) == NORIA_ROLE_AUX ? NORIA_RANK_AUX : NORIA_RANK_MAIN;
}

/* Experts are kept one by one, unless they have no file to come from and all of them fit. */
static bool is_candidate(const noria_unit *unit, bool all_fit) {
    if (!unit->living) return false;
    const noria_weight *weight = noria_origin(unit->weights);
    if (!weight->experts || !noria_used_by_rows(weight->unit)) return true;
    bool whole = all_fit && (weight->home == HOME_MEMORY || weight->edited);
    return whole != noria_is_part(unit);
}

static noria_item item_for(const noria_runtime *rt, noria_unit *unit, const overview *seen) {
    /* The window follows the stage: it need not fit a component that has finished. */
    bool in_use = !noria_used_by_rows(unit) &&
                  noria_rhythm_age(&unit->rhythm, rt->plan.clock) <= 2 * seen->dense_bytes;
    uint64_t need = noria_max(unit->need_bytes, unit->slot_bytes[rt->top]);
    return (noria_item){.owner = unit,
                        .bytes = keeping_bytes(rt, unit, rt->top),
                        .need_bytes = in_use || noria_is_part(unit) ? need : 0,
                        .interval = interval_of(rt, unit, seen->cycle),
                        .position = unit->first_use,
                        .rank = rank_of(rt, unit),
                        .incumbent = unit->plan == rt->top};
}

static void draft_top(noria_runtime *rt, uint64_t budget, bool keep_nothing, draft *d) {
    const noria_pool *pool = &rt->pools[rt->top];
    overview seen = look_over(rt);
    uint64_t bytes = room_in(rt, rt->top, budget);
    uint64_t total = 0;
    NORIA_EACH(link, &rt->units) {
        noria_unit *unit = NORIA_OWNER(link, noria_unit, link);
        if (!is_candidate(unit, seen.whole_bytes <= bytes)) continue;
        noria_item *item = &d->top[d->top_count++];
        *item = item_for(rt, unit, &seen);
        if (!item->position) item->position = rt->plan.uses + d->top_count;
        total += item->bytes;
    }
    d->spare_bytes = keep_nothing ? 0 : noria_less(bytes, total);
    if (rt->plan.has_tables && !d->spare_bytes)
        d->side_bytes =
            noria_round_down(noria_min(bytes / 128, 4 * NORIA_MIB), pool->granule_bytes);
    bool three_tiers =
        noria_has_device(rt) && total > bytes + rt->pools[NORIA_TIER_HOST].budget_bytes;
    bool fixed = rt->config.flags & NORIA_FIXED_LOOKAHEAD;
    if (fixed && keep_nothing) d->side_bytes = 0;
    noria_room room = {.room_bytes = bytes - d->side_bytes,
                       .granule_bytes = pool->granule_bytes,
                       .ample_window_bytes = (noria_has_device(rt) ? 256 : 32) * NORIA_MIB,
                       .transit_bytes = three_tiers ? 8 * NORIA_MIB : 0,
                       .depth = fixed ? (uint64_t)rt->config.lookahead_blocks + 1 : 0,
                       .block_bytes = seen.block_bytes,
                       .old_window_bytes = noria_less(pool->window_bytes, d->side_bytes),
                       .keep_nothing = keep_nothing};
    d->window_bytes = noria_plan_streaming(d->top, d->top_count, &room) + d->side_bytes;
}

static bool make_draft(noria_runtime *rt, const uint64_t budgets[2], bool keep_nothing, draft *d) {
    *d = (draft){.top = malloc((2 * rt->unit_count + 1) * sizeof *d->top)};
    if (!d->top) return false;
    draft_top(rt, budgets[rt->top], keep_nothing, d);
    d->host = d->top + d->top_count;
    for (size_t i = 0; i < d->top_count && noria_has_device(rt); i++) {
        if (d->top[i].keep) continue;
        const noria_unit *unit = d->top[i].owner;
        noria_item *item = &d->host[d->host_count++];
        *item = d->top[i];
        item->bytes = keeping_bytes(rt, unit, NORIA_TIER_HOST);
        item->incumbent = unit->plan == NORIA_TIER_HOST;
    }
    noria_plan_keeping(d->host, d->host_count,
                       room_in(rt, NORIA_TIER_HOST, budgets[NORIA_TIER_HOST]), d->window_bytes / 4);
    return true;
}

static bool is_better(const draft *d) {
    double cost = 0;
    double old_cost = 0;
    for (size_t i = 0; i < d->top_count + d->host_count; i++) {
        const noria_item *item = &d->top[i];
        bool was_on_disk = ((const noria_unit *)item->owner)->plan == NORIA_TIER_DISK;
        cost += item->keep ? 0 : noria_item_cost(item);
        old_cost += (i < d->top_count ? !item->incumbent : was_on_disk) ? noria_item_cost(item) : 0;
    }
    return cost < old_cost * WORTH_CHANGING;
}

static const char *reason_for(const noria_runtime *rt, const noria_item *item, const draft *d) {
    if (item->rank == NORIA_RANK_ALWAYS) return "its role is resident";
    if (item->oversize) return "too large for a small window";
    if (item->keep) return d->spare_bytes ? "everything fits" : "saves the most reading";
    if (rt->survey.warming) return "the first step measures what can be kept";
    if (item->rank == NORIA_RANK_SPARE) return "only the rows in use are read";
    if (noria_keeps_nothing(rt)) return "the mode keeps nothing";
    return item->rank == NORIA_RANK_AUX ? "auxiliary: streams through" : "no room to keep it";
}

static void plan_host(noria_runtime *rt, draft *d) {
    size_t kept = 0;
    for (size_t i = 0; i < d->host_count; i++) {
        if (!d->host[i].keep) continue;
        noria_unit *unit = d->host[i].owner;
        unit->plan = NORIA_TIER_HOST;
        d->host[kept] = d->host[i];
        d->host[kept++].incumbent = unit->plan_pin;
    }
    uint64_t pinnable = noria_less(rt->backing.pin_budget_bytes, rt->staging->bytes);
    noria_plan_keeping(d->host, kept, pinnable, d->window_bytes / 4);
    for (size_t i = 0; i < kept; i++) ((noria_unit *)d->host[i].owner)->plan_pin = d->host[i].keep;
}

/* Nothing is evicted here: what is no longer kept stays until its room is needed. */
static void sort_slots(noria_runtime *rt, noria_unit *unit) {
    for (int tier = 0; tier < 2; tier++) {
        noria_pool *pool = &rt->pools[tier];
        noria_slot *slot = &unit->slots[tier];
        if (!slot->block.segment || noria_in_window(rt, slot)) continue;
        if (unit->plan != (noria_tier)tier)
            noria_list_put_last(&pool->loose, &slot->block.link);
        else if (role_of(rt, unit) == NORIA_ROLE_RESIDENT)
            noria_list_put_after(&pool->kept, &slot->block.link);
        else
            noria_list_put_last(&pool->kept, &slot->block.link);
    }
}

static void apply(noria_runtime *rt, draft *d) {
    NORIA_EACH(link, &rt->units) {
        noria_unit *unit = NORIA_OWNER(link, noria_unit, link);
        unit->plan = NORIA_TIER_DISK;
        unit->reason = "only the routed experts are read";
    }
    for (size_t i = 0; i < d->top_count; i++) {
        noria_unit *unit = d->top[i].owner;
        if (d->top[i].keep) unit->plan = rt->top;
        unit->sized_for = d->top[i].need_bytes != 0;
        unit->reason = reason_for(rt, &d->top[i], d);
    }
    plan_host(rt, d);
    NORIA_EACH(link, &rt->units) sort_slots(rt, NORIA_OWNER(link, noria_unit, link));
    noria_pool *pool = &rt->pools[rt->top];
    if (pool->window_bytes != d->window_bytes) {
        noria_pool_retire_window(pool);
        noria_ahead_restart(rt);
    }
    pool->window_bytes = d->window_bytes;
    pool->side_bytes = d->side_bytes;
    rt->plan.spare_bytes = d->spare_bytes;
}

bool noria_plan_update(noria_runtime *rt) {
    bool forced = rt->plan.outdated || rt->plan.changes * 8 > rt->unit_count;
    bool ripe = rt->plan.uses - rt->plan.planned_uses >= noria_max(16, rt->unit_count / 2);
    if (!forced && !(ripe && (rt->plan.strained || rt->plan.changes))) return true;
    uint64_t budgets[2] = {rt->pools[0].budget_bytes, rt->pools[1].budget_bytes};
    draft d;
    if (!make_draft(rt, budgets, noria_keeps_nothing(rt), &d)) return false;
    /* Once first uses have stopped, the kept set is spread over the real order. */
    bool order_known = rt->plan.settling && !rt->plan.novel;
    if (forced || rt->plan.changes || order_known || is_better(&d)) apply(rt, &d);
    free(d.top);
    rt->plan.settling = rt->plan.novel;
    rt->plan.outdated = rt->plan.strained = rt->plan.novel = false;
    rt->plan.changes = 0;
    rt->plan.planned_uses = rt->plan.uses;
    return true;
}

void noria_plan_note_use(noria_runtime *rt, noria_unit *unit, uint64_t need_bytes) {
    if (noria_is_gathered(unit) || (unit->index && unit->index == rt->ahead_of.last_index)) return;
    uint64_t window = rt->pools[rt->top].window_bytes;
    rt->plan.uses++;
    rt->plan.clock += unit->bytes;
    noria_rhythm_note(&unit->rhythm, rt->plan.clock, window);
    if (!unit->first_use) {
        unit->first_use = rt->plan.uses;
        rt->plan.novel |= !noria_is_part(unit);
    }
    uint64_t known = noria_max(unit->need_bytes, unit->slot_bytes[rt->top]);
    if (need_bytes > known + known / 4) unit->sized_for = false;
    unit->need_bytes = need_bytes;
    if (!unit->sized_for && unit->plan != rt->top && 2 * need_bytes > window)
        rt->plan.outdated = true;
}

void noria_plan_note_added(noria_runtime *rt, noria_unit *unit, uint64_t more_bytes) {
    rt->plan.changes++;
    if (more_bytes > rt->plan.spare_bytes) return;
    rt->plan.spare_bytes -= more_bytes;
    if (!unit->weights->experts) unit->plan = rt->top;
}

uint64_t noria_least_room(const noria_runtime *rt, noria_tier tier, const noria_unit **largest) {
    uint64_t resident = 0;
    uint64_t most = 0;
    *largest = NULL;
    NORIA_EACH(link, &rt->units) {
        const noria_unit *unit = NORIA_OWNER(link, noria_unit, link);
        if (tier != rt->top || !is_candidate(unit, false)) continue;
        uint64_t bytes = unit->slot_bytes[tier];
        if (role_of(rt, unit) == NORIA_ROLE_RESIDENT) {
            resident += noria_round_up(bytes, rt->pools[tier].granule_bytes);
            continue;
        }
        if (noria_meant_for_rows(unit))
            bytes = noria_min(bytes, unit->weights->row_bytes + NORIA_PAGE);
        if (bytes > most) *largest = unit;
        most = noria_max(most, bytes);
    }
    return resident + noria_round_up(most, rt->pools[tier].granule_bytes);
}

noria_status noria_plan_summarize(noria_runtime *rt, const uint64_t budgets[2],
                                  noria_plan_summary *summary, noria_error *err) {
    draft d;
    if (!make_draft(rt, budgets, rt->config.flags & NORIA_KEEP_NOTHING, &d))
        return noria_fail_nomem(err);
    summary->window_bytes = d.window_bytes;
    for (size_t i = 0; i < d.top_count + d.host_count; i++) {
        const noria_unit *unit = d.top[i].owner;
        bool on_device = noria_has_device(rt) && i < d.top_count;
        if (d.top[i].keep)
            *(on_device ? &summary->kept_device_bytes : &summary->kept_host_bytes) += unit->bytes;
        if (d.top[i].keep || noria_used_by_rows(unit)) continue;
        for (const noria_weight *weight = unit->weights; weight; weight = weight->next) {
            const noria_weight *origin = noria_origin(weight);
            if (on_device)
                summary->step_upload_bytes += weight->bytes;
            else if (origin->home == HOME_FILES)
                summary->step_read_bytes +=
                    weight->bytes / origin->served_size * origin->stored_size;
            else
                summary->step_read_bytes += weight->bytes;
        }
    }
    free(d.top);
    return NORIA_OK;
}
