/* The text at the start of a checkpoint's file, and what else such a file often turns out to be. */
#ifndef NORIA_FORMATS_TEXT_H
#define NORIA_FORMATS_TEXT_H

#include "storage/file.h"

/* Reads the first `bytes` of a file, at least one. The caller frees *out. */
noria_status noria_text_read(noria_file *file, uint64_t bytes, char **out, noria_error *err);

/* Refuses, by what it is, a Git LFS pointer, a web page, UTF-16 text or another format. */
noria_status noria_text_refuse_impostor(const char *path, const char *start, size_t bytes,
                                        noria_error *err);

/* The length of a UTF-8 byte order mark at `start`, or 0. */
size_t noria_text_mark_bytes(const char *start, size_t bytes);

bool noria_text_ends_with(const char *text, const char *ending);

#endif
