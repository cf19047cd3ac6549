/* The checkpoint files that a runtime reads from. */
#include <errno.h>

#include "runtime/internal.h"
#include "storage/locate.h"

/* Takes `file`, and closes it if the runtime has it already. */
static noria_status adopt(noria_runtime *rt, noria_file *file, uint32_t *source, noria_error *err) {
    size_t index = rt->source_count;
    while (index && !noria_file_same(rt->sources[index - 1], file)) index--;
    if (!index && noria_grow((void *)&rt->sources, &rt->source_capacity, rt->source_count + 1,
                             sizeof(noria_file *))) {
        rt->sources[rt->source_count++] = file;
        *source = (uint32_t)rt->source_count;
        return NORIA_OK;
    }
    noria_file_close(file);
    if (!index) return noria_fail_nomem(err);
    *source = (uint32_t)index;
    return NORIA_OK;
}

noria_status noria_source_open(noria_runtime *rt, const char *path, uint32_t *source,
                               noria_error *err) {
    if (!path || !source) return noria_fail(err, NORIA_E_INVALID, "path or source is NULL");
    noria_file *file;
    NORIA_TRY(noria_file_open(path, &file, err));
    noria_status status = noria_enter(rt, err);
    if (status == NORIA_OK) return noria_leave(rt, adopt(rt, file, source, err));
    noria_file_close(file);
    return status;
}

/* A file that cannot be opened is no home, and its bytes are still in memory. But a lack of
 * descriptors or memory must not quietly send a whole model to the spill file. */
static noria_status open_located(noria_runtime *rt, const char *path, uint32_t *source,
                                 noria_error *err) {
    noria_error cause;
    if (noria_source_open(rt, path, source, &cause) == NORIA_OK) return NORIA_OK;
    *source = 0;
    bool ours = cause.status != NORIA_E_SOURCE || cause.native_code == EMFILE ||
                cause.native_code == ENFILE;
    return ours ? noria_fail_as(err, &cause) : NORIA_OK;
}

noria_status noria_source_locate(noria_runtime *rt, const void *const *addresses,
                                 noria_range *ranges, size_t count, noria_error *err) {
    if (!rt || (count && (!addresses || !ranges)))
        return noria_fail(err, NORIA_E_INVALID, "the runtime, addresses or ranges is NULL");
    noria_locator *locator;
    NORIA_TRY(noria_locator_open(&locator, err));
    const char *last_path = NULL;
    uint32_t source = 0;
    noria_status status = NORIA_OK;
    for (size_t i = 0; i < count && status == NORIA_OK; i++) {
        const char *path;
        ranges[i].source = 0;
        if (!noria_locator_find(locator, addresses[i], ranges[i].bytes, &path, &ranges[i].offset))
            continue;
        if (path != last_path) status = open_located(rt, path, &source, err);
        last_path = path;
        ranges[i].source = source;
    }
    noria_locator_close(locator);
    return status;
}
