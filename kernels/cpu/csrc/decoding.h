// The ops that layers.cpp strings together.
#pragma once
#include "stored.h"

// y = x W^T + (x A^T) B^T + bias. Fused projections are `parts`, each with `rank` rows of A and its own rows of B.
struct Linear {
  Weight weight;
  const Value *bias, *a, *b;
  i64 in, out, rank, parts, ends[3];
  i64 part_of(i64 column) const { return (column >= ends[0]) + (column >= ends[1]); }
};

// A decoding step's rows, each with `width` new tokens. A pool of keys or values is [kv_heads, capacity, size].
struct Step {
  const int32_t* table;  // each row's KV slots
  i64 table_stride, span;
  const i64* lengths;
  i64 rows, width, heads, kv_heads, size, capacity;
};

extern "C" {
void add_rms_norm(const Value* x, const Value* residual, const Value* weight, Value* y, Value* total, i64 rows,
                  i64 width, double eps);
void rope(const Value* x, i64 stride, const float* cos, const float* sin, Value* y, i64 tokens, i64 heads, i64 size);
void swiglu(const Value* gate_up, Value* y, i64 rows, i64 width);
void decode_linear(const Value* x, const Linear* linear, Value* y, i64 rows);
void decode_attention(const Value* q, const Value* k, const Value* v, i64 v_stride, Value* keys, Value* values,
                      Value* out, const Step* step, i64 window);
}
