/* Units and parts: their layout in a slot, their edits and their end. */
#include <stdlib.h>
#include <string.h>

#include "runtime/internal.h"

/* Lower alignment rules out some of cuBLAS's algorithms, and could change results. */
enum { DEVICE_ALIGN_BYTES = 256 };

noria_unit *noria_unit_new(noria_runtime *rt, uint32_t component, uint32_t block) {
    noria_unit *unit = calloc(1, sizeof *unit);
    if (!unit) return NULL;
    unit->component = component;
    unit->block = block;
    unit->slots[0].unit = unit->slots[1].unit = unit;
    unit->rhythm.at[0] = rt->plan.clock;
    unit->plan = NORIA_TIER_DISK;
    unit->reason = "not planned yet";
    noria_list_put_last(&rt->units, &unit->link);
    rt->unit_count++;
    return unit;
}

/* In host memory a weight has whole pages to itself, and starts where in a page it starts at
 * home, so that the disk can fill it directly. */
void noria_unit_append(noria_unit *unit, noria_weight *weight, uint64_t lead) {
    if (weight->cast || lead % weight->align_bytes) lead = 0;
    uint64_t *ends = unit->slot_bytes;
    weight->offset[NORIA_TIER_HOST] = ends[NORIA_TIER_HOST] + lead;
    weight->offset[NORIA_TIER_DEVICE] = ends[NORIA_TIER_DEVICE];
    ends[NORIA_TIER_HOST] += noria_round_up(lead + weight->bytes, NORIA_PAGE);
    ends[NORIA_TIER_DEVICE] += noria_round_up(weight->bytes, DEVICE_ALIGN_BYTES);
    unit->bytes += weight->bytes;
    unit->living++;
    weight->unit = unit;
    *(unit->weights ? &unit->last_weight->next : &unit->weights) = weight;
    unit->last_weight = weight;
}

const noria_extent *noria_extent_at(const noria_weight *weight, uint64_t position) {
    size_t low = 0;
    for (size_t high = weight->extent_count; high - low > 1;) {
        size_t middle = low + (high - low) / 2;
        *(weight->extents[middle].start <= position ? &low : &high) = middle;
    }
    return &weight->extents[low];
}

/* Gathered rows take the same room wherever their home has moved to, or the budget that an error
 * names for them might not do. */
static uint64_t lead_at(const noria_weight *weight, uint64_t position, bool lasting) {
    if (weight->cast) return 0;
    if (weight->home != HOME_FILES || !lasting)
        return (noria_weight_lead(weight) + position) % NORIA_PAGE;
    const noria_extent *extent = noria_extent_at(weight, position);
    return (extent->offset + position - extent->start) % NORIA_PAGE;
}

noria_unit *noria_part_new(noria_runtime *rt, noria_weight *whole, const uint64_t *rows,
                           size_t count, bool lasting) {
    noria_weight *part = calloc(1, sizeof *part);
    uint64_t *copy = malloc(count * sizeof *rows);
    noria_unit *unit = part && copy ? noria_unit_new(rt, whole->unit->component, 0) : NULL;
    if (!unit) {
        free(part);
        free(copy);
        return NULL;
    }
    part->rows = memcpy(copy, rows, count * sizeof *rows);
    part->whole = whole;
    part->home = HOME_NONE;
    part->bytes = count * whole->row_bytes;
    part->row_bytes = whole->row_bytes;
    part->align_bytes = whole->align_bytes;
    whole->unit->holds++;
    noria_unit_append(unit, part, lead_at(whole, rows[0] * whole->row_bytes, lasting));
    unit->living = lasting;
    return unit;
}

void noria_unit_free(noria_runtime *rt, noria_unit *unit) {
    for (int tier = 0; tier < 2; tier++) noria_slot_drop(rt, &unit->slots[tier]);
    for (noria_weight *weight = unit->weights, *next; weight; weight = next) {
        next = weight->next;
        if (weight->has_spill)
            noria_spill_free(rt->spill, weight->spill_offset,
                             noria_weight_lead(weight) + weight->bytes);
        free(weight->name);
        free(weight->extents);
        free(weight->rows);
        free((void *)weight->experts);
        free(weight);
    }
    if (unit->index) {
        rt->ordered[unit->index] = NULL;
        rt->components[unit->component].units--;
    }
    noria_list_remove(&unit->link);
    rt->unit_count--;
    free(unit);
}

void noria_unit_collect(noria_runtime *rt, noria_unit *unit) {
    while (unit && !unit->living && !unit->pins && !unit->move.to) {
        for (int tier = 0; tier < 2; tier++)
            if (!unit->slots[tier].busy) noria_slot_drop(rt, &unit->slots[tier]);
        if (unit->holds) return;
        noria_weight *whole = unit->weights->whole;
        noria_unit_free(rt, unit);
        unit = whole ? whole->unit : NULL;
        if (unit) unit->holds--;
    }
}

void noria_unit_unhold(noria_runtime *rt, noria_unit *unit) {
    unit->holds--;
    noria_unit_collect(rt, unit);
}

void noria_weight_set_edited(noria_weight *weight, bool edited) {
    weight->unit->edited += (uint32_t)edited - (uint32_t)weight->edited;
    weight->edited = edited;
}

void noria_part_outdate(noria_runtime *rt, noria_unit *part) {
    noria_move_abandon(rt, part);
    part->stale = part->pins || part->move.to;
    for (int tier = 0; tier < 2 && !part->stale; tier++) noria_slot_drop(rt, &part->slots[tier]);
}

void noria_weight_note_write(noria_runtime *rt, noria_weight *weight) {
    weight->edits++;
    weight->unit->edits++;
    if (weight->removed) return;
    noria_weight_set_edited(weight, true);
    if (noria_has_device(rt)) weight->unit->slots[NORIA_TIER_HOST].valid = false;
    for (uint64_t row = 0; weight->experts && row < weight->bytes / weight->row_bytes; row++)
        noria_part_outdate(rt, weight->experts[row]);
}
