/* Finds room for all of a lease's units or for none, and sees when that can never happen.
 *
 * A lease that waits for room holds nothing, so waiters cannot block each other. */
#include "runtime/internal.h"

static noria_unit *unit_of(const noria_lease *lease, size_t i) {
    return lease->entries[i].weight->unit;
}

static void set_starved(noria_lease *lease, bool starved) {
    if (lease->starved == starved) return;
    lease->starved = starved;
    lease->rt->starved_count += starved ? 1 : (size_t)-1;
    if (!starved) pthread_cond_broadcast(&lease->rt->changed);
}

static void set_pinned(noria_lease *lease, bool pinned) {
    if (lease->pinned == pinned) return;
    lease->pinned = pinned;
    for (size_t i = 0; i < lease->count; i++) {
        noria_entry *entry = &lease->entries[i];
        unit_of(lease, i)->pins += pinned ? 1 : (uint32_t)-1;
        if (entry->fresh) noria_slot_drop(lease->rt, noria_top_slot(lease->rt, unit_of(lease, i)));
        entry->fresh = false;
    }
}

void noria_lease_withdraw(noria_lease *lease) {
    set_pinned(lease, false);
    set_starved(lease, false);
}

uint64_t noria_held_bytes(noria_runtime *rt, noria_holders holders, uintptr_t thread) {
    uint64_t mark = ++rt->marks;
    uint64_t bytes = 0;
    NORIA_EACH(link, &rt->leases) {
        const noria_lease *lease = NORIA_OWNER(link, noria_lease, link);
        if (!lease->pinned) continue;
        if (holders == HELD_FOR_GOOD && !lease->detached && lease->owner != thread) continue;
        for (size_t i = 0; i < lease->count; i++) {
            noria_segment *segment = noria_top_slot(rt, unit_of(lease, i))->block.segment;
            if (!segment || segment->mark == mark) continue;
            segment->mark = mark;
            bytes += segment->bytes;
        }
    }
    return bytes;
}

/* The other leases, as the thread of `lease` sees them. */
typedef struct {
    bool holds_one;     /* that thread has another lease */
    bool others_hold;   /* another thread has one that it may end, */
    bool others_can_go; /* and is not itself stuck */
    bool others_first;  /* another thread has been waiting for room for longer */
} company;

static bool thread_is_stuck(const noria_runtime *rt, uintptr_t thread) {
    NORIA_EACH(link, &rt->leases) {
        const noria_lease *lease = NORIA_OWNER(link, noria_lease, link);
        if (lease->owner == thread && lease->starved && lease->stuck_at == rt->releases)
            return true;
    }
    return false;
}

static company look_around(const noria_lease *lease) {
    company seen = {0};
    bool earlier = true;
    NORIA_EACH(link, &lease->rt->leases) {
        const noria_lease *other = NORIA_OWNER(link, noria_lease, link);
        earlier &= other != lease;
        if (other == lease || other->detached) continue;
        if (other->owner == lease->owner) {
            seen.holds_one |= other->pinned;
        } else if (other->pinned) {
            seen.others_hold = true;
            seen.others_can_go = seen.others_can_go || !thread_is_stuck(lease->rt, other->owner);
        } else {
            seen.others_first |= earlier && other->starved;
        }
    }
    return seen;
}

static bool fits_beside(noria_runtime *rt, uint64_t held, uint64_t bytes) {
    const noria_pool *pool = &rt->pools[rt->top];
    return noria_budget_for(rt, rt->top, held + bytes) <= pool->budget_bytes;
}

static uint64_t rounded(const noria_runtime *rt, const noria_unit *unit) {
    return noria_round_up(unit->slot_bytes[rt->top], rt->pools[rt->top].granule_bytes);
}

/* Kept if the plan says so, else in the window, else in room taken from kept units. */
static noria_outcome place_unit(noria_lease *lease, noria_unit *unit, const company *seen) {
    noria_runtime *rt = lease->rt;
    if (lease->repack) return noria_place_alone(rt, unit, rt->top);
    noria_outcome outcome = noria_place_to_stay(rt, unit);
    if (outcome == ROOM_NEVER) outcome = noria_place_in_window(rt, unit, true);
    if (outcome != ROOM_NEVER) return outcome;
    bool window_will_do = unit->slot_bytes[rt->top] <= rt->pools[rt->top].window_bytes;
    if (seen->others_hold && window_will_do && !lease->eager) return ROOM_SOON;
    if (!fits_beside(rt, noria_held_bytes(rt, HELD_BY_ANYONE, 0), rounded(rt, unit)))
        return ROOM_NEVER;
    outcome = noria_make_room(rt, rt->top, rounded(rt, unit), true);
    return outcome == ROOM_DONE ? noria_place_alone(rt, unit, rt->top) : outcome;
}

static noria_outcome place_all(noria_lease *lease, const company *seen) {
    noria_runtime *rt = lease->rt;
    set_pinned(lease, true);
    for (size_t i = 0; i < lease->count; i++) {
        noria_unit *unit = unit_of(lease, i);
        if (noria_top_slot(rt, unit)->block.segment) continue;
        noria_outcome outcome = ROOM_SOON;
        if (!unit->move.to && (seen->holds_one || !seen->others_first || lease->eager))
            outcome = place_unit(lease, unit, seen);
        if (outcome != ROOM_DONE) {
            set_pinned(lease, false);
            return outcome;
        }
        lease->entries[i].fresh = true;
    }
    /* Last to first, since each goes to the head of its queue. */
    for (size_t i = lease->count; i-- > 0;) {
        noria_unit *unit = unit_of(lease, i);
        if (lease->entries[i].fresh)
            noria_move_load(rt, unit, rt->top, PRIORITY_NOW);
        else if (!noria_top_slot(rt, unit)->valid)
            noria_move_queue(rt, unit, PRIORITY_NOW);
        lease->entries[i].fresh = false;
    }
    return ROOM_DONE;
}

/* What the lease's units take in segments of their own, apart from those in marked segments. */
static uint64_t own_bytes(const noria_lease *lease, const noria_unit **largest) {
    noria_runtime *rt = lease->rt;
    uint64_t bytes = 0;
    *largest = unit_of(lease, 0);
    for (size_t i = 0; i < lease->count; i++) {
        noria_unit *unit = unit_of(lease, i);
        const noria_slot *slot = noria_top_slot(rt, unit);
        if (unit->mark == rt->marks) continue;
        unit->mark = rt->marks;
        if (unit->pins && slot->block.segment && slot->block.segment->mark == rt->marks) continue;
        bytes += rounded(rt, unit);
        if (unit->bytes > (*largest)->bytes) *largest = unit;
    }
    return bytes;
}

noria_status noria_lease_refuse(noria_lease *lease, noria_holders holders, noria_error *err) {
    noria_runtime *rt = lease->rt;
    const noria_unit *largest;
    uint64_t bytes = noria_held_bytes(rt, holders, lease->owner);
    bytes += own_bytes(lease, &largest);
    uint64_t budget = rt->pools[rt->top].budget_bytes;
    uint64_t needed = noria_budget_for(rt, rt->top, bytes);
    if (needed <= budget) return NORIA_OK;
    return noria_fail_budget(rt, rt->top, budget, needed, largest, err);
}

/* The last resort: evict even the lease's own units, which may be what splits the room. */
static noria_status repack(noria_lease *lease, const company *seen, noria_error *err) {
    noria_runtime *rt = lease->rt;
    lease->repack = false;
    NORIA_TRY(noria_lease_refuse(lease, HELD_FOR_GOOD, err));
    if (noria_lease_refuse(lease, HELD_BY_ANYONE, err) != NORIA_OK) {
        lease->stuck_at = rt->releases;
        return seen->holds_one && !seen->others_can_go ? NORIA_E_BUDGET : NORIA_E_BUSY;
    }
    lease->repack = true;
    const noria_unit *largest;
    (void)noria_held_bytes(rt, HELD_BY_ANYONE, 0);
    noria_outcome outcome = noria_make_room(rt, rt->top, own_bytes(lease, &largest), true);
    if (outcome == ROOM_DONE) outcome = place_all(lease, seen);
    if (outcome == ROOM_NOMEM) return noria_fail_nomem(err);
    if (outcome == ROOM_NEVER && rt->failures[MOVE_SAVE].status)
        return noria_move_report(rt, MOVE_SAVE, err);
    return outcome == ROOM_DONE ? NORIA_OK : NORIA_E_BUSY;
}

static bool has_all_slots(const noria_lease *lease) {
    for (size_t i = 0; i < lease->count; i++)
        if (!noria_top_slot(lease->rt, unit_of(lease, i))->block.segment) return false;
    return true;
}

static noria_status place(noria_lease *lease, noria_error *err) {
    company seen = has_all_slots(lease) ? (company){0} : look_around(lease);
    noria_outcome outcome = lease->repack ? ROOM_NEVER : place_all(lease, &seen);
    if (outcome == ROOM_NOMEM) return noria_fail_nomem(err);
    noria_status status = outcome == ROOM_DONE ? NORIA_OK : NORIA_E_BUSY;
    if (outcome == ROOM_NEVER) status = repack(lease, &seen, err);
    set_starved(lease, status == NORIA_E_BUSY);
    if (status == NORIA_OK) {
        lease->rt->ahead_of.resting = false;
        noria_ahead_pump(lease->rt);
    }
    return status;
}

noria_status noria_lease_advance(noria_lease *lease, noria_error *err) {
    noria_runtime *rt = lease->rt;
    NORIA_TRY(noria_check_device(rt, err));
    for (size_t i = 0; i < lease->count; i++) {
        noria_weight *weight = lease->entries[i].weight;
        if (noria_origin(weight)->removed)
            return noria_fail(err, NORIA_E_INVALID,
                              "a weight was removed while a lease waited for it");
        if (noria_move_failed(rt, weight->unit, MOVE_LOAD) &&
            !noria_top_slot(rt, weight->unit)->valid)
            return noria_move_report(rt, MOVE_LOAD, err);
    }
    /* A load that was abandoned takes its slot with it. */
    if (!has_all_slots(lease)) set_pinned(lease, false);
    if (!lease->pinned) NORIA_TRY(place(lease, err));
    for (size_t i = 0; i < lease->count; i++) {
        noria_unit *unit = unit_of(lease, i);
        bool write = lease->entries[i].write;
        if (write && unit->move.kind == MOVE_SAVE) noria_move_abandon(rt, unit);
        if (!noria_is_ready(rt, unit, write)) return NORIA_E_BUSY;
    }
    return NORIA_OK;
}
