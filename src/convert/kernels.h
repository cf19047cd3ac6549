/* The sets of cast kernels. The scalar one is the reference, and finishes the others' tails. */
#ifndef NORIA_KERNELS_H
#define NORIA_KERNELS_H

#include "convert/convert.h"

#define NORIA_DTYPE_COUNT (NORIA_DTYPE_F8_E5M2 + 1)

/* The bf16 that PyTorch makes of a NaN. Its x86 loop for fp32 differs from all its others. */
#define NORIA_BF16_NAN 0x7FC0
#ifdef __x86_64__
#define NORIA_BF16_NAN_OF_F32 0xFFFF
#else
#define NORIA_BF16_NAN_OF_F32 NORIA_BF16_NAN
#endif

/* Calls X(from, to) for each cast. */
#define NORIA_EACH_CAST(X)                                                                         \
    X(F32, F16)                                                                                    \
    X(F32, BF16)                                                                                   \
    X(F16, F32)                                                                                    \
    X(F16, BF16)                                                                                   \
    X(BF16, F32)                                                                                   \
    X(BF16, F16)                                                                                   \
    X(F8_E4M3, F32)                                                                                \
    X(F8_E4M3, F16)                                                                                \
    X(F8_E4M3, BF16)                                                                               \
    X(F8_E5M2, F32)                                                                                \
    X(F8_E5M2, F16)                                                                                \
    X(F8_E5M2, BF16)

/* A file of kernels has an inline cast(dst, src, count, from, to), and makes its set with these. */
#define NORIA_CAST_KERNEL(from, to)                                                                \
    static void cast_##from##_to_##to(void *dst, const void *src, size_t count) {                  \
        cast(dst, src, count, NORIA_DTYPE_##from, NORIA_DTYPE_##to);                               \
    }
#define NORIA_CAST_ENTRY(from, to) [NORIA_DTYPE_##from][NORIA_DTYPE_##to] = cast_##from##_to_##to,

#define NORIA_INLINE static inline __attribute__((always_inline))

typedef struct {
    const char *name;
    noria_cast_fn cast[NORIA_DTYPE_COUNT][NORIA_DTYPE_COUNT]; /* from, to */
} noria_cast_set;

extern const noria_cast_set noria_casts_scalar;
extern const noria_cast_set noria_casts_avx2; /* x86-64 only, and only if the processor can */
extern const noria_cast_set noria_casts_neon; /* aarch64 only */

NORIA_INLINE size_t noria_cast_width(noria_dtype dtype) {
    if (dtype == NORIA_DTYPE_F32) return 4;
    return dtype == NORIA_DTYPE_F16 || dtype == NORIA_DTYPE_BF16 ? 2 : 1;
}

/* How vector code turns fp8 into 16 bits: an f16, a bf16, or the top half of an fp32, whose other
 * half is always zero. Most magnitudes m become (m << shift) + (bias << 8). The sixteen at the two
 * ends, among them all subnormals, infinities and NaNs, are looked up at (m + 8) % 128. */
typedef struct {
    uint8_t low[16], high[16];
    uint8_t sign[16]; /* 0x80 where the sign carries over */
} noria_fp8_ends;

noria_fp8_ends noria_fp8_ends_of(noria_dtype from, noria_dtype to);

NORIA_INLINE int noria_fp8_shift(noria_dtype from, noria_dtype to) {
    return (to == NORIA_DTYPE_F16 ? 10 : 7) - (from == NORIA_DTYPE_F8_E4M3 ? 3 : 2);
}

NORIA_INLINE int noria_fp8_bias(noria_dtype from, noria_dtype to) {
    int from_bias = from == NORIA_DTYPE_F8_E4M3 ? 7 : 15;
    return (to == NORIA_DTYPE_F16 ? (15 - from_bias) << 10 : (127 - from_bias) << 7) >> 8;
}

#endif
