/* Chooses the file of a model's folder that stands for its checkpoint. */
#ifndef NORIA_FORMATS_FOLDER_H
#define NORIA_FORMATS_FOLDER_H

#include "base/base.h"

/* Gives that file's path, or a copy of `path` if it is no folder. The caller frees *out. */
noria_status noria_folder_choose(const char *path, char **out, noria_error *err);

#endif
