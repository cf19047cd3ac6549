/* How often a unit is used, which is how many bytes each of its kept bytes saves. */
#include "plan/rhythm.h"

#include <string.h>

static uint64_t span(const noria_rhythm *rhythm) {
    return rhythm->at[0] - rhythm->at[rhythm->uses - 1];
}

void noria_rhythm_note(noria_rhythm *rhythm, uint64_t now, uint64_t near) {
    uint64_t gap = noria_rhythm_age(rhythm, now);
    if (rhythm->uses && gap <= near) return;
    /* Back from another stage of a pipeline: the pause says nothing about this stage. */
    if (rhythm->uses > 3 && gap > span(rhythm)) rhythm->uses = 0;
    memmove(rhythm->at + 1, rhythm->at, sizeof rhythm->at - sizeof *rhythm->at);
    rhythm->at[0] = now;
    if (rhythm->uses < NORIA_RHYTHM_USES) rhythm->uses++;
}

uint64_t noria_rhythm_beat(const noria_rhythm *rhythm, uint64_t now) {
    if (rhythm->uses < 2) return 0;
    uint64_t longest = 0;
    for (uint32_t i = 1; i < rhythm->uses; i++)
        longest = noria_max(longest, rhythm->at[i - 1] - rhythm->at[i]);
    if (noria_rhythm_age(rhythm, now) > longest + longest / 2) return 0;
    return span(rhythm) / (rhythm->uses - 1);
}
