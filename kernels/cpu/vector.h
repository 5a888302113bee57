// AVX-512 building blocks, compiled once for each dtype. Values are stored as `Value`, which is bf16
// or float, and all arithmetic is in fp32.
//
// A *pack* is 32 bits of values: two bf16 or one float. One instruction does the matrix work: it
// multiplies 16 lanes, each holding a pack, by another pack and adds the products to 16 floats. So
// one operand of `gemm` is read as it lies in memory (weights, keys), a pack at a time, and only the
// small one is rearranged into lanes.
#pragma once
#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#include <algorithm>
#include <vector>

using std::max;
using std::min;
typedef int64_t i64;
typedef __m512 Floats;  // 16 floats
typedef __m512i Packs;  // 16 packs
constexpr float LOG2E = 1.4426950408889634f;

inline Floats splat(float x) { return _mm512_set1_ps(x); }
inline float sum(Floats x) { return _mm512_reduce_add_ps(x); }
inline i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

// Loads and stores take the number of values that are left, and touch nothing past them.
inline __mmask16 first16(i64 left) { return left >= 16 ? 0xFFFF : left <= 0 ? 0 : (1u << left) - 1; }
inline Floats load(const float* p, i64 left = 16) { return _mm512_maskz_loadu_ps(first16(left), p); }
inline void store(float* p, Floats x, i64 left = 16) { _mm512_mask_storeu_ps(p, first16(left), x); }

#ifndef VALUE_IS_BF16
typedef float Value;
constexpr i64 PACK = 1;
inline Floats rounded(Floats x) { return x; }
inline Packs load_packs(const Value* p, i64 left) { return (Packs)load(p, left); }
inline void store_packs(Value* p, Packs x, i64 left) { store(p, (Floats)x, left); }
inline Floats dot_packs(Floats total, Packs a, Packs b) { return _mm512_fmadd_ps((Floats)a, (Floats)b, total); }
// Lane i takes lane i of part(first) and, for bf16, of part(first + 1).
template <class Part> inline Packs pack(Part part, i64 first) { return (Packs)part(first); }

#else
typedef uint16_t Value;
constexpr i64 PACK = 2;
#ifdef __AVX512BF16__
inline __m256i narrow(Floats x) { return (__m256i)_mm512_cvtneps_pbh(x); }
inline Floats dot_packs(Floats total, Packs a, Packs b) { return _mm512_dpbf16_ps(total, (__m512bh)a, (__m512bh)b); }
#else  // The two instructions spelt out, so that the bf16 build can be tested on any AVX-512 CPU.
inline __m256i narrow(Floats x) {
  auto bits = (__v16su)x;
  return _mm512_cvtepi32_epi16((Packs)(x == x ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : bits >> 16 | 0x40));
}
inline Floats dot_packs(Floats total, Packs a, Packs b) {
  auto low = [](Packs x) { return (Floats)((__v16su)x << 16); };
  auto high = [](Packs x) { return (Floats)((__v16su)x & 0xFFFF0000); };
  return total + high(a) * high(b) + low(a) * low(b);
}
#endif
inline __mmask32 first32(i64 left) { return left >= 32 ? ~0u : left <= 0 ? 0 : (1u << left) - 1; }
inline Floats widen(__m256i x) { return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(x), 16); }
inline Floats rounded(Floats x) { return widen(narrow(x)); }
inline Floats load(const Value* p, i64 left = 16) { return widen(_mm256_maskz_loadu_epi16(first16(left), p)); }
inline void store(Value* p, Floats x, i64 left = 16) { _mm256_mask_storeu_epi16(p, first16(left), narrow(x)); }
inline Packs load_packs(const Value* p, i64 left) { return _mm512_maskz_loadu_epi16(first32(left), p); }
inline void store_packs(Value* p, Packs x, i64 left) { _mm512_mask_storeu_epi16(p, first32(left), x); }
template <class Part> inline Packs pack(Part part, i64 first) {
  return _mm512_cvtepu16_epi32(narrow(part(first))) | (Packs)rounded(part(first + 1));
}
#endif
constexpr i64 LINE = 16 * PACK;  // values in a vector of packs, and in a cache line

// 2^x to 2e-7: the Taylor series of the fraction, scaled by the whole part. NaN stays NaN.
inline Floats exp2(Floats x) {
  x = _mm512_min_ps(splat(200), _mm512_max_ps(splat(-200), x));
  Floats whole = _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT), t = (x - whole) * (1 / LOG2E);
  Floats series = 1 + t * (1 + t * (1 / 2.f + t * (1 / 6.f + t * (1 / 24.f + t * (1 / 120.f + t * (1 / 720.f))))));
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-120), _CMP_NLT_UQ), series, whole);  // no denormals
}

// 16 x 16 of 32 bits, in four rounds of perfect shuffles.
inline void transpose(Packs (&rows)[16]) {
  const Packs low = _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  const Packs high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
  for (int round = 0; round < 4; round++) {
    Packs next[16];
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
      next[2 * i] = _mm512_permutex2var_epi32(rows[i], low, rows[i + 8]);
      next[2 * i + 1] = _mm512_permutex2var_epi32(rows[i], high, rows[i + 8]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) rows[i] = next[i];
  }
}

// row(i)[0 .. width) for i < count  ->  out[width / PACK][vectors], row i in lane i. Spare lanes are zero.
template <class Row>
inline void rows_to_lanes(Row row, i64 count, i64 width, Packs* out, i64 vectors) {
  for (i64 v = 0; v < vectors; v++)
    for (i64 at = 0; at < width; at += LINE) {
      Packs block[16];
      for (int i = 0; i < 16; i++)
        block[i] = v * 16 + i < count ? load_packs(row(v * 16 + i) + at, width - at) : Packs{};
      transpose(block);
      for (int i = 0; i < 16 && at + PACK * i < width; i++) out[(at / PACK + i) * vectors + v] = block[i];
    }
}

// The way back: in[width][vectors] -> row(i)[0 .. width).
template <class Row>
inline void lanes_to_rows(const Floats* in, i64 vectors, i64 width, Row row, i64 count) {
  for (i64 v = 0; v * 16 < count; v++)
    for (i64 at = 0; at < width; at += LINE) {
      auto column = [&](i64 i) { return at + i < width ? in[(at + i) * vectors + v] : Floats{}; };
      Packs block[16];
      for (int i = 0; i < 16; i++) block[i] = pack(column, PACK * i);
      transpose(block);
      for (int i = 0; i < 16 && v * 16 + i < count; i++) store_packs(row(v * 16 + i) + at, block[i], width - at);
    }
}

// Up to 8 rows by V vectors of `gemm`, held in registers. With a single vector there would be too
// few independent sums to hide the instruction's latency, so even and odd packs get their own.
template <int V, bool STREAM>
inline void tile(const Value* a, i64 stride, i64 rows, i64 packs, const Packs* b, Floats* c, i64 vectors, bool add) {
  constexpr int SPLIT = V == 1 ? 2 : 1;
  Floats total[SPLIT][8][V] = {};
  const Value* row[8];
  for (int r = 0; r < 8; r++) row[r] = a + min<i64>(r, rows - 1) * stride;
  auto step = [&](Floats(&into)[8][V], i64 k) {
#pragma GCC unroll 8
    for (int r = 0; r < 8; r++) {
      int32_t bits;
      memcpy(&bits, row[r] + PACK * k, 4);
#pragma GCC unroll 3
      for (int v = 0; v < V; v++) into[r][v] = dot_packs(into[r][v], b[v], _mm512_set1_epi32(bits));
    }
    b += vectors;
  };
  const Value* ahead = a + 16 * stride;
  for (; packs >= 8; packs -= 8) {
#pragma GCC unroll 4
    for (int k = 0; k < 8; k += 2) {
      // Eight short rows at once defeat the hardware's prefetcher, so fetch later tiles in order.
      if (STREAM) __builtin_prefetch(ahead + k / 2 * LINE, 0, 2);
      step(total[0], k);
      step(total[SPLIT - 1], k + 1);
    }
    ahead += 4 * LINE;
#pragma GCC unroll 8
    for (int r = 0; r < 8; r++) {
      row[r] += 8 * PACK;
      asm("" : "+r"(row[r]));  // keeps eight pointers: an indexed address would cost each product a second slot
    }
  }
  for (i64 k = 0; k < packs; k++) step(total[0], k);
#pragma GCC unroll 8
  for (int r = 0; r < 8; r++)
#pragma GCC unroll 3
    for (int v = 0; v < V; v++) {
      Floats result = SPLIT == 2 ? total[0][r][v] + total[SPLIT - 1][r][v] : total[0][r][v];
      if (r < rows) c[r * vectors + v] = add ? c[r * vectors + v] + result : result;
    }
}

// c[rows][vectors] = (or +=) a[rows][PACK * packs] x b[packs][vectors]. STREAM: `a` comes from main memory.
template <bool STREAM = false>
inline void gemm(const Value* a, i64 stride, i64 rows, i64 packs, const Packs* b, Floats* c, i64 vectors, bool add) {
  for (i64 r = 0; r < rows; r += 8)
    for (i64 v = 0; v < vectors;) {
      i64 take = vectors - v == 4 ? 2 : min<i64>(3, vectors - v);
      auto run = take == 3 ? tile<3, STREAM> : take == 2 ? tile<2, STREAM> : tile<1, STREAM>;
      run(a + r * stride, stride, rows - r, packs, b + v, c + r * vectors + v, vectors, add);
      v += take;
    }
}
