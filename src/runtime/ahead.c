/* Reads ahead along the predicted order, and along the caller's hints.
 *
 * A walk moves a frontier through the prediction, giving each unit a slot, until the window is
 * full. It goes on from there as leases free room, and starts again only after a wrong guess. */
#include <stdlib.h>

#include "runtime/internal.h"

enum { HORIZON_TICKS = 1024, MOST_AHEAD_SLOTS = 256 };

bool noria_ahead_wants(const noria_runtime *rt, const noria_unit *unit) {
    if (unit->hinted) return true;
    /* Uses in a row are one tick: a block's other weights, or an optimizer's next operation. */
    bool lingers = unit->repeats || unit->edited || unit->weights->next;
    if (lingers && unit->index && unit->index == rt->ahead_of.last_index) return true;
    return unit->wanted_walk == rt->ahead_of.walk && unit->wanted_tick > rt->ahead_of.order.now;
}

static void start_from_now(noria_runtime *rt) {
    rt->ahead_of.frontier = rt->ahead_of.order.now;
    rt->ahead_of.frontier_index = rt->ahead_of.last_index;
    rt->ahead_of.frontier_block = rt->ahead_of.block;
    rt->ahead_of.frontier_blocks = rt->ahead_of.blocks;
}

void noria_ahead_restart(noria_runtime *rt) {
    rt->ahead_of.walk++;
    start_from_now(rt);
}

static bool begins_block(const noria_unit *unit, uint32_t block) {
    return unit->block == 0 || unit->block != block;
}

/* What a hint for this unit takes from the read-ahead of the work at hand. */
static uint64_t hint_price(const noria_runtime *rt, const noria_unit *unit) {
    return noria_is_part(unit) || unit->plan == rt->top ? 0 : unit->slot_bytes[rt->top];
}

void noria_ahead_observe(noria_runtime *rt, noria_unit *unit) {
    if (unit->hinted)
        rt->ahead_of.hint_bytes = noria_less(rt->ahead_of.hint_bytes, hint_price(rt, unit));
    unit->hinted = false;
    if (rt->ahead_of.hint_count && rt->plan.uses > rt->ahead_of.hints_expire) noria_hints_clear(rt);
    if (noria_is_part(unit)) return;
    unit->repeats |= unit->index == rt->ahead_of.last_index;
    if (unit->index == rt->ahead_of.last_index) return;

    noria_order *order = &rt->ahead_of.order;
    bool next_in_line = !order->lag && unit->index == rt->ahead_of.last_index + 1;
    bool foreseen = noria_order_observe(order, unit->index, unit->last_tick);
    unit->last_tick = order->now;
    rt->ahead_of.last_index = unit->index;
    rt->ahead_of.blocks += begins_block(unit, rt->ahead_of.block);
    rt->ahead_of.block = unit->block;
    if (!foreseen && !(next_in_line && !order->lag))
        noria_ahead_restart(rt);
    else if (rt->ahead_of.frontier < order->now)
        start_from_now(rt);
}

/* With experts, half of the window stays free for those that the router is about to pick. */
static bool window_is_spoken_for(const noria_runtime *rt, const noria_unit *unit) {
    if (noria_is_part(unit) || !rt->ahead_of.slots) return false;
    if (rt->ahead_of.slots >= MOST_AHEAD_SLOTS) return true;
    return rt->plan.has_experts &&
           rt->totals.ahead_bytes + unit->bytes > rt->pools[rt->top].window_bytes / 2;
}

/* Sees that the unit is there or on its way, if it ever can be. False means "not yet". */
static bool provide(noria_runtime *rt, noria_unit *unit, noria_priority priority) {
    noria_slot *slot = noria_top_slot(rt, unit);
    if (slot->block.segment && (slot->valid || !unit->move.abandoned)) {
        if (!slot->valid && !unit->pins) noria_move_queue(rt, unit, priority);
        return true;
    }
    if (unit->move.to || slot->block.segment) return false;
    if (noria_move_failed(rt, unit, MOVE_LOAD) || unit->stale) return true;

    noria_outcome outcome = noria_place_to_stay(rt, unit);
    if (outcome == ROOM_NEVER) {
        if (unit->slot_bytes[rt->top] > rt->pools[rt->top].window_bytes) return true;
        if (window_is_spoken_for(rt, unit)) return false;
        outcome = noria_place_in_window(rt, unit, false);
        if (outcome == ROOM_DONE) noria_slot_set_ahead(rt, slot, true);
    }
    if (outcome == ROOM_DONE) noria_move_load(rt, unit, rt->top, priority);
    return outcome == ROOM_DONE;
}

/* False if the prediction has to wait for hints that are more pressing. */
static bool follow_hints(noria_runtime *rt) {
    for (; rt->ahead_of.hints_done < rt->ahead_of.hint_count; rt->ahead_of.hints_done++) {
        noria_unit *unit = rt->ahead_of.hints[rt->ahead_of.hints_done];
        if (!unit->hinted || !unit->living) continue;
        bool routed = noria_is_part(unit);
        uint64_t taken = rt->ahead_of.hint_bytes + hint_price(rt, unit);
        if (hint_price(rt, unit) && taken > rt->pools[rt->top].window_bytes / 2) break;
        if (!provide(rt, unit, routed ? PRIORITY_SOON : PRIORITY_AHEAD)) return !routed;
        rt->ahead_of.hint_bytes = taken;
    }
    return true;
}

static void walk(noria_runtime *rt) {
    const noria_order *order = &rt->ahead_of.order;
    uint32_t units = (uint32_t)rt->ordered_count - 1;
    uint64_t horizon = noria_min(HORIZON_TICKS, order->lag ? order->lag : units);
    while (rt->ahead_of.frontier - order->now < horizon) {
        uint64_t tick = rt->ahead_of.frontier + 1;
        uint32_t index =
            order->lag ? noria_order_predict(order, tick) : rt->ahead_of.frontier_index % units + 1;
        noria_unit *unit = rt->ordered[index];
        if (unit && unit->living && !noria_used_by_rows(unit)) {
            uint64_t blocks =
                rt->ahead_of.frontier_blocks + begins_block(unit, rt->ahead_of.frontier_block);
            if (rt->config.flags & NORIA_FIXED_LOOKAHEAD &&
                noria_less(blocks, rt->ahead_of.blocks) > rt->config.lookahead_blocks)
                return;
            if (!provide(rt, unit, PRIORITY_AHEAD)) return;
            unit->wanted_tick = tick;
            unit->wanted_walk = rt->ahead_of.walk;
            rt->ahead_of.frontier_blocks = blocks;
            rt->ahead_of.frontier_block = unit->block;
        }
        rt->ahead_of.frontier = tick;
        rt->ahead_of.frontier_index = index;
    }
}

static bool reads_ahead(const noria_runtime *rt) {
    return !(rt->config.flags & NORIA_FIXED_LOOKAHEAD) || rt->config.lookahead_blocks;
}

void noria_ahead_pump(noria_runtime *rt) {
    if (rt->ahead_of.resting || rt->starved_count || rt->clearing || rt->closed || rt->fatal.status)
        return;
    if (rt->config.flags & NORIA_KEEP_NOTHING)
        noria_make_room(rt, rt->top, rt->pools[rt->top].budget_bytes, false);
    if (follow_hints(rt) && reads_ahead(rt)) walk(rt);
}

void noria_ahead_fill(noria_runtime *rt, noria_unit *unit) {
    /* A prompt may be the only lookup, and the first step has better uses for the disk. */
    bool again = unit->looked_up;
    unit->looked_up = true;
    if (!again && unit->weights->home != HOME_MEMORY) return;
    if (!reads_ahead(rt) || !unit->living || unit->move.to ||
        noria_move_failed(rt, unit, MOVE_LOAD))
        return;
    if (unit->plan == NORIA_TIER_DISK || unit->slots[unit->plan].block.segment) return;
    if (noria_place_gently(rt, unit, unit->plan) != ROOM_DONE) return;
    noria_move_load(rt, unit, unit->plan, PRIORITY_AHEAD);
    unit->move.insistent = true;
}

void noria_hints_clear(noria_runtime *rt) {
    for (size_t i = 0; i < rt->ahead_of.hint_count; i++) {
        rt->ahead_of.hints[i]->hinted = false;
        noria_unit_unhold(rt, rt->ahead_of.hints[i]);
    }
    rt->ahead_of.hint_count = rt->ahead_of.hints_done = 0;
    rt->ahead_of.hint_bytes = 0;
}

static noria_status hint(noria_runtime *rt, noria_unit *unit, noria_error *err) {
    if (unit->hinted) return NORIA_OK;
    if (!noria_grow((void *)&rt->ahead_of.hints, &rt->ahead_of.hint_capacity,
                    rt->ahead_of.hint_count + 1, sizeof(noria_unit *)))
        return noria_fail_nomem(err);
    rt->ahead_of.hints[rt->ahead_of.hint_count++] = unit;
    unit->hinted = true;
    unit->holds++;
    return NORIA_OK;
}

static noria_status take_hints(noria_runtime *rt, const noria_request *requests, size_t count,
                               noria_error *err) {
    if (count && !requests) return noria_fail(err, NORIA_E_INVALID, "requests is NULL");
    noria_hints_clear(rt);
    rt->ahead_of.hints_expire = rt->plan.uses + 4 * rt->ordered_count + 4 * count;
    for (const noria_request *request = requests; request < requests + count; request++) {
        noria_weight *weight;
        NORIA_TRY(noria_request_check(rt, request, &weight, err));
        if (!request->rows && !noria_used_by_rows(weight->unit))
            NORIA_TRY(hint(rt, weight->unit, err));
        if (!request->rows || !weight->experts || noria_top_slot(rt, weight->unit)->valid) continue;
        for (size_t i = 0; i < request->row_count; i++)
            NORIA_TRY(hint(rt, weight->experts[request->rows[i]], err));
        rt->ahead_of.hints_expire += request->row_count;
    }
    (void)noria_plan_update(rt);
    rt->ahead_of.resting = false;
    noria_ahead_pump(rt);
    return NORIA_OK;
}

noria_status noria_prefetch(noria_runtime *rt, const noria_request *requests, size_t count,
                            noria_error *err) {
    NORIA_TRY(noria_enter(rt, err));
    return noria_leave(rt, take_hints(rt, requests, count, err));
}
