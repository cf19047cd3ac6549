/* Reads the index of a checkpoint that comes in shards. */
#ifndef NORIA_FORMATS_INDEX_H
#define NORIA_FORMATS_INDEX_H

#include <jansson.h>

#include "base/base.h"

/* Gives a Jansson object from each shard's name, which is safe to append to the index's folder,
 * to an object whose keys are that shard's tensors. The caller hands *shards to json_decref(). */
noria_status noria_index_read(const char *path, json_t **shards, noria_error *err);

#endif
