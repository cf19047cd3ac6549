/* Learns the order in which units are used, and predicts from a match in recent history. */
#ifndef NORIA_ORDER_H
#define NORIA_ORDER_H

#include "base/base.h"

typedef struct {
    uint32_t unit;
    uint32_t back; /* ticks to this unit's previous use; 0 if there is none */
} noria_use;

/* A tick is one use. The first is tick 1. A zeroed order is empty. */
typedef struct {
    noria_use *ring;
    uint64_t capacity; /* a power of two */
    uint64_t oldest;   /* ticks up to this one were forgotten before the ring last grew */
    uint64_t now;
    uint64_t lag; /* each coming use repeats the one this many ticks before; 0: nothing matches */
} noria_order;

/* Makes history long enough for this many units. Call it before the first use. */
bool noria_order_reserve(noria_order *order, size_t units);
void noria_order_free(noria_order *order);

/* Records a use of `unit`, whose previous use was at `last_tick` (0: never). Returns whether
 * earlier predictions still stand. */
bool noria_order_observe(noria_order *order, uint32_t unit, uint64_t last_tick);

/* The unit expected at a tick after `now`. Needs a lag. */
uint32_t noria_order_predict(const noria_order *order, uint64_t tick);

#endif
