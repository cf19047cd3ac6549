/* Casts with AVX2 and F16C. Only this file is compiled for them, so the rest runs anywhere. */
#include "convert/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,f16c")
#endif

#define PREFETCH_BYTES 1024

/* Larger results are written past the caches. That saves reading the target first, and measured
 * 1.2 to 1.8 times as fast on a target that was not cached, as a slot is not. */
#define STREAM_BYTES (64 * NORIA_KIB)

NORIA_INLINE __m256i load(const char *src) { return _mm256_loadu_si256((const void *)src); }
NORIA_INLINE __m128i load_half(const void *src) { return _mm_loadu_si128(src); }

NORIA_INLINE void store(char *dst, __m256i bits, bool stream) {
    if (stream)
        _mm256_stream_si256((void *)dst, bits);
    else
        _mm256_storeu_si256((void *)dst, bits);
}

/* Eight elements as fp32. */
NORIA_INLINE __m256i widen(const char *src, noria_dtype from) {
    if (from == NORIA_DTYPE_F32) return load(src);
    if (from == NORIA_DTYPE_F16) return _mm256_castps_si256(_mm256_cvtph_ps(load_half(src)));
    return _mm256_slli_epi32(_mm256_cvtepu16_epi32(load_half(src)), 16);
}

NORIA_INLINE __m128i to_f16(__m256i singles) {
    return _mm256_cvtps_ph(_mm256_castsi256_ps(singles), _MM_FROUND_TO_NEAREST_INT);
}

/* Each in the low half of its 32 bits. NaNs come out wrong. */
NORIA_INLINE __m256i round_to_bf16(__m256i singles) {
    __m256i odd = _mm256_and_si256(_mm256_srli_epi32(singles, 16), _mm256_set1_epi32(1));
    __m256i half = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7FFF));
    return _mm256_srli_epi32(_mm256_add_epi32(singles, half), 16);
}

NORIA_INLINE __m256i is_nan(__m256i singles) {
    __m256 values = _mm256_castsi256_ps(singles);
    return _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
}

NORIA_INLINE __m256i to_bf16(const char *src, __m256i first, __m256i second, noria_dtype from) {
    __m256i packed = _mm256_packus_epi32(round_to_bf16(first), round_to_bf16(second));
    if (from == NORIA_DTYPE_F32) {
        _Static_assert(NORIA_BF16_NAN_OF_F32 == 0xFFFF, "the mask itself is the NaN");
        packed = _mm256_or_si256(packed, _mm256_packs_epi32(is_nan(first), is_nan(second)));
        return _mm256_permute4x64_epi64(packed, 0xD8);
    }
    __m256i magnitudes = _mm256_and_si256(load(src), _mm256_set1_epi16(0x7FFF));
    return _mm256_blendv_epi8(_mm256_permute4x64_epi64(packed, 0xD8),
                              _mm256_set1_epi16(NORIA_BF16_NAN),
                              _mm256_cmpgt_epi16(magnitudes, _mm256_set1_epi16(0x7C00)));
}

NORIA_INLINE void cast_16(char *dst, const char *src, noria_dtype from, noria_dtype to,
                          bool stream) {
    __m256i first = widen(src, from);
    __m256i second = widen(src + 8 * noria_cast_width(from), from);
    if (to == NORIA_DTYPE_F32) {
        store(dst, first, stream);
        store(dst + 32, second, stream);
    } else if (to == NORIA_DTYPE_F16) {
        store(dst, _mm256_set_m128i(to_f16(second), to_f16(first)), stream);
    } else {
        store(dst, to_bf16(src, first, second, from), stream);
    }
}

NORIA_INLINE __m256i each(int byte) { return _mm256_set1_epi8((char)byte); }

/* Takes table[index] where `mask` is set, and `usual` elsewhere. */
NORIA_INLINE __m256i look_up(__m256i usual, const uint8_t table[16], __m256i index, __m256i mask) {
    __m256i entries = _mm256_broadcastsi128_si256(load_half(table));
    return _mm256_blendv_epi8(usual, _mm256_shuffle_epi8(entries, index), mask);
}

/* Works out the low and the high bytes of 32 results apart, then interleaves them. Interleaving
 * stays within each 128-bit lane, so the input is first dealt out to the lanes to match. */
NORIA_INLINE void cast_32_fp8(char *dst, const char *src, noria_dtype from, noria_dtype to,
                              const noria_fp8_ends *ends, bool stream) {
    __m256i bytes =
        to == NORIA_DTYPE_F32
            ? _mm256_permutevar8x32_epi32(load(src), _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7))
            : _mm256_permute4x64_epi64(load(src), 0xD8);
    int shift = noria_fp8_shift(from, to);
    __m256i low = _mm256_and_si256(_mm256_slli_epi16(bytes, shift), each(0xFF << shift));
    __m256i high = _mm256_and_si256(_mm256_srli_epi16(bytes, 8 - shift), each(0x7F >> (8 - shift)));
    high = _mm256_add_epi8(high, each(noria_fp8_bias(from, to)));

    __m256i index = _mm256_and_si256(_mm256_add_epi8(bytes, each(8)), each(0x7F));
    __m256i at_end = _mm256_cmpgt_epi8(each(16), index);
    __m256i sign = _mm256_and_si256(bytes, look_up(each(0x80), ends->sign, index, at_end));
    low = look_up(low, ends->low, index, at_end);
    high = _mm256_or_si256(look_up(high, ends->high, index, at_end), sign);

    __m256i halves[2] = {_mm256_unpacklo_epi8(low, high), _mm256_unpackhi_epi8(low, high)};
    for (size_t i = 0; i < 2; i++) {
        if (to == NORIA_DTYPE_F32) {
            store(dst + 64 * i, _mm256_unpacklo_epi16(_mm256_setzero_si256(), halves[i]), stream);
            store(dst + 64 * i + 32, _mm256_unpackhi_epi16(_mm256_setzero_si256(), halves[i]),
                  stream);
        } else {
            store(dst + 32 * i, halves[i], stream);
        }
    }
}

/* Casts whole vectors, and returns how many elements that was. */
NORIA_INLINE size_t cast_vectors(char *dst, const char *src, size_t count, noria_dtype from,
                                 noria_dtype to, bool stream) {
    size_t in = noria_cast_width(from);
    size_t out = noria_cast_width(to);
    size_t done = 0;
    if (in == 1) {
        noria_fp8_ends ends = noria_fp8_ends_of(from, to);
        for (; count - done >= 32; done += 32)
            cast_32_fp8(dst + done * out, src + done, from, to, &ends, stream);
    } else {
        for (; count - done >= 16; done += 16) {
            __builtin_prefetch(src + done * in + PREFETCH_BYTES);
            cast_16(dst + done * out, src + done * in, from, to, stream);
        }
    }
    return done;
}

NORIA_INLINE void cast(char *dst, const char *src, size_t count, noria_dtype from, noria_dtype to) {
    noria_cast_fn scalar = noria_casts_scalar.cast[from][to];
    size_t in = noria_cast_width(from);
    size_t out = noria_cast_width(to);
    size_t done;
    if (count * out >= STREAM_BYTES && (uintptr_t)dst % out == 0) {
        done = -(uintptr_t)dst % 64 / out;
        scalar(dst, src, done);
        done += cast_vectors(dst + done * out, src + done * in, count - done, from, to, true);
        _mm_sfence(); /* streamed stores are not ordered by the locks that publish them */
    } else {
        done = cast_vectors(dst, src, count, from, to, false);
    }
    scalar(dst + done * out, src + done * in, count - done);
}

NORIA_EACH_CAST(NORIA_CAST_KERNEL)

#ifdef __clang__
#pragma clang attribute pop
#endif

const noria_cast_set noria_casts_avx2 = {"avx2", {NORIA_EACH_CAST(NORIA_CAST_ENTRY)}};
#endif
