/* An open checkpoint: its files, and their tensors by name. */
#ifndef NORIA_FORMATS_CHECKPOINT_H
#define NORIA_FORMATS_CHECKPOINT_H

#include "formats/safetensors.h"
#include "noria.h"

struct noria_checkpoint {
    char *path; /* of the one file, or of the index */
    /* Kept open to tell whether the runtime is later given the same files. */
    noria_file **files;
    size_t file_count;
    size_t file_capacity;
    noria_tensors tensors;
};

/* The tensor at `index`, for arguments that came from the caller. */
noria_status noria_checkpoint_at(const noria_checkpoint *checkpoint, size_t index,
                                 const noria_tensor **out, noria_error *err);

#endif
