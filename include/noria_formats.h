/* Checkpoints in the safetensors format, for C programs. Link libnoria_formats. */
#ifndef NORIA_FORMATS_H
#define NORIA_FORMATS_H

#include "noria.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A checkpoint past one of these is refused. */
enum {
    NORIA_MAX_HEADER_BYTES = 100000000, /* of a file's header, or of an index */
    NORIA_MAX_NESTING = 64,             /* of their JSON */
    NORIA_MAX_ENTRY_VALUES = 100000,    /* in one tensor's entry, or in an index's metadata */
    NORIA_MAX_TENSORS = 1000000,
    NORIA_MAX_SHARDS = 10000,
    NORIA_MAX_RANK = 32,
    NORIA_MAX_NAME_BYTES = 4096
};

typedef struct noria_checkpoint noria_checkpoint;

/* Its pointers are the checkpoint's, and stay valid until that is closed. */
typedef struct noria_tensor_info {
    size_t size;
    const char *name;
    const char *dtype_name; /* as in the file: "F32", "I64", ... */
    noria_dtype dtype;      /* NORIA_DTYPE_RAW unless noria can cast it */
    uint32_t rank;
    const uint64_t *shape;
    const char *path; /* the file that holds it, and where */
    uint64_t offset;
    uint64_t bytes;
} noria_tensor_info;

/* Opens a safetensors file, an index (a name that ends in .json) or a folder with one of them,
 * and checks every header. No tensor is read.
 * Ownership: the caller hands *out to noria_checkpoint_close() once.
 * Threads: any. Errors: NORIA_E_INVALID, NORIA_E_SOURCE, NORIA_E_NOMEM. */
NORIA_API noria_status noria_checkpoint_open(const char *path, noria_checkpoint **out,
                                             noria_error *err);

/* Ownership: frees `checkpoint` (NULL is allowed). Weights added from it stay valid.
 * Threads: no other call on `checkpoint` may run or follow. Errors: none. */
NORIA_API void noria_checkpoint_close(noria_checkpoint *checkpoint);

/* Tensors are counted from 0, by name, with numbers by value: "h.2" comes before "h.10".
 * Ownership: none. Threads: any. Errors: none; NULL has no tensors. */
NORIA_API size_t noria_checkpoint_count(const noria_checkpoint *checkpoint);

/* Ownership: none. Threads: any. Errors: NORIA_E_INVALID, NORIA_E_KEY. */
NORIA_API noria_status noria_checkpoint_find(const noria_checkpoint *checkpoint, const char *name,
                                             size_t *index, noria_error *err);

/* Ownership: see noria_tensor_info. Threads: any. Errors: NORIA_E_INVALID. */
NORIA_API noria_status noria_checkpoint_tensor(const noria_checkpoint *checkpoint, size_t index,
                                               noria_tensor_info *out, noria_error *err);

/* Adds a tensor to `rt` as a weight whose home is the checkpoint; an empty tensor gives weight 0.
 * `options` may be NULL. Its home and `stored` are ignored; `name`, `align_bytes` and `row_bytes`
 * default to the tensor's own. `served` casts a floating tensor and leaves any other as it is.
 * Ownership: as noria_source_open(). Threads: any.
 * Errors: those of noria_weight_add(); NORIA_E_SOURCE if the file has changed since it was opened.
 */
NORIA_API noria_status noria_checkpoint_add(const noria_checkpoint *checkpoint, size_t index,
                                            noria_runtime *rt, const noria_weight_desc *options,
                                            uint32_t *weight, noria_error *err);

/* Adds every tensor, or none. `weights` has room for noria_checkpoint_count() ids.
 * Ownership, threads and errors: as noria_checkpoint_add(). */
NORIA_API noria_status noria_checkpoint_add_all(const noria_checkpoint *checkpoint,
                                                noria_runtime *rt, const noria_weight_desc *options,
                                                uint32_t *weights, noria_error *err);

#ifdef __cplusplus
}
#endif

#endif
