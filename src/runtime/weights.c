/* Registers weights, checks their homes, and removes them. */
#include <stdlib.h>
#include <string.h>

#include "runtime/internal.h"

#define MOST_WEIGHT_BYTES ((uint64_t)1 << 48)
enum { MOST_EXPERTS = 1 << 16 };

noria_status noria_weight_find(noria_runtime *rt, uint32_t id, noria_weight **out,
                               noria_error *err) {
    *out = id && id < rt->weight_count ? rt->weights[id] : NULL;
    if (*out) return NORIA_OK;
    return noria_fail(err, NORIA_E_INVALID,
                      "there is no weight %u; pass an id from noria_weight_add() that has not been "
                      "removed",
                      id);
}

noria_status noria_weight_claim_spill(noria_runtime *rt, noria_weight *weight, noria_error *err) {
    if (!weight->has_spill)
        NORIA_TRY(noria_spill_alloc(rt->spill, noria_weight_lead(weight) + weight->bytes,
                                    &weight->spill_offset, err));
    weight->has_spill = true;
    return NORIA_OK;
}

static noria_status refuse(const noria_weight *weight, const char *why, noria_error *err) {
    return noria_fail(err, NORIA_E_INVALID, "cannot add weight %s: %s", weight->name, why);
}

static noria_status take_types(noria_weight *weight, const noria_weight_desc *desc,
                               noria_error *err) {
    weight->stored_size = weight->served_size = 1;
    weight->align_bytes = desc->align_bytes ? desc->align_bytes : 4;
    if (weight->align_bytes > NORIA_PAGE || weight->align_bytes & (weight->align_bytes - 1))
        return refuse(weight, "align_bytes must be a power of two up to 4096", err);
    if (desc->stored == desc->served) return NORIA_OK;
    weight->cast = noria_cast_find(desc->stored, desc->served);
    if (!weight->cast)
        return refuse(weight, "casts go from fp32, fp16, bf16 or fp8 to fp32, fp16 or bf16", err);
    weight->stored_size = (uint32_t)noria_dtype_bytes(desc->stored);
    weight->served_size = (uint32_t)noria_dtype_bytes(desc->served);
    return NORIA_OK;
}

static noria_status add_bytes(noria_weight *weight, uint64_t stored_bytes, noria_error *err) {
    if (stored_bytes % weight->stored_size || stored_bytes > MOST_WEIGHT_BYTES ||
        weight->bytes > MOST_WEIGHT_BYTES)
        return refuse(weight, "each piece must hold whole elements, and all less than 256 TiB",
                      err);
    weight->bytes += stored_bytes / weight->stored_size * weight->served_size;
    return NORIA_OK;
}

static noria_status take_ranges(noria_runtime *rt, noria_weight *weight,
                                const noria_weight_desc *desc, noria_error *err) {
    weight->extents = calloc(desc->range_count, sizeof *weight->extents);
    if (!weight->extents) return noria_fail_nomem(err);
    const noria_range *last = NULL;
    for (const noria_range *range = desc->ranges; range < desc->ranges + desc->range_count;
         range++) {
        if (!range->source || range->source > rt->source_count)
            return refuse(weight, "a range's source is not an id from noria_source_open()", err);
        noria_file *file = rt->sources[range->source - 1];
        uint64_t size = noria_file_size(file);
        if (range->offset > size || range->bytes > size - range->offset)
            return noria_fail(err, NORIA_E_SOURCE,
                              "%s ends at byte %llu, before the end of %s; download it again",
                              noria_file_path(file), (unsigned long long)size, weight->name);
        if (!range->bytes) continue;
        if (!last || last->source != range->source || last->offset + last->bytes != range->offset)
            weight->extents[weight->extent_count++] =
                (noria_extent){file, range->offset, weight->bytes};
        last = range;
        NORIA_TRY(add_bytes(weight, range->bytes, err));
    }
    return NORIA_OK;
}

static noria_status describe(noria_runtime *rt, noria_weight *weight, const noria_weight_desc *desc,
                             noria_error *err) {
    NORIA_TRY(noria_component_check(rt, desc->component, err));
    NORIA_TRY(take_types(weight, desc, err));
    bool from_files = desc->ranges && desc->range_count;
    if (from_files == !!desc->memory || (from_files && desc->flags & NORIA_WEIGHT_SPILL))
        return refuse(weight, "give it either file ranges or memory", err);
    weight->home = from_files ? HOME_FILES : HOME_MEMORY;
    weight->memory = desc->memory;
    NORIA_TRY(from_files ? take_ranges(rt, weight, desc, err)
                         : add_bytes(weight, desc->memory_bytes, err));
    if (!weight->bytes) return refuse(weight, "it is empty", err);
    weight->flags = desc->flags;
    weight->row_bytes = desc->row_bytes;
    if (!desc->row_bytes && !(desc->flags & (NORIA_WEIGHT_TABLE | NORIA_WEIGHT_EXPERTS)))
        return NORIA_OK;
    if (!desc->row_bytes || weight->bytes % desc->row_bytes ||
        desc->row_bytes % weight->served_size)
        return refuse(weight, "row_bytes must divide its size, into whole elements", err);
    if (desc->flags & NORIA_WEIGHT_EXPERTS && weight->bytes / desc->row_bytes > MOST_EXPERTS)
        return refuse(weight, "it has over 65,536 experts; flag it as a table instead", err);
    return NORIA_OK;
}

static noria_status unit_for(noria_runtime *rt, const noria_weight *weight,
                             const noria_weight_desc *desc, noria_unit **out, noria_error *err) {
    if (desc->unit_with) {
        noria_weight *mate;
        NORIA_TRY(noria_weight_find(rt, desc->unit_with, &mate, err));
        *out = mate->unit;
        if (!mate->unit->touched && !mate->unit->pins && mate->unit->component == desc->component)
            return NORIA_OK;
        return refuse(weight, "unit_with must be of the same component, and not yet loaded", err);
    }
    if (!noria_grow((void *)&rt->ordered, &rt->ordered_capacity, rt->ordered_count + 1,
                    sizeof(noria_unit *)) ||
        !noria_order_reserve(&rt->ahead_of.order, rt->ordered_count) ||
        !(*out = noria_unit_new(rt, desc->component, desc->block)))
        return noria_fail_nomem(err);
    (*out)->index = (uint32_t)rt->ordered_count;
    rt->ordered[rt->ordered_count++] = *out;
    rt->components[desc->component].units++;
    return NORIA_OK;
}

static bool add_experts(noria_runtime *rt, noria_weight *weight) {
    uint64_t count = weight->bytes / weight->row_bytes;
    weight->experts = (noria_unit **)calloc(count, sizeof(noria_unit *));
    for (uint64_t row = 0; row < count; row++) {
        if (!weight->experts || !(weight->experts[row] = noria_part_new(rt, weight, &row, 1, true)))
            return false;
        noria_plan_note_added(rt, weight->experts[row], weight->experts[row]->slot_bytes[rt->top]);
    }
    return true;
}

static noria_status add(noria_runtime *rt, const noria_weight_desc *desc, uint32_t *id,
                        noria_error *err) {
    noria_weight *weight = calloc(1, sizeof *weight);
    if (!weight) return noria_fail_nomem(err);
    weight->name = strdup(desc->name ? desc->name : "(unnamed)");
    bool room = weight->name && rt->weight_count < UINT32_MAX &&
                noria_grow((void *)&rt->weights, &rt->weight_capacity, rt->weight_count + 1,
                           sizeof(noria_weight *));
    noria_status status = room ? describe(rt, weight, desc, err) : noria_fail_nomem(err);
    noria_unit *unit = NULL;
    if (status == NORIA_OK) status = unit_for(rt, weight, desc, &unit, err);
    if (status != NORIA_OK) {
        free(weight->name);
        free(weight->extents);
        free(weight);
        return status;
    }
    noria_unit_append(unit, weight, weight->extents ? weight->extents->offset % NORIA_PAGE : 0);
    weight->id = (uint32_t)rt->weight_count;
    rt->weights[rt->weight_count++] = weight;
    NORIA_COUNT(rt, unit->component, weight_bytes, weight->bytes);
    bool experts = desc->flags & NORIA_WEIGHT_EXPERTS;
    if (experts && !add_experts(rt, weight)) {
        noria_weight_forget(rt, weight);
        return noria_fail_nomem(err);
    }
    rt->plan.has_experts |= experts;
    rt->plan.has_tables |= !experts && weight->row_bytes;
    noria_plan_note_added(rt, unit, experts ? 0 : weight->bytes + 2 * NORIA_PAGE);
    *id = weight->id;
    return NORIA_OK;
}

noria_status noria_weight_add(noria_runtime *rt, const noria_weight_desc *desc, uint32_t *weight,
                              noria_error *err) {
    noria_weight_desc known;
    NORIA_TRY(noria_struct_in(&known, sizeof known, desc, err));
    if (!weight) return noria_fail(err, NORIA_E_INVALID, "the place for the weight's id is NULL");
    NORIA_TRY(noria_enter(rt, err));
    uint32_t id = 0;
    noria_status status = add(rt, &known, &id, err);
    if (status == NORIA_OK && known.flags & NORIA_WEIGHT_SPILL) {
        status = noria_weight_spill(rt, rt->weights[id], err);
        if (status != NORIA_OK) noria_weight_forget(rt, rt->weights[id]);
    }
    if (status == NORIA_OK) *weight = id;
    return noria_leave(rt, status);
}

static void let_die(noria_runtime *rt, noria_unit *unit) {
    unit->holds++;
    if (--unit->living == 0 && !unit->pins) noria_move_abandon(rt, unit);
    noria_unit_unhold(rt, unit);
}

void noria_weight_end_borrow(noria_runtime *rt, noria_weight *weight, noria_home home) {
    if (weight->home == HOME_MEMORY) weight->home = home;
    weight->unit->holds++;
    while (weight->readers) noria_await(rt);
    weight->unit->holds--;
}

void noria_weight_forget(noria_runtime *rt, noria_weight *weight) {
    rt->weights[weight->id] = NULL;
    rt->plan.changes++;
    weight->removed = true;
    noria_weight_set_edited(weight, false);
    NORIA_COUNT(rt, weight->unit->component, weight_bytes, -weight->bytes);
    noria_weight_end_borrow(rt, weight, HOME_NONE);
    for (uint64_t row = 0; weight->experts && row < weight->bytes / weight->row_bytes; row++)
        if (weight->experts[row]) let_die(rt, weight->experts[row]);
    let_die(rt, weight->unit);
}

noria_status noria_weight_remove(noria_runtime *rt, uint32_t id, noria_error *err) {
    NORIA_TRY(noria_enter(rt, err));
    noria_weight *weight;
    noria_status status = noria_weight_find(rt, id, &weight, err);
    if (status == NORIA_OK) noria_weight_forget(rt, weight);
    return noria_leave(rt, status);
}
