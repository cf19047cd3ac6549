/* Casts with NEON, which every aarch64 processor has. */
#include "convert/kernels.h"

#ifdef __aarch64__
#include <arm_neon.h>

/* Memory is reached as bytes, which need no alignment. */
NORIA_INLINE void store(uint8_t *dst, uint16x8_t bits) {
    vst1q_u8(dst, vreinterpretq_u8_u16(bits));
}

/* Four elements as fp32. */
NORIA_INLINE uint32x4_t widen(const uint8_t *src, noria_dtype from) {
    if (from == NORIA_DTYPE_F32) return vreinterpretq_u32_u8(vld1q_u8(src));
    if (from == NORIA_DTYPE_F16)
        return vreinterpretq_u32_f32(vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(src))));
    return vshll_n_u16(vreinterpret_u16_u8(vld1_u8(src)), 16);
}

NORIA_INLINE uint16x4_t narrow(uint32x4_t singles, noria_dtype to) {
    float32x4_t values = vreinterpretq_f32_u32(singles);
    if (to == NORIA_DTYPE_F16) return vreinterpret_u16_f16(vcvt_f16_f32(values));
    uint32x4_t odd = vandq_u32(vshrq_n_u32(singles, 16), vdupq_n_u32(1));
    uint16x4_t rounded = vaddhn_u32(singles, vaddq_u32(odd, vdupq_n_u32(0x7FFF)));
    return vbsl_u16(vmovn_u32(vceqq_f32(values, values)), rounded, vdup_n_u16(NORIA_BF16_NAN));
}

NORIA_INLINE void cast_8(uint8_t *dst, const uint8_t *src, noria_dtype from, noria_dtype to) {
    uint32x4_t first = widen(src, from);
    uint32x4_t second = widen(src + 4 * noria_cast_width(from), from);
    if (to == NORIA_DTYPE_F32) {
        store(dst, vreinterpretq_u16_u32(first));
        store(dst + 16, vreinterpretq_u16_u32(second));
    } else {
        store(dst, vcombine_u16(narrow(first, to), narrow(second, to)));
    }
}

/* Works out the low and the high bytes of 16 results apart, and stores them interleaved. A table
 * look-up leaves the lanes alone whose index is past the table. */
NORIA_INLINE void cast_16_fp8(uint8_t *dst, const uint8_t *src, noria_dtype from, noria_dtype to,
                              const noria_fp8_ends *ends) {
    uint8x16_t bytes = vld1q_u8(src);
    uint8x16_t magnitude = vandq_u8(bytes, vdupq_n_u8(0x7F));
    int shift = noria_fp8_shift(from, to);
    uint8x16_t low = vshlq_u8(magnitude, vdupq_n_s8((int8_t)shift));
    uint8x16_t high = vaddq_u8(vshlq_u8(magnitude, vdupq_n_s8((int8_t)(shift - 8))),
                               vdupq_n_u8((uint8_t)noria_fp8_bias(from, to)));

    uint8x16_t index = vandq_u8(vaddq_u8(bytes, vdupq_n_u8(8)), vdupq_n_u8(0x7F));
    uint8x16_t sign = vandq_u8(bytes, vqtbx1q_u8(vdupq_n_u8(0x80), vld1q_u8(ends->sign), index));
    low = vqtbx1q_u8(low, vld1q_u8(ends->low), index);
    high = vorrq_u8(vqtbx1q_u8(high, vld1q_u8(ends->high), index), sign);

    if (to == NORIA_DTYPE_F32) {
        uint8x16x4_t planes = {{vdupq_n_u8(0), vdupq_n_u8(0), low, high}};
        vst4q_u8(dst, planes);
    } else {
        uint8x16x2_t planes = {{low, high}};
        vst2q_u8(dst, planes);
    }
}

NORIA_INLINE void cast(uint8_t *dst, const uint8_t *src, size_t count, noria_dtype from,
                       noria_dtype to) {
    size_t in = noria_cast_width(from);
    size_t out = noria_cast_width(to);
    size_t done = 0;
    if (in == 1) {
        noria_fp8_ends ends = noria_fp8_ends_of(from, to);
        for (; count - done >= 16; done += 16)
            cast_16_fp8(dst + done * out, src + done, from, to, &ends);
    } else {
        for (; count - done >= 8; done += 8) cast_8(dst + done * out, src + done * in, from, to);
    }
    noria_casts_scalar.cast[from][to](dst + done * out, src + done * in, count - done);
}

NORIA_EACH_CAST(NORIA_CAST_KERNEL)

const noria_cast_set noria_casts_neon = {"neon", {NORIA_EACH_CAST(NORIA_CAST_ENTRY)}};
#endif
