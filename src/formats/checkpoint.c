/* An open checkpoint: its files, and their tensors by name. */
#include "formats/checkpoint.h"

#include <stdio.h>
#include <stdlib.h>

#include "formats/folder.h"
#include "formats/index.h"
#include "formats/refuse.h"
#include "formats/text.h"

static noria_status read_file(noria_checkpoint *checkpoint, const char *path, noria_error *err) {
    if (!noria_grow(&checkpoint->files, &checkpoint->file_capacity, checkpoint->file_count + 1,
                    sizeof(noria_file *)))
        return noria_fail_nomem(err);
    noria_file *file = NULL;
    NORIA_TRY(noria_file_open(path, &file, err));
    checkpoint->files[checkpoint->file_count++] = file;
    return noria_safetensors_read(file, &checkpoint->tensors, err);
}

/* Keeps only the tensors that the index expects here, since stale copies in other shards are
 * common. Empties `expected`. */
static noria_status read_shard(noria_checkpoint *checkpoint, const char *path, json_t *expected,
                               noria_error *err) {
    noria_tensors *tensors = &checkpoint->tensors;
    size_t kept = tensors->count;
    NORIA_TRY(read_file(checkpoint, path, err));
    for (size_t i = kept; i < tensors->count; i++) {
        if (json_object_del(expected, tensors->items[i].name) == 0)
            tensors->items[kept++] = tensors->items[i];
        else
            free(tensors->items[i].shape);
    }
    tensors->count = kept;
    if (json_object_size(expected) == 0) return NORIA_OK;
    return noria_refuse(err, path,
                        "the index puts tensor '%.200s' here, but it is missing; download the "
                        "index and the shards again",
                        json_object_iter_key(json_object_iter(expected)));
}

static noria_status read_shards(noria_checkpoint *checkpoint, json_t *shards, noria_error *err) {
    const char *slash = strrchr(checkpoint->path, '/');
    int folder_length = slash ? (int)(slash + 1 - checkpoint->path) : 0;
    for (void *at = json_object_iter(shards); at; at = json_object_iter_next(shards, at)) {
        char *path;
        if (asprintf(&path, "%.*s%s", folder_length, checkpoint->path, json_object_iter_key(at)) <
            0)
            return noria_fail_nomem(err);
        noria_status status = read_shard(checkpoint, path, json_object_iter_value(at), err);
        free(path);
        NORIA_TRY(status);
    }
    return noria_tensors_sort(&checkpoint->tensors, 0, checkpoint->path, err);
}

static noria_status read_checkpoint(noria_checkpoint *checkpoint, const char *path,
                                    noria_error *err) {
    char *chosen = NULL;
    NORIA_TRY(noria_folder_choose(path, &chosen, err));
    checkpoint->path = chosen;
    if (!noria_text_ends_with(chosen, ".json")) return read_file(checkpoint, chosen, err);

    json_t *shards = NULL;
    NORIA_TRY(noria_index_read(chosen, &shards, err));
    noria_status status = read_shards(checkpoint, shards, err);
    json_decref(shards);
    return status;
}

noria_status noria_checkpoint_open(const char *path, noria_checkpoint **out, noria_error *err) {
    if (!path || !*path || !out)
        return noria_fail(err, NORIA_E_INVALID, "pass a checkpoint's path and a place for it");
    noria_checkpoint *checkpoint = calloc(1, sizeof *checkpoint);
    if (!checkpoint) return noria_fail_nomem(err);
    noria_status status = read_checkpoint(checkpoint, path, err);
    if (status == NORIA_OK)
        *out = checkpoint;
    else
        noria_checkpoint_close(checkpoint);
    return status;
}

void noria_checkpoint_close(noria_checkpoint *checkpoint) {
    if (!checkpoint) return;
    noria_tensors_free(&checkpoint->tensors);
    for (size_t i = 0; i < checkpoint->file_count; i++) noria_file_close(checkpoint->files[i]);
    free(checkpoint->files);
    free(checkpoint->path);
    free(checkpoint);
}

size_t noria_checkpoint_count(const noria_checkpoint *checkpoint) {
    return checkpoint ? checkpoint->tensors.count : 0;
}

noria_status noria_checkpoint_find(const noria_checkpoint *checkpoint, const char *name,
                                   size_t *index, noria_error *err) {
    if (!checkpoint || !name || !index)
        return noria_fail(err, NORIA_E_INVALID, "pass a checkpoint, a name and a place for it");
    const noria_tensor *found = noria_tensors_find(&checkpoint->tensors, name);
    if (!found)
        return noria_fail(err, NORIA_E_KEY,
                          "%s has no tensor '%.200s'; noria_checkpoint_tensor() lists the names",
                          noria_path_tail(checkpoint->path), name);
    *index = (size_t)(found - checkpoint->tensors.items);
    return NORIA_OK;
}

noria_status noria_checkpoint_at(const noria_checkpoint *checkpoint, size_t index,
                                 const noria_tensor **out, noria_error *err) {
    if (!checkpoint || index >= checkpoint->tensors.count)
        return noria_fail(err, NORIA_E_INVALID, "there is no tensor %zu; pass an index below %zu",
                          index, noria_checkpoint_count(checkpoint));
    *out = &checkpoint->tensors.items[index];
    return NORIA_OK;
}

noria_status noria_checkpoint_tensor(const noria_checkpoint *checkpoint, size_t index,
                                     noria_tensor_info *out, noria_error *err) {
    const noria_tensor *tensor = NULL;
    NORIA_TRY(noria_checkpoint_at(checkpoint, index, &tensor, err));
    noria_tensor_info info = {
        .name = tensor->name,
        .dtype_name = tensor->element->name,
        .dtype = tensor->element->dtype,
        .rank = tensor->rank,
        .shape = tensor->shape,
        .path = noria_file_path(tensor->file),
        .offset = tensor->offset,
        .bytes = tensor->bytes,
    };
    return noria_struct_out(out, &info, sizeof info, err);
}
