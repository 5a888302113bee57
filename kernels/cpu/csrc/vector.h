// Building blocks over vectors of W lanes, compiled once for each dtype. Values are stored as `Value`,
// which is bf16 or float, and all arithmetic is in fp32.
//
// A *pack* is 32 bits of values: two bf16 or one float. One instruction does the matrix work: it
// multiplies W lanes, each holding a pack, by another pack and adds the products to W floats. So
// one operand of `gemm` is read as it lies in memory (weights, keys), a pack at a time, and only the
// small one is rearranged into lanes.
#pragma once
#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

#include <algorithm>
#include <numeric>
#include <vector>

using std::max;
using std::min;
typedef int64_t i64;
typedef uint16_t Bf16;

#ifdef __AVX512BW__
#include "avx512.h"
#else
#include "avx2.h"
#endif

typedef uint32_t Bits __attribute__((vector_size(4 * W)));
constexpr float LOG2E = 1.4426950408889634f;

// total += a b. Spelt out, because a compiler that is short of registers copies the sums from one to another.
inline void accumulate(Floats& total, Floats a, Floats b) {
  Floats sum = total;  // with `total` itself as the operand, it would stay in memory
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  total = sum;
}

inline i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

// Scratch that is valid until this thread's next call for the same use. Each thread has its own: reading
// another core's cache is slower.
template <class Use = void> inline Floats* own_room(size_t vectors) {
  static thread_local std::vector<Floats> room;
  if (room.size() < vectors) room.resize(vectors);
  return room.data();
}

inline Floats widen(Halves x) { return (Floats)((Bits)extend(x) << 16); }
inline Floats load(const Bf16* p, i64 left = W) { return widen(load_halves(p, left)); }

#ifndef VALUE_IS_BF16
typedef float Value;
constexpr i64 PACK = 1;
inline Floats rounded(Floats x) { return x; }
inline Packs load_packs(const Value* p, i64 left) { return (Packs)load(p, left); }
inline void store_packs(Value* p, Packs x, i64 left) { store(p, (Floats)x, left); }
inline Floats dot_packs(Floats total, Packs a, Packs b) { return (Floats)a * (Floats)b + total; }
inline void accumulate(Floats& total, Packs a, Packs b) { accumulate(total, (Floats)a, (Floats)b); }
// Lane i takes lane i of part(start) and, for bf16, of part(start + 1).
template <class Part> inline Packs pack(Part part, i64 start) { return (Packs)part(start); }

#else
typedef Bf16 Value;
constexpr i64 PACK = 2;
#ifdef __AVX512BF16__
inline Halves narrow(Floats x) { return (Halves)_mm512_cvtneps_pbh(x); }
inline Floats dot_packs(Floats total, Packs a, Packs b) { return _mm512_dpbf16_ps(total, (__m512bh)a, (__m512bh)b); }
#else  // The two instructions spelt out, so that the bf16 build can be tested on any CPU.
inline Halves narrow(Floats x) {
  auto bits = (Bits)x;
  return low_halves((Packs)(x == x ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : bits >> 16 | 0x40));
}
inline Floats dot_packs(Floats total, Packs a, Packs b) {
  auto low = [](Packs x) { return (Floats)((Bits)x << 16); };
  auto high = [](Packs x) { return (Floats)((Bits)x & 0xFFFF0000); };
  return total + high(a) * high(b) + low(a) * low(b);
}
#endif
inline void accumulate(Floats& total, Packs a, Packs b) { total = dot_packs(total, a, b); }
inline Floats rounded(Floats x) { return widen(narrow(x)); }
inline void store(Value* p, Floats x, i64 left = W) { store_halves(p, narrow(x), left); }
template <class Part> inline Packs pack(Part part, i64 start) {
  return extend(narrow(part(start))) | (Packs)rounded(part(start + 1));
}
#endif
constexpr i64 LINE = W * PACK;  // values in a vector of packs

// 2^x to 2e-7: the Taylor series of the fraction, scaled by the whole part. NaN stays NaN.
inline Floats exp2(Floats x) {
  x = clamp(x, -127, 128);
  Floats whole = nearest_whole(x), t = (x - whole) * (1 / LOG2E);
  Floats series = 1 + t * (1 + t * (1 / 2.f + t * (1 / 6.f + t * (1 / 24.f + t * (1 / 120.f + t * (1 / 720.f))))));
  return times_power_of_two(series, whole);
}

template <class T> inline float largest(const T* row, i64 count) {
  Floats tops = splat(-INFINITY);
  for (i64 i = 0; i < count; i += W) tops = max_where(first(count - i), tops, load(row + i, count - i));
  return highest(tops);
}

// The sums of up to 3 x GROUP vectors, which is as many as the registers hold, in that order in `out`.
constexpr int GROUP = W / 2;
template <int N> __attribute__((always_inline)) inline void sum_tile(Floats (&x)[N][GROUP], Floats (&out)[2]) {
#pragma GCC unroll 2
  for (int n = 0; n < N; n += 2) {
    Floats two[W];
#pragma GCC unroll 8
    for (int j = 0; j < GROUP; j++) two[j] = x[n][j], two[GROUP + j] = x[min(n + 1, N - 1)][j];
    out[n / 2] = sum_each(two);
  }
}

// row(i)[0 .. width) for i < count  ->  out[width / PACK][vectors], row i in lane i. Spare lanes are zero.
template <class Row>
inline void rows_to_lanes(Row row, i64 count, i64 width, Packs* out, i64 vectors) {
  for (i64 v = 0; v < vectors; v++)
    for (i64 at = 0; at < width; at += LINE) {
      Packs block[W];
      for (int i = 0; i < W; i++) block[i] = v * W + i < count ? load_packs(row(v * W + i) + at, width - at) : Packs{};
      transpose(block);
      for (int i = 0; i < W && at + PACK * i < width; i++) out[(at / PACK + i) * vectors + v] = block[i];
    }
}

// The way back: in[width][vectors] -> row(i)[0 .. width), which are Values or floats.
template <class Row>
inline void lanes_to_rows(const Floats* in, i64 vectors, i64 width, Row row, i64 count) {
  constexpr bool FLOATS = sizeof(*row(0)) == sizeof(float);
  for (i64 v = 0; v * W < count; v++)
    for (i64 at = 0; at < width; at += FLOATS ? W : LINE) {
      auto column = [&](i64 i) { return at + i < width ? in[(at + i) * vectors + v] : Floats{}; };
      Packs block[W];
      for (int i = 0; i < W; i++) block[i] = FLOATS ? (Packs)column(i) : pack(column, PACK * i);
      transpose(block);
      for (int i = 0; i < W && v * W + i < count; i++)
        if constexpr (FLOATS) store(row(v * W + i) + at, (Floats)block[i], width - at);
        else store_packs(row(v * W + i) + at, block[i], width - at);
    }
}

// Asks the cache for the next `bytes` after each 8 packs of a tile. Many short rows at once defeat the
// hardware's own prefetcher, and a wait for memory is free only while there are products to do.
struct Prefetch {
  const char* at = nullptr;
  i64 bytes = 0;
  void advance() {
    for (i64 i = 0; i < bytes; i += 64) __builtin_prefetch(at + i, 0, 2);
    at += bytes;
  }
};

#ifdef MATRIX_UNIT
#include "amx.h"

inline i64 whole_tiles(i64 vectors) { return 2 * amx::ROWS; }

// The same `gemm` as the one for vectors, below.
inline void gemm(const Value* a, i64 stride, i64 rows, i64 packs, const Packs* b, Floats* c, i64 vectors, bool add,
                 const void* next = nullptr, i64 row_bytes = 0) {
  const i64 steps = ceil_div(rows, 2 * amx::ROWS) * ceil_div(vectors, 2) * ceil_div(packs, amx::ROWS);
  Prefetch ahead{(const char*)next, next ? ceil_div(rows * row_bytes, steps) : 0};
  amx::multiply(amx::View::of(a, stride, rows, PACK * packs), amx::View::of(b, vectors, packs, vectors),
                amx::View::of(c, vectors, rows, vectors), add, [&] { ahead.advance(); });
}

#else
// Up to R rows by V vectors of `gemm`, held in registers. With a single vector of AVX-512 there would
// be too few independent sums to hide the instruction's latency, so even and odd packs get their own.
template <int V, int R = tile_rows(V)>
inline void tile(const Value* a, i64 stride, i64 rows, i64 packs, const Packs* b, Floats* c, i64 vectors, bool add,
                 Prefetch ahead) {
  constexpr int SPLIT = V == 1 && W == 16 ? 2 : 1;
  Floats total[SPLIT][R][V] = {};
  const Value* row[R];
  for (int r = 0; r < R; r++) row[r] = a + min<i64>(r, rows - 1) * stride;
  auto step = [&](Floats(&into)[R][V], i64 k) {
#pragma GCC unroll 8
    for (int r = 0; r < R; r++) {
      int32_t bits;
      memcpy(&bits, row[r] + PACK * k, 4);
#pragma GCC unroll 3
      for (int v = 0; v < V; v++) accumulate(into[r][v], b[v], splat_pack(bits));
    }
    b += vectors;
  };
  for (; packs >= 8; packs -= 8) {
    ahead.advance();
#pragma GCC unroll 8
    for (int k = 0; k < 8; k++) step(total[k % SPLIT], k);
#pragma GCC unroll 8
    for (int r = 0; r < R; r++) {
      row[r] += 8 * PACK;
      asm("" : "+r"(row[r]));  // keeps a pointer a row: an indexed address would cost each product a second slot
    }
  }
  for (i64 k = 0; k < packs; k++) step(total[0], k);
#pragma GCC unroll 8
  for (int r = 0; r < R; r++)
#pragma GCC unroll 3
    for (int v = 0; v < V; v++) {
      Floats result = SPLIT == 2 ? total[0][r][v] + total[SPLIT - 1][r][v] : total[0][r][v];
      if (r < rows) c[r * vectors + v] = add ? c[r * vectors + v] + result : result;
    }
}

// How many of `left` vectors the next tile takes: never a lone one where that can be helped.
inline i64 tile_vectors(i64 left) { return left == 4 ? 2 : min<i64>(3, left); }

// The fewest rows that are whole tiles for this many vectors.
inline i64 whole_tiles(i64 vectors) {
  return vectors <= 4 || vectors % 3 == 0 ? tile_rows(tile_vectors(vectors)) : std::lcm(tile_rows(2), tile_rows(3));
}

// c[rows][vectors] = (or +=) a[rows][PACK * packs] x b[packs][vectors].
// Meanwhile it fetches `row_bytes` for each row, from `next` on.
inline void gemm(const Value* a, i64 stride, i64 rows, i64 packs, const Packs* b, Floats* c, i64 vectors, bool add,
                 const void* next = nullptr, i64 row_bytes = 0) {
  for (i64 v = 0, take; v < vectors; v += take) {
    take = tile_vectors(vectors - v);
    auto run = take == 3 ? tile<3> : take == 2 ? tile<2> : tile<1>;
    i64 tall = tile_rows(take), bytes = v || !next ? 0 : 8 * tall * row_bytes / packs;
    for (i64 r = 0; r < rows; r += tall)
      run(a + r * stride, stride, rows - r, packs, b + v, c + r * vectors + v, vectors, add,
          {(const char*)next + r * row_bytes, bytes});
  }
}
#endif
