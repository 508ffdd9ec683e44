/* Conversions between fp32 and the 16-bit floats. Narrowing rounds to the nearest, ties to even,
   and is right only for finite values that fit; the caller checks that. */

#define INLINE static inline __attribute__((always_inline))

INLINE uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE float from_bf16(uint16_t half) { return float_of((uint32_t)half << 16); }

INLINE uint16_t to_bf16(float value) {
    uint32_t bits = bits_of(value);
    return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

INLINE float from_fp16(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, size = half & 0x7FFF;
    uint32_t normal = (size << 13) + (112u << 23); /* the exponents' biases differ by 112 */
    uint32_t subnormal = bits_of((float)(int32_t)size * 0x1p-24f);
    uint32_t not_finite = size << 13 | 0x7F800000;
    return float_of(sign | (size < 0x400 ? subnormal : size < 0x7C00 ? normal : not_finite));
}

INLINE uint16_t to_fp16(float value) {
    uint32_t sign = bits_of(value) >> 16 & 0x8000, size = bits_of(value) & 0x7FFFFFFF;
    uint32_t normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    /* The last place of 0.5 in fp32 is fp16's smallest step, so the addition does the rounding. */
    uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    return (uint16_t)(sign | (size < 113u << 23 ? subnormal : normal));
}

/* Narrows to fp32 with a sticky last bit, so that going on to 16 bits rounds once, not twice. */
INLINE float rounded_to_odd(double value) {
    float nearest = (float)value;
    uint32_t toward_zero = bits_of(nearest) - (fabs(nearest) > fabs(value));
    return float_of(toward_zero | (nearest != value));
}

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#define WITH_AVX2 __attribute__((target("avx2,f16c")))

/* These two convert whole groups of eight, and return how many elements that is. */

WITH_AVX2 static int widen_with_f16c(const uint16_t *halves, float *values, int count) {
    int i = 0;
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_ps(values + i, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(halves + i))));
    return i;
}

WITH_AVX2 static int narrow_with_f16c(const float *values, uint16_t *halves, int count) {
    int i = 0;
    for (; i + 8 <= count; i += 8) {
        __m128i eight = _mm256_cvtps_ph(_mm256_loadu_ps(values + i), _MM_FROUND_TO_NEAREST_INT);
        _mm_storeu_si128((void *)(halves + i), eight);
    }
    return i;
}
#else
#define WITH_AVX2
#define widen_with_f16c(halves, values, count) 0
#define narrow_with_f16c(values, halves, count) 0
#endif

INLINE void widen_fp16(const uint16_t *halves, float *values, int count, bool avx2) {
    for (int i = avx2 ? widen_with_f16c(halves, values, count) : 0; i < count; i++)
        values[i] = from_fp16(halves[i]);
}

INLINE void narrow_to_fp16(const float *values, uint16_t *halves, int count, bool avx2) {
    for (int i = avx2 ? narrow_with_f16c(values, halves, count) : 0; i < count; i++)
        halves[i] = to_fp16(values[i]);
}
