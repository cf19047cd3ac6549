/* How often a unit is used, which is how many bytes each of its kept bytes saves.
 * Time is counted in bytes leased. */
#ifndef NORIA_RHYTHM_H
#define NORIA_RHYTHM_H

#include "base/base.h"

/* Six gaps: their mean is exact for a unit that is used once, twice (forward and backward) or
 * three times (recomputation) in a cycle, wherever in the cycle it is taken. */
enum { NORIA_RHYTHM_USES = 7 };

typedef struct {
    uint64_t at[NORIA_RHYTHM_USES]; /* newest first; before any use, at[0] is the unit's birth */
    uint32_t uses;
} noria_rhythm;

/* A use within `near` of the last one would find the unit in the window, and does not count. */
void noria_rhythm_note(noria_rhythm *rhythm, uint64_t now, uint64_t near);

/* The mean time between uses, or 0 if there is no beat: too few uses, or the unit went quiet. */
uint64_t noria_rhythm_beat(const noria_rhythm *rhythm, uint64_t now);

static inline uint64_t noria_rhythm_age(const noria_rhythm *rhythm, uint64_t now) {
    return now - rhythm->at[0];
}

#endif
