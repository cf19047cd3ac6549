/* The books of one tier: which segments are charged to its budget, and which blocks lie in them.
 * No memory is touched here. A segment gets its buffer at first use, outside the runtime's lock. */
#ifndef NORIA_POOL_H
#define NORIA_POOL_H

#include "base/base.h"
#include "base/list.h"

/* One allocation. Only the window's bytes are ever reused in place. */
typedef struct noria_segment {
    struct noria_segment *next_doomed;
    uint64_t bytes;
    uint64_t filled_bytes;
    uint64_t mark; /* for callers that must count each segment once */
    size_t blocks;
    noria_tier tier;
    bool wants_pin;
    /* Owned by whoever allocates and frees the buffer: */
    _Atomic bool ready;
    _Atomic bool lent; /* holds, or held, pages of the page cache */
    bool pinned;
    void *buffer;
} noria_segment;

typedef struct {
    noria_link link; /* in the pool's ring, `kept` or `loose` */
    noria_segment *segment;
    uint64_t offset;
    uint64_t bytes;
} noria_block;

typedef struct {
    noria_tier tier;
    uint64_t granule_bytes;
    uint64_t budget_bytes;
    uint64_t used_bytes;     /* segments and reserves */
    uint64_t reserved_bytes; /* held outside the pool */
    uint64_t claimed_bytes;  /* being cleared for a reserve */
    uint64_t peak_bytes;

    noria_link kept;     /* blocks outside the window that the plan keeps, */
    noria_link loose;    /* and those that stay only until their room is needed */
    noria_segment *open; /* its rounding has room for small blocks */

    noria_segment *window;
    uint64_t window_bytes; /* the size it has, or will have when it is made */
    uint64_t side_bytes;   /* its end, which is left for gathered rows if a block allows */
    noria_link ring;       /* its blocks, by offset */
    noria_link *rover;     /* the link after which the next block goes, */
    uint64_t rover_offset; /* at this offset */

    noria_segment *doomed; /* no longer charged: to be freed before anything is allocated */
} noria_pool;

void noria_pool_init(noria_pool *pool, noria_tier tier, uint64_t granule_bytes);
void noria_pool_reserve(noria_pool *pool, int64_t bytes);

/* Negative while the pool is over a budget that was just lowered. */
int64_t noria_pool_free_bytes(const noria_pool *pool);

/* A segment of its own. NULL if malloc fails; the caller has checked the budget. */
noria_segment *noria_pool_charge(noria_pool *pool, uint64_t bytes);
void noria_pool_extend(noria_pool *pool, noria_segment *segment, uint64_t bytes); /* before use */
void noria_pool_doom(noria_pool *pool, noria_segment *segment);

/* What placing a block outside the window would charge, and doing it. */
uint64_t noria_pool_price(const noria_pool *pool, uint64_t bytes);
bool noria_pool_place(noria_pool *pool, noria_block *block, uint64_t bytes, bool kept);

/* A place in the window, and the blocks in its way: those after `before` that start below its end.
 */
typedef struct {
    noria_link *before;
    uint64_t offset;
} noria_spot;

/* Finds the next spot, in ring order, with only blocks in its way that `yields` accepts. Gives up
 * after `patience` refusals. */
bool noria_pool_find(noria_pool *pool, uint64_t bytes, bool (*yields)(noria_block *, void *),
                     void *context, size_t patience, noria_spot *spot);

/* The side of the window, if it is free and large enough. */
bool noria_pool_find_side(noria_pool *pool, uint64_t bytes, noria_spot *spot);

/* The first block in the way of `bytes` at `spot` that follows `after`, or NULL. */
noria_block *noria_pool_in_the_way(noria_pool *pool, const noria_spot *spot, uint64_t bytes,
                                   noria_link *after);

/* Nothing is in the way any more. */
void noria_pool_occupy(noria_pool *pool, noria_block *block, uint64_t bytes,
                       const noria_spot *spot);

void noria_pool_remove(noria_pool *pool, noria_block *block);

/* Gives the window up. Its blocks become loose, and its memory goes with the last of them. */
void noria_pool_retire_window(noria_pool *pool);

#endif
