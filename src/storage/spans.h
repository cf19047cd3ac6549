/* An ordered set of disjoint spans, with every operation in O(log n). It allocates nothing. */
#ifndef NORIA_SPANS_H
#define NORIA_SPANS_H

#include "base/base.h"

/* Embed it as a struct's first member. `start` and `bytes` change only while it is in no set. */
typedef struct noria_span {
    uint64_t start, bytes;
    uint64_t longest; /* in this subtree */
    struct noria_span *parent, *child[2];
} noria_span;

typedef struct {
    noria_span *root;
    size_t count;
} noria_spans;

static inline uint64_t noria_span_end(const noria_span *span) { return span->start + span->bytes; }

void noria_spans_insert(noria_spans *set, noria_span *span);
void noria_spans_remove(noria_spans *set, noria_span *span);

/* The lowest span that ends after `position`, or NULL. */
noria_span *noria_spans_after(const noria_spans *set, uint64_t position);

/* The lowest span of at least `bytes`, or NULL. */
noria_span *noria_spans_fit(const noria_spans *set, uint64_t bytes);

#endif
