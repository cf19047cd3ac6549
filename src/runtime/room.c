/* Gives units their slots, and clears room for them. */
#include "runtime/internal.h"

/* Read-ahead gives up soon, since it is tried again at every lease. */
enum { AHEAD_PATIENCE = 32 };

static noria_tier tier_of(const noria_slot *slot) { return (noria_tier)(slot - slot->unit->slots); }

static uint64_t *held_by(noria_runtime *rt, const noria_slot *slot) {
    noria_stats *stats = &rt->components[slot->unit->component].stats;
    return tier_of(slot) == NORIA_TIER_HOST ? &stats->ram_bytes : &stats->vram_bytes;
}

static noria_outcome placed(noria_runtime *rt, noria_slot *slot) {
    noria_stats *stats = &rt->components[slot->unit->component].stats;
    slot->unit->touched = true;
    *held_by(rt, slot) += slot->block.bytes;
    stats->peak_ram_bytes = noria_max(stats->peak_ram_bytes, stats->ram_bytes);
    stats->peak_vram_bytes = noria_max(stats->peak_vram_bytes, stats->vram_bytes);
    return ROOM_DONE;
}

void noria_slot_set_ahead(noria_runtime *rt, noria_slot *slot, bool ahead) {
    if (slot->ahead == ahead) return;
    slot->ahead = ahead;
    rt->ahead_of.slots += ahead ? 1 : (size_t)-1;
    noria_unit *unit = slot->unit;
    NORIA_COUNT(rt, unit->component, ahead_bytes, ahead ? unit->bytes : -unit->bytes);
    noria_stats *both[] = {&rt->totals, &rt->components[unit->component].stats};
    for (int i = 0; i < 2; i++)
        both[i]->peak_ahead_bytes = noria_max(both[i]->peak_ahead_bytes, both[i]->ahead_bytes);
}

void noria_slot_drop(noria_runtime *rt, noria_slot *slot) {
    if (!slot->block.segment) return;
    noria_pool *pool = &rt->pools[tier_of(slot)];
    noria_slot_set_ahead(rt, slot, false);
    if (noria_in_window(rt, slot)) rt->dropped_fence = noria_max(rt->dropped_fence, slot->fence);
    *held_by(rt, slot) -= slot->block.bytes;
    noria_pool_remove(pool, &slot->block);
    *slot = (noria_slot){.unit = slot->unit};
    if (pool->doomed) pthread_cond_signal(&rt->work[LANE_DISK]);
}

static bool is_pinned(const noria_runtime *rt, const noria_slot *slot) {
    return slot->unit->pins && tier_of(slot) == rt->top;
}

static bool holds_only_copy(const noria_slot *slot) {
    return slot->valid && slot->unit->edited && !slot->unit->slots[!tier_of(slot)].valid;
}

static bool is_droppable(const noria_runtime *rt, const noria_slot *slot) {
    return !is_pinned(rt, slot) && !slot->busy && !holds_only_copy(slot);
}

static bool is_stuck(const noria_runtime *rt, const noria_slot *slot) {
    return is_pinned(rt, slot) ||
           (holds_only_copy(slot) && noria_move_failed(rt, slot->unit, MOVE_SAVE));
}

noria_outcome noria_slot_evict(noria_runtime *rt, noria_slot *slot) {
    noria_unit *unit = slot->unit;
    if (is_stuck(rt, slot)) return ROOM_NEVER;
    if (noria_ahead_wants(rt, unit) && tier_of(slot) == rt->top) noria_ahead_restart(rt);
    noria_outcome outcome = ROOM_SOON;
    unit->holds++;
    if (!slot->valid && tier_of(slot) == rt->top) noria_move_abandon(rt, unit);
    if (!slot->block.segment || is_droppable(rt, slot)) {
        noria_slot_drop(rt, slot);
        outcome = ROOM_DONE;
    } else if (holds_only_copy(slot) && !unit->move.to && !noria_move_save(rt, slot)) {
        outcome = ROOM_NEVER;
    }
    noria_unit_unhold(rt, unit);
    return outcome;
}

/* The bytes still missing, after those that are on their way out. */
typedef struct {
    noria_pool *pool;
    int64_t wanted_bytes;
    int64_t leaving_bytes;
} clearing;

static bool is_cleared(const clearing *c) {
    return noria_pool_free_bytes(c->pool) + c->leaving_bytes >= c->wanted_bytes;
}

static void clear_list(noria_runtime *rt, clearing *c, noria_link *list, bool force) {
    bool backwards = list == &c->pool->kept; /* "resident" units are first in it */
    for (noria_link *link = backwards ? list->prev : list->next, *next;
         link != list && !is_cleared(c); link = next) {
        next = backwards ? link->prev : link->next;
        noria_slot *slot = noria_slot_of(link);
        if (!force && c->pool->tier == rt->top && noria_ahead_wants(rt, slot->unit)) continue;
        int64_t bytes = (int64_t)slot->block.bytes;
        if (noria_slot_evict(rt, slot) == ROOM_SOON) c->leaving_bytes += bytes;
    }
}

static void clear_window(noria_runtime *rt, clearing *c) {
    noria_pool *pool = c->pool;
    if (!pool->window || is_cleared(c)) return;
    NORIA_EACH(link, &pool->ring) {
        if (is_stuck(rt, noria_slot_of(link))) return;
    }
    NORIA_EACH(link, &pool->ring) noria_slot_evict(rt, noria_slot_of(link));
    if (pool->window->blocks)
        c->leaving_bytes += (int64_t)pool->window->bytes;
    else
        noria_pool_retire_window(pool);
}

noria_outcome noria_make_room(noria_runtime *rt, noria_tier tier, uint64_t bytes, bool force) {
    clearing c = {.pool = &rt->pools[tier], .wanted_bytes = (int64_t)bytes};
    clear_list(rt, &c, &c.pool->loose, force);
    if (force) {
        clear_window(rt, &c);
        clear_list(rt, &c, &c.pool->kept, force);
    }
    if (noria_pool_free_bytes(c.pool) >= c.wanted_bytes) return ROOM_DONE;
    return c.leaving_bytes ? ROOM_SOON : ROOM_NEVER;
}

noria_outcome noria_place_alone(noria_runtime *rt, noria_unit *unit, noria_tier tier) {
    noria_slot *slot = &unit->slots[tier];
    if (!noria_pool_place(&rt->pools[tier], &slot->block, unit->slot_bytes[tier],
                          unit->plan == tier))
        return ROOM_NOMEM;
    if (tier != rt->top) slot->block.segment->wants_pin = unit->plan_pin;
    return placed(rt, slot);
}

noria_outcome noria_place_gently(noria_runtime *rt, noria_unit *unit, noria_tier tier) {
    noria_pool *pool = &rt->pools[tier];
    uint64_t set_aside = pool->window ? 0 : pool->window_bytes;
    uint64_t bytes = unit->slot_bytes[tier];
    /* Clearing may free the segment whose rounding the price counted on. */
    for (uint64_t price = UINT64_MAX; price != noria_pool_price(pool, bytes);) {
        price = noria_pool_price(pool, bytes);
        noria_outcome outcome = noria_make_room(rt, tier, price + set_aside, false);
        if (outcome != ROOM_DONE) return outcome;
    }
    return noria_place_alone(rt, unit, tier);
}

noria_outcome noria_place_to_stay(noria_runtime *rt, noria_unit *unit) {
    const noria_pool *pool = &rt->pools[rt->top];
    /* A routed expert may stay in room that nothing has claimed yet. */
    bool squats =
        noria_is_part(unit) && unit->living && pool->window && !noria_keeps_nothing(rt) &&
        noria_pool_free_bytes(pool) >= (int64_t)noria_pool_price(pool, unit->slot_bytes[rt->top]);
    return unit->plan == rt->top || squats ? noria_place_gently(rt, unit, rt->top) : ROOM_NEVER;
}

static noria_slot *slot_in(noria_block *block) { return noria_slot_of(&block->link); }

/* Who gives way in the window, from the cheapest to the dearest. */
static bool is_unwanted(noria_block *block, void *rt) {
    return is_droppable(rt, slot_in(block)) && !noria_ahead_wants(rt, slot_in(block)->unit);
}
static bool is_unwanted_soon(noria_block *block, void *rt) {
    return !is_stuck(rt, slot_in(block)) && !noria_ahead_wants(rt, slot_in(block)->unit);
}
static bool is_movable(noria_block *block, void *rt) { return !is_stuck(rt, slot_in(block)); }

static noria_outcome clear_spot(noria_runtime *rt, const noria_spot *spot, uint64_t bytes) {
    noria_pool *pool = &rt->pools[rt->top];
    noria_outcome worst = ROOM_DONE;
    noria_link *after = spot->before;
    for (noria_block *block; (block = noria_pool_in_the_way(pool, spot, bytes, after));) {
        noria_outcome outcome = noria_slot_evict(rt, slot_in(block));
        if (outcome != ROOM_DONE) after = &block->link;
        if (outcome > worst) worst = outcome;
    }
    return worst;
}

static noria_outcome open_window(noria_runtime *rt, bool force) {
    noria_pool *pool = &rt->pools[rt->top];
    if (pool->window) return ROOM_DONE;
    uint64_t held = noria_held_bytes(rt, HELD_BY_ANYONE, 0);
    if (noria_budget_for(rt, rt->top, held + pool->window_bytes) > pool->budget_bytes)
        return ROOM_NEVER;
    noria_outcome outcome = noria_make_room(rt, rt->top, pool->window_bytes, force);
    if (outcome != ROOM_DONE) return outcome;
    pool->window = noria_pool_charge(pool, pool->window_bytes);
    return pool->window ? ROOM_DONE : ROOM_NOMEM;
}

noria_outcome noria_place_in_window(noria_runtime *rt, noria_unit *unit, bool demand) {
    noria_pool *pool = &rt->pools[rt->top];
    uint64_t bytes = unit->slot_bytes[rt->top];
    if (bytes > pool->window_bytes) return ROOM_NEVER;
    noria_outcome outcome = open_window(rt, demand);
    if (outcome != ROOM_DONE) return outcome;

    size_t patience = demand ? SIZE_MAX : AHEAD_PATIENCE;
    noria_spot spot;
    /* Nobody can foresee which rows are gathered, so they must not displace read-ahead. */
    if (!(noria_is_gathered(unit) && noria_pool_find_side(pool, bytes, &spot)) &&
        !noria_pool_find(pool, bytes, is_unwanted, rt, patience, &spot) &&
        !noria_pool_find(pool, bytes, is_unwanted_soon, rt, patience, &spot) &&
        !(demand && noria_pool_find(pool, bytes, is_movable, rt, patience, &spot)))
        return ROOM_NEVER;
    outcome = clear_spot(rt, &spot, bytes);
    if (outcome != ROOM_DONE) return outcome;
    noria_slot *slot = noria_top_slot(rt, unit);
    noria_pool_occupy(pool, &slot->block, bytes, &spot);
    slot->fence = rt->dropped_fence;
    return placed(rt, slot);
}
