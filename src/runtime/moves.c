/* The life of a move: a load or a save of one unit, from its queue to its end. */
#include "runtime/internal.h"

void noria_move_queue(noria_runtime *rt, noria_unit *unit, noria_priority priority) {
    noria_move *move = &unit->move;
    if (!move->to || !move->weight) return;
    if (priority == PRIORITY_NOW)
        noria_list_put_after(&rt->urgent[move->lane], &move->link);
    else
        noria_list_put_last(priority == PRIORITY_SOON ? &rt->urgent[move->lane]
                                                      : &rt->ahead[move->lane],
                            &move->link);
}

static void count_moving(noria_runtime *rt, const noria_unit *unit, bool begins) {
    noria_component *component = &rt->components[unit->component];
    int kind = unit->move.kind;
    rt->open_moves += begins ? 1 : (size_t)-1;
    if (begins) {
        if (component->moving[kind]++ == 0) component->since_ns[kind] = noria_now_ns();
    } else if (--component->moving[kind] == 0) {
        uint64_t ns = noria_now_ns() - component->since_ns[kind];
        NORIA_COUNT(rt, unit->component, load_ns, kind == MOVE_LOAD ? ns : 0);
        NORIA_COUNT(rt, unit->component, unload_ns, kind == MOVE_SAVE ? ns : 0);
    }
}

/* Copies between memories have workers of their own, so that they never wait behind the disk. */
static int lane_for(const noria_runtime *rt, const noria_unit *unit, unsigned to) {
    if (!noria_has_device(rt) || to & TO_SPILL) return LANE_DISK;
    const noria_weight *origin = noria_origin(unit->weights);
    bool in_memory = unit->slots[NORIA_TIER_HOST].valid || origin->edited ||
                     origin->home == HOME_MEMORY || origin->unit->slots[NORIA_TIER_HOST].valid;
    return in_memory ? LANE_LINK : LANE_DISK;
}

static void begin(noria_runtime *rt, noria_unit *unit, int kind, unsigned to,
                  noria_priority priority) {
    unit->move = (noria_move){.to = to,
                              .kind = kind,
                              .lane = lane_for(rt, unit, to),
                              .weight = unit->weights,
                              .edits = unit->edits,
                              .era = rt->era};
    for (int tier = 0; tier < 2; tier++)
        if (to & (1U << tier)) unit->slots[tier].busy++;
    count_moving(rt, unit, true);
    noria_move_queue(rt, unit, priority);
    pthread_cond_signal(&rt->work[unit->move.lane]);
}

/* Whether the unit has, or has now been given, a host slot that may be filled. */
static bool host_slot_to_fill(noria_runtime *rt, noria_unit *unit) {
    noria_slot *slot = &unit->slots[NORIA_TIER_HOST];
    if (slot->block.segment) return !slot->valid && !slot->busy;
    return noria_place_gently(rt, unit, NORIA_TIER_HOST) == ROOM_DONE;
}

void noria_move_load(noria_runtime *rt, noria_unit *unit, noria_tier tier,
                     noria_priority priority) {
    /* Clearing room for this load may just have queued a save of the unit's own host slot. */
    noria_move_abandon(rt, unit);
    unsigned to = 1U << tier;
    if (tier == NORIA_TIER_DEVICE && unit->plan == NORIA_TIER_HOST && host_slot_to_fill(rt, unit))
        to |= TO_HOST;
    if (unit->plan != rt->top && unit->living) rt->plan.strained = true;
    begin(rt, unit, MOVE_LOAD, to, priority);
}

bool noria_move_save(noria_runtime *rt, noria_slot *slot) {
    noria_unit *unit = slot->unit;
    bool to_host = slot == &unit->slots[NORIA_TIER_DEVICE] && host_slot_to_fill(rt, unit);
    for (noria_weight *weight = unit->weights; !to_host && weight; weight = weight->next) {
        if (weight->edited &&
            noria_weight_claim_spill(rt, weight, &rt->failures[MOVE_SAVE]) != NORIA_OK) {
            unit->failed_era[MOVE_SAVE] = rt->era;
            return false;
        }
    }
    begin(rt, unit, MOVE_SAVE, to_host ? TO_HOST : TO_SPILL, PRIORITY_SOON);
    return true;
}

static void settle_in_spill(noria_unit *unit) {
    for (noria_weight *weight = unit->weights; weight; weight = weight->next) {
        if (!weight->edited) continue;
        noria_weight_set_edited(weight, false);
        weight->home = HOME_SPILL;
    }
}

static void end(noria_runtime *rt, noria_unit *unit) {
    noria_move *move = &unit->move;
    noria_slot *host = &unit->slots[NORIA_TIER_HOST];
    /* What was copied while the unit was being edited is of no use. */
    bool current = !move->abandoned && move->edits == unit->edits && !unit->writers;
    if (move->to & TO_SPILL && current) settle_in_spill(unit);
    if (move->to & TO_HOST && current) host->valid = true;
    for (int tier = 0; tier < 2; tier++) {
        noria_slot *slot = &unit->slots[tier];
        if (!(move->to & (1U << tier))) continue;
        slot->busy--;
        if (!slot->valid && !slot->busy) noria_slot_drop(rt, slot);
    }
    /* Host memory holds no second copy of what the device keeps. */
    noria_slot *device = &unit->slots[NORIA_TIER_DEVICE];
    if (move->to & TO_DEVICE && device->valid && !noria_in_window(rt, device) &&
        unit->plan == NORIA_TIER_DEVICE && !host->busy)
        noria_slot_drop(rt, host);
    count_moving(rt, unit, false);
    move->to = 0;
    pthread_cond_broadcast(&rt->changed);
    noria_unit_collect(rt, unit);
}

void noria_move_progress(noria_runtime *rt, noria_unit *unit) {
    noria_move *move = &unit->move;
    if (move->weight) return;
    noria_list_remove(&move->link);
    noria_slot *device = &unit->slots[NORIA_TIER_DEVICE];
    if (move->to & TO_DEVICE && !move->abandoned && !move->unissued_jobs && !device->valid) {
        device->valid = true;
        pthread_cond_broadcast(&rt->changed);
    }
    if (!move->open_jobs) end(rt, unit);
}

void noria_move_abandon(noria_runtime *rt, noria_unit *unit) {
    if (!unit->move.to || !unit->move.weight) return;
    unit->move.abandoned = true;
    unit->move.weight = NULL;
    noria_move_progress(rt, unit);
}

void noria_move_fail(noria_runtime *rt, noria_unit *unit, const noria_error *cause) {
    noria_move *move = &unit->move;
    bool first = !move->abandoned;
    move->abandoned = true;
    move->weight = NULL;
    if (noria_latch(rt, cause->status, cause) == NORIA_E_DEVICE || !first) return;
    if (cause->status == NORIA_E_NOMEM && cause->tier == NORIA_TIER_DEVICE &&
        move->to & TO_DEVICE && noria_survey_refused(rt))
        return;
    if (move->era != rt->era) return;
    unit->failed_era[move->kind] = rt->era;
    rt->failures[move->kind] = *cause;
}

noria_status noria_move_report(noria_runtime *rt, int kind, noria_error *err) {
    noria_status status = noria_fail_as(err, &rt->failures[kind]);
    rt->failures[MOVE_LOAD].status = rt->failures[MOVE_SAVE].status = NORIA_OK;
    rt->era++;
    /* Else a lasting fault would be met again at once, and reported after it is mended. */
    rt->ahead_of.resting = true;
    noria_ahead_restart(rt);
    return status;
}
