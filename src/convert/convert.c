/* Chooses the cast kernels for this processor. */
#include "convert/kernels.h"

static const noria_cast_set *fastest(void) {
#if defined(__x86_64__)
    /* Every processor with AVX2 has F16C too, which not every compiler can ask about. */
    return __builtin_cpu_supports("avx2") ? &noria_casts_avx2 : &noria_casts_scalar;
#elif defined(__aarch64__)
    return &noria_casts_neon;
#else
    return &noria_casts_scalar;
#endif
}

static bool is_dtype(noria_dtype dtype) { return (unsigned)dtype < NORIA_DTYPE_COUNT; }

noria_cast_fn noria_cast_find(noria_dtype from, noria_dtype to) {
    return is_dtype(from) && is_dtype(to) ? fastest()->cast[from][to] : NULL;
}

size_t noria_dtype_bytes(noria_dtype dtype) {
    return is_dtype(dtype) ? noria_cast_width(dtype) : 0;
}

const char *noria_cast_kernels(void) { return fastest()->name; }
