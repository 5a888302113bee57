// Expanding a stored weight, and a decoding step's linear layers. Formulas: stored.py and linear.py.
#include "decoding.h"
#include "dots.h"
#include "team.h"

namespace {

// c[count][vectors] = rows n onwards of `matrix` x lanes. They are expanded a tile at a time, within the cache.
void multiply(const Stored& matrix, i64 n, i64 count, i64 in, const Packs* lanes, Floats* c, i64 vectors) {
  i64 tall = whole_tiles(vectors);
  Floats* room = matrix.plain() ? nullptr : own_room<Stored>(ceil_div(tall * in, LINE));
  for (i64 r = 0; r < count; r += tall) {
    i64 at = (n + r) * in, rows = min(tall, count - r);
    if (!matrix.plain()) matrix.expand(at, rows * in, (Value*)room);
    gemm(matrix.plain() ? (const Value*)matrix.from(at) : (Value*)room, in, rows, in / PACK, lanes, c + r * vectors,
         vectors, false, matrix.from(at + max<i64>(2 * tall * in, 4096)), in * matrix.bits / 8);
  }
}

// The batch lies in the lanes; `in` and `rank` are whole packs.
template <class T> void with_rows_in_lanes(const Value* x, const Linear& linear, T* y, i64 rows) {
  const i64 in = linear.in, out = linear.out, rank = linear.rank, ranks = linear.parts * rank;
  const i64 vectors = ceil_div(rows, W), tall = whole_tiles(vectors);
  const Stored weight(linear.weight);
  Packs* narrow = (Packs*)own_room<Linear>(ranks / PACK * vectors);
  Team team;
#pragma omp parallel
  {
    Packs* lanes = (Packs*)own_room(in / PACK * vectors);
    rows_to_lanes([&](i64 r) { return x + r * in; }, rows, in, lanes, vectors);
    Floats block[STRIP * vectors];
    if (ranks) {
#pragma omp for schedule(static)
      for (i64 n = 0; n < ranks; n += tall) {
        i64 count = min(tall, ranks - n);
        const Value* a = linear.a + n * in;
        gemm(a, in, count, in / PACK, lanes, block, vectors, false, a + tall * in, in * sizeof(Value));
        for (i64 i = 0; i < count; i += PACK)
          for (i64 v = 0; v < vectors; v++)
            narrow[(n + i) / PACK * vectors + v] = pack([&](i64 j) { return block[j * vectors + v]; }, i);
      }
    }
    const Share own = team.share(out, tall);
    team.time(own, [&] {
      for (i64 n = own.begin; n < own.end; n += STRIP) {
        i64 count = min(STRIP, own.end - n);
        multiply(weight, n, count, in, lanes, block, vectors);
        for (i64 at = n, end; ranks && at < n + count; at = end) {
          i64 part = linear.part_of(at);
          const Value* b = linear.b + at * rank;
          end = min(n + count, linear.ends[part]);
          gemm(b, rank, end - at, rank / PACK, narrow + part * rank / PACK * vectors, block + (at - n) * vectors, vectors,
               true, b + STRIP * rank, rank * sizeof(Value));
        }
        for (i64 i = 0; linear.bias && i < count * vectors; i++) block[i] += load(linear.bias + n + i / vectors, 1)[0];
        lanes_to_rows(block, vectors, count, [&](i64 r) { return y + r * out + n; }, rows);
      }
    });
  }
}

template <class T> void for_few_rows(const Value* x, const Linear* linear, T* y, i64 rows) {
  constexpr i64 MOST_ROWS = 192;  // more would not stay in the cache
#ifndef MATRIX_UNIT  // which is as fast for one row as for a vector of them
  if (rows && dots::suit(*linear, rows)) return dots::decode_linear(x, *linear, y, rows);
#endif
  for (i64 r = 0; r < rows; r += MOST_ROWS)
    with_rows_in_lanes(x + r * linear->in, *linear, y + r * linear->out, min(MOST_ROWS, rows - r));
}

}  // namespace

extern "C" {

void expand(Value* out, const Weight* given, i64 count) {
  const Stored weight(*given);
#pragma omp parallel for schedule(static)
  for (i64 at = 0; at < count; at += 16384) weight.expand(at, min<i64>(16384, count - at), out + at);
}

void decode_linear(const Value* x, const Linear* linear, Value* y, i64 rows) { for_few_rows(x, linear, y, rows); }

void decode_logits(const Value* x, const Linear* linear, float* y, i64 rows) { for_few_rows(x, linear, y, rows); }
}
