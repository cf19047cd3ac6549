/* Finds the file bytes behind an address of this process. */
#ifndef NORIA_LOCATE_H
#define NORIA_LOCATE_H

#include "storage/file.h"

/* A snapshot of the process's mappings, for one thread. */
typedef struct noria_locator noria_locator;

noria_status noria_locator_open(noria_locator **out, noria_error *err);
void noria_locator_close(noria_locator *locator);

/* True if the span lies in a private or read-only mapping of a file that can still be opened, and
 * has not been edited. *path is owned by the locator and opens that very inode. */
bool noria_locator_find(noria_locator *locator, const void *address, uint64_t bytes,
                        const char **path, uint64_t *offset);

#endif
