// Expanding a stored weight, and a decoding step's linear layers. Formulas: stored.py and linear.py.
#include "stored.h"

namespace {

// c[count][vectors] = rows n onwards of `matrix` x lanes. They are expanded a tile at a time, within the cache.
void multiply(const Stored& matrix, i64 n, i64 count, i64 in, const Packs* lanes, Floats* c, i64 vectors) {
  i64 tall = whole_tiles(vectors);
  Packs room[matrix.plain() ? 1 : ceil_div(tall * in, LINE)];
  for (i64 r = 0; r < count; r += tall) {
    i64 at = (n + r) * in, rows = min(tall, count - r);
    if (!matrix.plain()) matrix.expand(at, rows * in, (Value*)room);
    gemm(matrix.plain() ? (const Value*)matrix.from(at) : (Value*)room, in, rows, in / PACK, lanes, c + r * vectors,
         vectors, false, matrix.from(at + max<i64>(2 * tall * in, 4096)), in * matrix.bits / 8);
  }
}

}  // namespace

extern "C" {

void expand(Value* out, const void* data, i64 bits, const float* scales, const float* table, i64 count) {
  const Stored weight(data, bits, scales, table);
#pragma omp parallel for schedule(static)
  for (i64 at = 0; at < count; at += 16384) weight.expand(at, min<i64>(16384, count - at), out + at);
}

// y[rows, out] = x W^T + (x A^T) B^T + bias. The batch lies in the lanes; `in` and `rank` are whole packs.
void decode_linear(const Value* x, const void* data, i64 bits, const float* scales, const float* table,
                   const Value* bias, const Value* a, const Value* b, Value* y, i64 rows, i64 in, i64 out, i64 rank) {
  i64 vectors = ceil_div(rows, W), tall = whole_tiles(vectors);
  const Stored weight(data, bits, scales, table);
  static thread_local std::vector<Floats> shared;
  shared.resize(max<size_t>(shared.size(), rank / PACK * vectors));
  Packs* narrow_lanes = (Packs*)shared.data();
#pragma omp parallel
  {
    static thread_local std::vector<Floats> own;  // a copy a thread: reading another core's cache is slower
    own.resize(max<size_t>(own.size(), in / PACK * vectors));
    Packs* lanes = (Packs*)own.data();
    rows_to_lanes([&](i64 r) { return x + r * in; }, rows, in, lanes, vectors);
    Floats block[STRIP * vectors];
    if (rank) {
#pragma omp for schedule(static)
      for (i64 n = 0; n < rank; n += tall) {
        i64 count = min(tall, rank - n);
        gemm(a + n * in, in, count, in / PACK, lanes, block, vectors, false, a + (n + tall) * in, in * sizeof(Value));
        for (i64 i = 0; i < count; i += PACK)
          for (i64 v = 0; v < vectors; v++)
            narrow_lanes[(n + i) / PACK * vectors + v] = pack([&](i64 j) { return block[j * vectors + v]; }, i);
      }
    }
#pragma omp for schedule(static) nowait
    for (i64 n = 0; n < out; n += STRIP) {
      i64 count = min(STRIP, out - n);
      multiply(weight, n, count, in, lanes, block, vectors);
      if (rank)
        gemm(b + n * rank, rank, count, rank / PACK, narrow_lanes, block, vectors, true, b + (n + STRIP) * rank,
             rank * sizeof(Value));
      for (i64 i = 0; bias && i < count * vectors; i++) block[i] += load(bias + n + i / vectors, 1)[0];
      lanes_to_rows(block, vectors, count, [&](i64 r) { return y + r * out + n; }, rows);
    }
  }
}
}
