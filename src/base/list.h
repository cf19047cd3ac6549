/* An intrusive, circular, doubly linked list. A zeroed link is in no list. */
#ifndef NORIA_LIST_H
#define NORIA_LIST_H

#include <stdbool.h>
#include <stddef.h>

typedef struct noria_link {
    struct noria_link *prev, *next;
} noria_link;

#define NORIA_OWNER(link, type, member) ((type *)(void *)((char *)(link)-offsetof(type, member)))

/* The body may remove `link`, but no other. */
// NOLINTBEGIN(bugprone-macro-parentheses): `link` is the name being declared
#define NORIA_EACH(link, list)                                                                     \
    for (noria_link *link = (list)->next, *link##_next = (link)->next; (link) != (list);           \
         (link) = link##_next, link##_next = (link)->next)
// NOLINTEND(bugprone-macro-parentheses)

static inline void noria_list_init(noria_link *list) { list->prev = list->next = list; }
static inline bool noria_list_empty(const noria_link *list) { return list->next == list; }

static inline void noria_list_remove(noria_link *link) {
    if (!link->next) return;
    link->prev->next = link->next;
    link->next->prev = link->prev;
    link->prev = link->next = NULL;
}

/* Both take `link` out of the list that it was in. */
static inline void noria_list_put_after(noria_link *place, noria_link *link) {
    noria_list_remove(link);
    link->prev = place;
    link->next = place->next;
    place->next->prev = link;
    place->next = link;
}

static inline void noria_list_put_last(noria_link *list, noria_link *link) {
    noria_list_remove(link);
    noria_list_put_after(list->prev, link);
}

#endif
