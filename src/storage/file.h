/* A checkpoint file, read without filling the page cache and never written. */
#ifndef NORIA_FILE_H
#define NORIA_FILE_H

#include "base/base.h"
#include "storage/ring.h"

/* Every function but noria_file_close() may be called from any thread, concurrently. */
typedef struct noria_file noria_file;

noria_status noria_file_open(const char *path, noria_file **out, noria_error *err);
void noria_file_close(noria_file *file);

uint64_t noria_file_size(const noria_file *file);
const char *noria_file_path(const noria_file *file);

/* The same inode, with the same size and modification time when each was opened. */
bool noria_file_same(const noria_file *a, const noria_file *b);

/* Whether `path` names this file's inode now. */
bool noria_file_is_at(const noria_file *file, const char *path);

/* Reads `bytes` at `offset`. `offset` and `dst` are multiples of NORIA_PAGE, and `dst` has room
 * for `bytes` rounded up to one. If `cached` is not NULL, a range that the page cache holds is
 * copied from there, and *cached says so. NORIA_E_SOURCE if the file changed since it was opened.
 */
noria_status noria_file_read(noria_file *file, uint64_t offset, uint64_t bytes, void *dst,
                             bool *cached, noria_error *err);

/* Gives `read` its descriptor, or -1 if noria_file_read() would not read that range directly. The
 * bytes are good only if noria_file_check() passes afterwards. */
void noria_file_aim(noria_file *file, bool use_cache, noria_ring_read *read);

/* NORIA_E_SOURCE if the file has changed since it was opened. Once so, always so. */
noria_status noria_file_check(noria_file *file, noria_error *err);

/* Whether the page cache holds all of the range. False where the kernel will not say. */
bool noria_file_is_cached(noria_file *file, uint64_t offset, uint64_t bytes);

/* Read-only and buffered; owned by the file. */
int noria_file_descriptor(const noria_file *file);

/* A private, writable mapping of any range, which outlives the file object. */
noria_status noria_file_map(noria_file *file, uint64_t offset, uint64_t bytes, void **data,
                            noria_error *err);

/* Ends a mapping made by noria_file_map() or noria_spill_map(). */
void noria_unmap(void *data, uint64_t bytes);

#endif
