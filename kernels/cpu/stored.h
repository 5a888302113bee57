// A matrix of `Value`s; or of bf16 under fp32 arithmetic; or of NF4. Formula: stored.py.
#pragma once
#include "vector.h"

constexpr i64 PIECE = 32;  // values that are expanded at once: half a block of NF4

struct Stored {
  const uint8_t* data;
  i64 bits;
  const float* scales;
  Table table;

  Stored(const void* data, i64 bits, const float* scales, const float* table)
      : data((const uint8_t*)data), bits(bits), scales(scales), table(table ? table : NO_TABLE) {}
  static constexpr float NO_TABLE[16] = {};

  bool plain() const { return bits == 8 * sizeof(Value); }
  const uint8_t* from(size_t at) const { return data + at * bits / 8; }

  // put(i, W values from at + i on) over a piece, of which `left` values exist. NF4 has whole pieces.
  template <class Put> __attribute__((always_inline)) void read(size_t at, i64 left, Put put) const {
    if (bits == 4) return table.look_up(data + at / 2, scales[at / 64], put);
#pragma GCC unroll 4
    for (int i = 0; i < PIECE; i += W)
      put(i, bits == 16 ? load((const Bf16*)data + at + i, left - i) : load((const float*)data + at + i, left - i));
  }

  void expand(i64 at, i64 count, Value* __restrict out) const {
    const Stored local = *this;  // which no store can change, so its table stays in registers
    for (; count >= PIECE; count -= PIECE, at += PIECE, out += PIECE)
      local.read(at, PIECE, [&](int i, Floats x) { store(out + i, x); });
    if (count) read(at, count, [&](int i, Floats x) { store(out + i, x, count - i); });
  }
};
