/* The one shape of message for a checkpoint that cannot be used: file, cause, fix. */
#ifndef NORIA_FORMATS_REFUSE_H
#define NORIA_FORMATS_REFUSE_H

#include <string.h>

#include "base/base.h"

/* The end of a path, short enough to leave room for the cause. */
static inline const char *noria_path_tail(const char *path) {
    size_t length = strlen(path);
    const char *tail = path + noria_less(length, 300);
    while ((*tail & 0xC0) == 0x80) tail++; /* not inside a UTF-8 character */
    return tail;
}

#define noria_refuse(err, path, format, ...)                                                       \
    noria_fail(err, NORIA_E_SOURCE, "%s: " format, noria_path_tail(path), ##__VA_ARGS__)

#define noria_refuse_damaged(err, path, format, ...)                                               \
    noria_refuse(err, path, format "; the file is damaged, so download or export it again",        \
                 ##__VA_ARGS__)

#define noria_refuse_excess(err, path, limit, things)                                              \
    noria_refuse(err, path, "more than %d %s, which is noria's limit; check where it came from",   \
                 limit, things)

#endif
