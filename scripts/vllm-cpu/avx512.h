// The AVX-512 instructions that vLLM's DeepSeek-V4 CPU kernels use, in AVX2, so that their source builds and
// runs on any recent x86-64 CPU. An instruction that is missing here fails the build.
#include <ATen/ATen.h>
#include <ATen/native/CPUBlas.h>
#include <immintrin.h>

#include <bit>
#include <cstring>

#define __AVX512F__ 1
#define __AVX512BF16__ 1
#define __AMX_BF16__ 1
#include <sleef.h>

#define SOFT static inline __attribute__((always_inline))

namespace soft {

template <class T> struct Halves { T low, high; };
template <class T, int BYTES = 64> struct Lanes { T at[BYTES / sizeof(T)]; };
using Ints = Halves<__m256i>;
using Floats = Halves<__m256>;

// Through pointers, gcc keeps the halves in registers. A bit_cast is twenty times slower.
SOFT Ints split(__m512i a) { return {((__m256i*)&a)[0], ((__m256i*)&a)[1]}; }
SOFT Floats split(__m512 a) { return {((__m256*)&a)[0], ((__m256*)&a)[1]}; }
SOFT Halves<int> split(int a) { return {a, a}; }
SOFT __m512i join(__m256i low, __m256i high) { __m512i a; ((__m256i*)&a)[0] = low, ((__m256i*)&a)[1] = high; return a; }
SOFT __m512 join(__m256 low, __m256 high) { __m512 a; ((__m256*)&a)[0] = low, ((__m256*)&a)[1] = high; return a; }
template <class T, class V> SOFT auto lanes(V a) { return std::bit_cast<Lanes<T, sizeof(V)>>(a); }

// A mask stays a vector until code asks for its bits.
template <class T> struct Mask {
  __m512i set;
  Mask(__m512i vector) : set(vector) {}
  Mask(uint32_t bits) {
    Lanes<T> all;
    for (unsigned i = 0; i < 64 / sizeof(T); ++i) all.at[i] = -T(bits >> i & 1);
    set = std::bit_cast<__m512i>(all);
  }
  operator uint32_t() const {
    uint32_t bits = 0;
    for (unsigned i = 0; i < 64 / sizeof(T); ++i) bits |= uint32_t(lanes<T>(set).at[i] & 1) << i;
    return bits;
  }
};
using Mask16 = Mask<int16_t>;
using Mask32 = Mask<int32_t>;

// The 256-bit instruction of that name, on each half.
#define HALVES1(op, a) ({ auto x = soft::split(a); soft::join(op(x.low), op(x.high)); })
#define HALVES2(op, a, b) ({ auto x = soft::split(a); auto y = soft::split(b); \
                             soft::join(op(x.low, y.low), op(x.high, y.high)); })
#define UNARY(name) SOFT auto name(auto a) { return HALVES1(_mm256_##name, a); }
#define BINARY(name) SOFT auto name(auto a, auto b) { return HALVES2(_mm256_##name, a, b); }
#define TERNARY(name) SOFT auto name(auto a, auto b, auto c) { auto x = split(a), y = split(b), z = split(c); \
    return join(_mm256_##name(x.low, y.low, z.low), _mm256_##name(x.high, y.high, z.high)); }

UNARY(cvtepi32_ps) UNARY(cvtps_epi32) UNARY(cvttps_epi32) UNARY(sqrt_ps)
BINARY(add_ps) BINARY(sub_ps) BINARY(mul_ps) BINARY(div_ps) BINARY(max_ps) BINARY(min_ps)
BINARY(and_ps) BINARY(andnot_ps) BINARY(or_ps) BINARY(xor_ps) BINARY(and_si256) BINARY(or_si256) BINARY(xor_si256)
BINARY(add_epi16) BINARY(sub_epi16) BINARY(add_epi32) BINARY(sub_epi32) BINARY(min_epi32)
BINARY(slli_epi16) BINARY(srli_epi16) BINARY(slli_epi32) BINARY(srli_epi32) BINARY(sllv_epi32)
BINARY(cmpeq_epi16) BINARY(cmpeq_epi32) BINARY(cmpgt_epi32)
BINARY(unpacklo_epi16) BINARY(unpackhi_epi16) BINARY(unpacklo_epi32) BINARY(unpackhi_epi32)
BINARY(packus_epi32) BINARY(unpacklo_epi64) BINARY(unpackhi_epi64)
TERNARY(fmadd_ps) TERNARY(fnmadd_ps) TERNARY(fmsub_ps) TERNARY(blendv_epi8)

SOFT __m512 set1_ps(float a) { return join(_mm256_set1_ps(a), _mm256_set1_ps(a)); }
SOFT __m512i set1_epi32(int a) { return HALVES1(_mm256_set1_epi32, a); }
SOFT __m512i set1_epi16(int a) { return HALVES1(_mm256_set1_epi16, a); }
SOFT __m512i invert(__m512i a) { return xor_si256(a, set1_epi32(-1)); }
SOFT __m512i loadu(const void* from) { auto* p = (const __m256i*)from; return join(_mm256_loadu_si256(p), _mm256_loadu_si256(p + 1)); }
SOFT void storeu(void* to, __m512i a) { auto* p = (__m256i*)to; _mm256_storeu_si256(p, split(a).low); _mm256_storeu_si256(p + 1, split(a).high); }
SOFT __m512 as_floats(__m512i a) { return join(_mm256_castsi256_ps(split(a).low), _mm256_castsi256_ps(split(a).high)); }
SOFT __m512i as_ints(__m512 a) { return join(_mm256_castps_si256(split(a).low), _mm256_castps_si256(split(a).high)); }
SOFT __m512i set_epi32(auto... reversed) {
  int given[] = {int(reversed)...};
  Lanes<int> out;
  for (int i = 0; i < 16; ++i) out.at[i] = given[15 - i];
  return std::bit_cast<__m512i>(out);
}
SOFT __m128i half(__m256i a, int i) { return i ? _mm256_extracti128_si256(a, 1) : _mm256_castsi256_si128(a); }
SOFT __m256i half(__m512i a, int i) { return i ? split(a).high : split(a).low; }
SOFT __m512 insert(__m512 a, __m256 b, int i) { return i ? join(split(a).low, b) : join(b, split(a).high); }
SOFT __m512i cvtepu8_epi16(__m256i a) { return join(_mm256_cvtepu8_epi16(half(a, 0)), _mm256_cvtepu8_epi16(half(a, 1))); }
SOFT __m512i cvtepu16_epi32(__m256i a) { return join(_mm256_cvtepu16_epi32(half(a, 0)), _mm256_cvtepu16_epi32(half(a, 1))); }
SOFT __m512 cvtph_ps(__m256i a) { return join(_mm256_cvtph_ps(half(a, 0)), _mm256_cvtph_ps(half(a, 1))); }
SOFT __m256i cvtps_ph(__m512 a, int) { return _mm256_set_m128i(_mm256_cvtps_ph(split(a).high, 0), _mm256_cvtps_ph(split(a).low, 0)); }
SOFT __m256i cvtusepi32_epi16(__m512i a) {
  Ints x = split(a);
  const __m256i most = _mm256_set1_epi32(0xffff);
  return _mm256_permute4x64_epi64(_mm256_packus_epi32(_mm256_min_epu32(x.low, most), _mm256_min_epu32(x.high, most)), 0xd8);
}
SOFT __m128i cvtepi32_epi8(__m512i a) {
  Lanes<int8_t, 16> out;
  for (int i = 0; i < 16; ++i) out.at[i] = lanes<int>(a).at[i];
  return std::bit_cast<__m128i>(out);
}
SOFT __m512i sllv_epi16(__m512i a, __m512i by) {
  __m512i low = set1_epi32(0xffff);
  return or_si256(and_si256(sllv_epi32(a, and_si256(by, low)), low), sllv_epi32(and_si256(a, invert(low)), srli_epi32(by, 16)));
}
SOFT __m512i ternarylogic_epi32(__m512i a, __m512i b, __m512i c, int table) {
  TORCH_CHECK(table == 0xfe, "only the three-way or is built");
  return or_si256(or_si256(a, b), c);
}
template <int ORDER> SOFT __m256i quarters(__m512i a) {
  return _mm256_permute2x128_si256(split(a).low, split(a).high, (ORDER & 3) | (ORDER >> 2 & 3) << 4);
}
template <int ORDER> SOFT __m512 shuffle_ps(__m512 a, __m512 b) {
  Floats x = split(a), y = split(b);
  return join(_mm256_shuffle_ps(x.low, y.low, ORDER), _mm256_shuffle_ps(x.high, y.high, ORDER));
}
template <int TEST> SOFT Mask32 cmp_epi32(__m512i a, __m512i b) {
  __m512i found = (TEST & 3) == 0 ? cmpeq_epi32(a, b) : (TEST & 3) == 1 ? cmpgt_epi32(b, a) : invert(cmpgt_epi32(a, b));
  return TEST & 4 ? invert(found) : found;
}
SOFT __m512i permutexvar_epi64(__m512i index, __m512i a) {
  __m512i out;
  for (int i = 0; i < 8; ++i) out[i] = a[index[i] & 7];
  return out;
}
template <int TEST> SOFT Mask32 cmp_ps(__m512 a, __m512 b) {
  Floats x = split(a), y = split(b);
  return as_ints(join(_mm256_cmp_ps(x.low, y.low, TEST), _mm256_cmp_ps(x.high, y.high, TEST)));
}
SOFT __m512 permutex2var_ps(__m512 a, __m512i index, __m512 b) {
  Lanes<float> out;
  for (int i = 0; i < 16; ++i) { int j = lanes<int>(index).at[i]; out.at[i] = lanes<float>(j & 16 ? b : a).at[j & 15]; }
  return std::bit_cast<__m512>(out);
}
SOFT float reduce(__m512 a, auto op) {
  auto x = lanes<float>(a);
  for (int width = 8; width; width /= 2) for (int i = 0; i < width; ++i) x.at[i] = op(x.at[i], x.at[i + width]);
  return x.at[0];
}
template <class T> SOFT void mask_storeu(void* to, uint32_t bits, __m512i a) {
  if (bits == uint32_t((1ull << 64 / sizeof(T)) - 1)) return storeu(to, a);
  for (unsigned i = 0; i < 64 / sizeof(T); ++i) if (bits >> i & 1) std::memcpy((T*)to + i, (T*)&a + i, sizeof(T));
}
template <class T> SOFT __m512i mask_loadu(__m512i a, uint32_t bits, const void* from) {
  for (unsigned i = 0; i < 64 / sizeof(T); ++i) if (bits >> i & 1) std::memcpy((T*)&a + i, (const T*)from + i, sizeof(T));
  return a;
}

// To nearest even. No kernel converts a NaN that it goes on to use.
SOFT __m256i to_bfloat16(__m512 a) {
  __m512i bits = as_ints(a), odd = and_si256(srli_epi32(bits, 16), set1_epi32(1));
  return cvtusepi32_epi16(srli_epi32(add_epi32(add_epi32(bits, set1_epi32(0x7fff)), odd), 16));
}
SOFT __m512 dpbf16(__m512 sum, __m512i a, __m512i b) {
  __m512i odd = set1_epi32(0xffff0000);
  sum = fmadd_ps(as_floats(and_si256(a, odd)), as_floats(and_si256(b, odd)), sum);
  return fmadd_ps(as_floats(slli_epi32(a, 16)), as_floats(slli_epi32(b, 16)), sum);
}
SOFT __m512i dpbusd(__m512i sum, __m512i a, __m512i b) {
  auto out = lanes<int>(sum);
  for (int i = 0; i < 64; ++i) out.at[i / 4] += lanes<uint8_t>(a).at[i] * lanes<int8_t>(b).at[i];
  return std::bit_cast<__m512i>(out);
}

}  // namespace soft

// torch's product with a pair-interleaved B needs AVX512-BF16 too.
namespace at::native::cpublas {
template <class A, class B>
void soft_brgemm(int64_t m, int64_t n, int64_t k, int64_t lda, int64_t ldb, int64_t ldc, bool add, const A* a, const B* b, float* c, bool = true) {
  TORCH_CHECK((std::is_same_v<A, BFloat16>), "only the bfloat16 product is built");
  for (int64_t row = 0; row < m; ++row) {
    for (int64_t column = 0; column < n; column += 16) {
      uint32_t present = (1u << std::min<int64_t>(n - column, 16)) - 1;
      float* out = c + row * ldc + column;
      __m512 sum = soft::as_floats(add ? soft::mask_loadu<int>(__m512i{}, present, out) : __m512i{});
      for (int64_t pair = 0; pair < k / 2; ++pair)
        sum = soft::dpbf16(sum, soft::set1_epi32(((const int*)(a + row * lda))[pair]), soft::loadu((const int*)b + pair * ldb + column));
      soft::mask_storeu<int>(out, present, soft::as_ints(sum));
    }
  }
}
inline void soft_brgemm_release() {}
}  // namespace at::native::cpublas
#define brgemm soft_brgemm
#define brgemm_release soft_brgemm_release

#define _mm512_cvtepi32_ps soft::cvtepi32_ps
#define _mm512_cvttps_epi32 soft::cvttps_epi32
#define _mm512_sqrt_ps soft::sqrt_ps
#define _mm512_set1_ps soft::set1_ps
#define _mm512_add_ps soft::add_ps
#define _mm512_sub_ps soft::sub_ps
#define _mm512_mul_ps soft::mul_ps
#define _mm512_div_ps soft::div_ps
#define _mm512_max_ps soft::max_ps
#define _mm512_min_ps soft::min_ps
#define _mm512_and_ps soft::and_ps
#define _mm512_andnot_ps soft::andnot_ps
#define _mm512_or_ps soft::or_ps
#define _mm512_xor_ps soft::xor_ps
#define _mm512_add_epi16 soft::add_epi16
#define _mm512_sub_epi16 soft::sub_epi16
#define _mm512_add_epi32 soft::add_epi32
#define _mm512_sub_epi32 soft::sub_epi32
#define _mm512_min_epi32 soft::min_epi32
#define _mm512_slli_epi16 soft::slli_epi16
#define _mm512_srli_epi16 soft::srli_epi16
#define _mm512_slli_epi32 soft::slli_epi32
#define _mm512_srli_epi32 soft::srli_epi32
#define _mm512_sllv_epi16 soft::sllv_epi16
#define _mm512_unpacklo_epi16 soft::unpacklo_epi16
#define _mm512_unpackhi_epi16 soft::unpackhi_epi16
#define _mm512_unpacklo_epi32 soft::unpacklo_epi32
#define _mm512_unpackhi_epi32 soft::unpackhi_epi32
#define _mm512_unpacklo_epi64 soft::unpacklo_epi64
#define _mm512_unpackhi_epi64 soft::unpackhi_epi64
#define _mm512_fmadd_ps soft::fmadd_ps
#define _mm512_fnmadd_ps soft::fnmadd_ps
#define _mm512_fmsub_ps soft::fmsub_ps
#define _mm512_set1_epi32 soft::set1_epi32
#define _mm512_set1_epi16 soft::set1_epi16
#define _mm512_set_epi32 soft::set_epi32
#define _mm512_cvtepu8_epi16 soft::cvtepu8_epi16
#define _mm512_cvtepu16_epi32 soft::cvtepu16_epi32
#define _mm512_cvtusepi32_epi16 soft::cvtusepi32_epi16
#define _mm512_cvtepi32_epi8 soft::cvtepi32_epi8
#define _mm512_ternarylogic_epi32 soft::ternarylogic_epi32
#define _mm512_permutex2var_ps soft::permutex2var_ps
#define _mm512_cvtph_ps soft::cvtph_ps
#define _mm512_cvtps_epi32 soft::cvtps_epi32
#define _mm512_cvt_roundps_epi32(a, nearest) soft::cvtps_epi32(a)
#define _mm512_cvtps_ph soft::cvtps_ph
#define _mm512_insertf32x8 soft::insert
#define _mm512_rcp14_ps(a) soft::div_ps(soft::set1_ps(1), a)
#define _mm512_dpbusd_epi32 soft::dpbusd
#define _mm512_set1_epi8(a) soft::set1_epi32(uint8_t(a) * 0x01010101u)
#define _mm512_packus_epi32 soft::packus_epi32
#define _mm512_permutexvar_epi64 soft::permutexvar_epi64
#define _mm512_set_epi64(h, g, f, e, d, c, b, a) __m512i{a, b, c, d, e, f, g, h}
#define _mm512_shuffle_ps(a, b, order) soft::shuffle_ps<order>(a, b)
#define _mm512_shuffle_f32x4(a, b, order) soft::as_floats(_mm512_shuffle_i32x4(soft::as_ints(a), soft::as_ints(b), order))
#define _mm512_cvtss_f32(a) __m512(a)[0]
#define _mm512_cmp_epi32_mask(a, b, test) soft::cmp_epi32<test>(a, b)
#define _mm512_and_si512 soft::and_si256
#define _mm512_or_si512 soft::or_si256
#define _mm512_xor_si512 soft::xor_si256
#define _mm512_castps_si512 soft::as_ints
#define _mm512_castsi512_ps soft::as_floats
#define _mm512_setzero_si512() __m512i{}
#define _mm512_setzero_epi32() __m512i{}
#define _mm512_setzero_ps() __m512{}
#define _mm512_loadu_si512 soft::loadu
#define _mm512_storeu_si512 soft::storeu
#define _mm512_loadu_ps(from) soft::as_floats(soft::loadu(from))
#define _mm512_storeu_ps(to, a) soft::storeu(to, soft::as_ints(a))
#define _mm512_store_ps _mm512_storeu_ps
#define _mm512_castps256_ps512(a) soft::join(a, __m256{})
#define _mm512_castsi256_si512(a) soft::join(a, __m256i{})
#define _mm512_extracti32x8_epi32 soft::half
#define _mm512_shuffle_i32x4(a, b, order) soft::join(soft::quarters<(order) & 15>(a), soft::quarters<((order) >> 4)>(b))
#define _mm512_permute_ps(a, order) soft::shuffle_ps<order>(a, a)
#define _mm512_permutexvar_ps(index, a) soft::permutex2var_ps(a, index, a)
#define _mm512_reduce_add_ps(a) soft::reduce(a, [](float x, float y) { return x + y; })
#define _mm512_reduce_max_ps(a) soft::reduce(a, [](float x, float y) { return x > y ? x : y; })
#define _mm512_cvtneps_pbh(a) (__m256bh) soft::to_bfloat16(a)
#define _mm512_cvtne2ps_pbh(high, low) (__m512bh) soft::join(soft::to_bfloat16(low), soft::to_bfloat16(high))
#define _mm512_dpbf16_ps(sum, a, b) soft::dpbf16(sum, (__m512i)(a), (__m512i)(b))
#define _mm512_cmp_ps_mask(a, b, test) soft::cmp_ps<test>(a, b)
#define _mm512_cmpeq_epi32_mask(a, b) soft::Mask32(soft::cmpeq_epi32(a, b))
#define _mm512_cmpneq_epi32_mask(a, b) soft::Mask32(soft::invert(soft::cmpeq_epi32(a, b)))
#define _mm512_cmplt_epi32_mask(a, b) soft::Mask32(soft::cmpgt_epi32(b, a))
#define _mm512_cmpneq_epi16_mask(a, b) soft::Mask16(soft::invert(soft::cmpeq_epi16(a, b)))
#define _mm512_test_epi16_mask(a, b) _mm512_cmpneq_epi16_mask(soft::and_si256(a, b), __m512i{})
#define _mm512_mask_blend_epi16(mask, a, b) soft::blendv_epi8(a, b, soft::Mask16(mask).set)
#define _mm512_mask_blend_epi32(mask, a, b) soft::blendv_epi8(a, b, soft::Mask32(mask).set)
#define _mm512_mask_blend_ps(mask, a, b) soft::as_floats(_mm512_mask_blend_epi32(mask, soft::as_ints(a), soft::as_ints(b)))
#define _mm512_mask_mov_epi16(a, mask, b) _mm512_mask_blend_epi16(mask, a, b)
#define _mm512_mask_mov_epi32(a, mask, b) _mm512_mask_blend_epi32(mask, a, b)
#define _mm512_maskz_mov_epi16(mask, a) _mm512_mask_blend_epi16(mask, __m512i{}, a)
#define _mm512_maskz_mov_epi32(mask, a) _mm512_mask_blend_epi32(mask, __m512i{}, a)
#define _mm512_mask_add_epi32(other, mask, a, b) _mm512_mask_blend_epi32(mask, other, soft::add_epi32(a, b))
#define _mm512_mask_set1_epi32(other, mask, a) _mm512_mask_blend_epi32(mask, other, soft::set1_epi32(a))
#define _mm512_mask_storeu_epi16 soft::mask_storeu<int16_t>
#define _mm512_mask_storeu_epi32 soft::mask_storeu<int>
#define _mm512_mask_storeu_ps(to, mask, a) soft::mask_storeu<int>(to, mask, soft::as_ints(a))
#define _mm512_maskz_loadu_epi16(mask, from) soft::mask_loadu<int16_t>(__m512i{}, mask, from)
#define _mm512_maskz_loadu_ps(mask, from) soft::as_floats(soft::mask_loadu<int>(__m512i{}, mask, from))
#define Sleef_expf16_u10(a) HALVES1(Sleef_expf8_u10, (__m512)(a))

#include "cpu/sgl-kernels/common.h"
#include "cpu/sgl-kernels/vec.h"
