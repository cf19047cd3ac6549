/* Chooses the file of a model's folder that stands for its checkpoint. */
#include "formats/folder.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>

#include "formats/refuse.h"
#include "formats/text.h"

/* From the least to the most wanted. The usual names win in the order of their own libraries. */
typedef enum {
    UNRELATED,
    PIPELINE,
    PICKLE,
    SHARD,
    ANY_FILE,
    ANY_INDEX,
    DIFFUSERS_FILE,
    DIFFUSERS_INDEX,
    TRANSFORMERS_INDEX,
    TRANSFORMERS_FILE
} kind;

typedef struct {
    kind kind;
    char name[NAME_MAX + 1];
    char rival[NAME_MAX + 1]; /* another file of the same kind */
} choice;

static kind kind_of(const char *name) {
    if (name[0] == '.') return UNRELATED; /* such as the ._ twins that macOS leaves */
    if (!strcmp(name, "model.safetensors")) return TRANSFORMERS_FILE;
    if (!strcmp(name, "model.safetensors.index.json")) return TRANSFORMERS_INDEX;
    if (!strcmp(name, "diffusion_pytorch_model.safetensors.index.json")) return DIFFUSERS_INDEX;
    if (!strcmp(name, "diffusion_pytorch_model.safetensors")) return DIFFUSERS_FILE;
    if (!strcmp(name, "model_index.json")) return PIPELINE;
    /* A variant's index is called *.safetensors.index.fp16.json. */
    if (strstr(name, ".safetensors.index.") && noria_text_ends_with(name, ".json"))
        return ANY_INDEX;
    if (noria_text_ends_with(name, ".safetensors")) return strstr(name, "-of-0") ? SHARD : ANY_FILE;
    if (noria_text_ends_with(name, ".bin") || noria_text_ends_with(name, ".pt")) return PICKLE;
    return UNRELATED;
}

static noria_status refuse_listing(const char *path, int code, noria_error *err) {
    if (code == ENOMEM) return noria_fail_nomem(err);
    return noria_fail_native(err, NORIA_E_SOURCE, code,
                             "%s: %s; check the path and its permissions", noria_path_tail(path),
                             noria_errno_text(code).text);
}

static noria_status look_through(DIR *folder, const char *path, choice *best, noria_error *err) {
    for (;;) {
        errno = 0;
        const struct dirent *entry = readdir(folder);
        if (!entry) return errno ? refuse_listing(path, errno, err) : NORIA_OK;
        kind found = kind_of(entry->d_name);
        if (found < best->kind) continue;
        if (found > best->kind) *best = (choice){.kind = found};
        (void)snprintf(best->name[0] ? best->rival : best->name, sizeof best->name, "%s",
                       entry->d_name);
    }
}

static noria_status check_choice(const char *path, const choice *best, noria_error *err) {
    switch (best->kind) {
    case UNRELATED:
        return noria_refuse(err, path,
                            "no safetensors file or index here; pass the model's folder");
    case PIPELINE:
        return noria_refuse(err, path, "this is a pipeline; pass the folder of one component");
    case PICKLE:
        return noria_refuse(err, path, "only pickles such as %s here; convert them to safetensors",
                            best->name);
    case SHARD:
        return noria_refuse(err, path, "shard %s has no index; download *.safetensors.index.json",
                            best->name);
    default:
        if (!best->rival[0]) return NORIA_OK;
        return noria_refuse(err, path, "both %.160s and %.160s are here; pass the one you mean",
                            best->name, best->rival);
    }
}

noria_status noria_folder_choose(const char *path, char **out, noria_error *err) {
    DIR *folder = opendir(path);
    if (!folder) {
        if (errno != ENOTDIR) return refuse_listing(path, errno, err);
        *out = strdup(path);
        return *out ? NORIA_OK : noria_fail_nomem(err);
    }
    choice best = {.kind = UNRELATED};
    noria_status status = look_through(folder, path, &best, err);
    closedir(folder);
    NORIA_TRY(status);
    NORIA_TRY(check_choice(path, &best, err));
    const char *slash = noria_text_ends_with(path, "/") ? "" : "/";
    return asprintf(out, "%s%s%s", path, slash, best.name) < 0 ? noria_fail_nomem(err) : NORIA_OK;
}
