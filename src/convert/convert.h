/* Casts between floating types, with the very bits that PyTorch gives on the CPU.
 *
 * Which NaN PyTorch makes of a NaN depends on the strides and on the place in the tensor. These are
 * the ones of its vector loops, which cast the bulk of a contiguous tensor. */
#ifndef NORIA_CONVERT_H
#define NORIA_CONVERT_H

#include "base/base.h"

/* Neither pointer needs any alignment. The ranges do not overlap. */
typedef void (*noria_cast_fn)(void *dst, const void *src, size_t count);

/* The fastest kernel this processor runs, or NULL if there is no such cast. */
noria_cast_fn noria_cast_find(noria_dtype from, noria_dtype to);

/* 1 for NORIA_DTYPE_RAW, 0 for a value that is no dtype. */
size_t noria_dtype_bytes(noria_dtype dtype);

/* "avx2", "neon" or "scalar". */
const char *noria_cast_kernels(void);

#endif
