// A few rows times a stored weight's transpose, as dot products.
//
// The lanes lie along the input. A weight goes from memory to a register and is expanded there, so
// reading overlaps the arithmetic, and fewer rows cost less. A thread reads from three distant places
// at once, which gets more out of memory than one place does.
#pragma once
#include "decoding.h"
#include "team.h"

namespace dots {

constexpr int STREAMS = 3;                 // a tile: one row of the weight from each stream, by a group of x's rows
constexpr i64 SPAN = 2 * LINE;             // inputs in a step; `in` is whole spans
constexpr i64 DEPTH = 768 * PACK, RUN = 4; // a group's inputs stay in the first cache for a run of tiles
constexpr int PLAIN = 8 * sizeof(Value);   // bits
typedef float Sums __attribute__((vector_size(4 * GROUP), may_alias));

// x[rows][width] -> out[group][span][half][GROUP], with the halves of `Stored::half`. Spare rows repeat the last.
template <int BITS> void arrange(const Value* x, i64 stride, i64 rows, i64 width, Packs* out) {
  for (i64 first_row = 0; first_row < rows; first_row += GROUP)
    for (i64 k = 0; k < width; k += SPAN, out += 2 * GROUP)
#pragma GCC unroll 8
      for (i64 j = 0; j < GROUP; j++) {
        const Value* from = x + min(first_row + j, rows - 1) * stride + k;
        const Packs halves[2] = {load_packs(from, width - k), load_packs(from + LINE, width - k - LINE)};
        for (int h = 0; h < 2; h++)
          out[h * GROUP + j] = BITS == PLAIN || PACK == 2 ? halves[h] : (Packs)every_other((Floats)halves[0], (Floats)halves[1], h);
      }
}

// y[rows][out] = x weight^T + narrow b^T + bias, where x and narrow are arranged
struct Product {
  const Packs* x;
  Stored weight;
  i64 rows, in, out;
  const Packs* narrow = nullptr;
  const Value *b = nullptr, *bias = nullptr;
  i64 rank = 0;
};

struct Tile {
  i64 columns[STREAMS], group, start, depth;
  i64 ahead, pace;  // bytes from a stream's row to what is to be fetched, and how they grow with each step
};

template <int BITS, int ROWS>
__attribute__((noinline)) void run(const Product& p, const Tile& tile, Sums* sums, i64 stream_stride) {
  Floats total[STREAMS][GROUP] = {};
  auto add = [&](const Packs* x, auto weight) __attribute__((always_inline)) {
    const Packs weights[STREAMS] = {weight(0), weight(1), weight(2)};
#pragma GCC unroll 8
    for (int j = 0; j < ROWS; j++)
#pragma GCC unroll 3
      for (int s = 0; s < STREAMS; s++) accumulate(total[s][j], weights[s], x[j]);
  };

  const Stored weight = p.weight;  // stays in registers
  const size_t at[STREAMS] = {size_t(tile.columns[0] * p.in), size_t(tile.columns[1] * p.in), size_t(tile.columns[2] * p.in)};
  for (int s = 0; s < STREAMS; s++) {
    if (BITS == 4) __builtin_prefetch(weight.scales + (at[s] + 2 * RUN * p.in + tile.start) / 64);
    for (i64 k = 0; tile.group + tile.start == 0 && k < p.rank; k += 16 * PACK)
      __builtin_prefetch(p.b + (tile.columns[s] + RUN) * p.rank + k, 0, 2);
  }
  const Packs* x = p.x + (tile.group * p.in + tile.start) / LINE * GROUP;
  for (i64 k = tile.start, end = k + tile.depth, ahead = tile.ahead, pace = tile.pace; k < end; k += SPAN, ahead += pace)
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++, x += GROUP)
      add(x, [&](int s) {
        if (half == 0 || SPAN * BITS / 8 > 64) __builtin_prefetch(weight.data + at[s] * BITS / 8 + ahead + 64 * half, 0, 2);
        return weight.half<BITS>(at[s] + k, half);
      });

  x = p.narrow + tile.group * ceil_div(p.rank, SPAN) * 2 * GROUP;
  for (i64 k = 0; tile.start == 0 && k < p.rank; k += LINE, x += GROUP)
    add(x, [&](int s) { return load_packs(p.b + tile.columns[s] * p.rank + k, p.rank - k); });

  Floats results[2];
  sum_tile(total, results);
#pragma GCC unroll 3
  for (int s = 0; s < STREAMS; s++, sums += stream_stride) *sums = ((Sums*)results)[s] + (tile.start ? *sums : Sums{});
}

// These columns of y.
template <int BITS, class T> void multiply(const Product p, T* y, Share own) {
  const i64 each = ceil_div(own.end - own.begin, STREAMS), groups = ceil_div(p.rows, GROUP), vectors = ceil_div(p.rows, W);
  const i64 step = ceil_div(p.in / SPAN, ceil_div(p.in, DEPTH)) * SPAN, row_bytes = p.in * BITS / 8;
  Tile tile{.pace = ceil_div(SPAN * BITS / 8, groups)};
  for (i64 n = 0; n < each; n += W) {
    const i64 count = min(W, each - n);
    Floats block[STREAMS][W * vectors];  // [column][row]; spare rows are never stored
    for (i64 begin = 0; begin < count; begin += RUN) {
      if (i64 s = begin / RUN; s < STREAMS)  // where the results will go
        for (i64 r = 0; r < p.rows; r++) __builtin_prefetch(y + r * p.out + own.begin + s * each + n + W - 1, 1);
      i64 fetched = 0;  // of the next run's rows: an even share with every step of this one
      for (tile.start = 0; tile.start < p.in; tile.start += step)
        for (tile.group = 0; tile.group < groups; tile.group++)
          for (i64 i = begin; i < min(begin + RUN, count); i++) {
            tile.depth = min(step, p.in - tile.start);
            tile.ahead = (begin + RUN - i) * row_bytes + fetched, fetched += tile.depth / SPAN * tile.pace;
            for (int s = 0; s < STREAMS; s++) tile.columns[s] = min(own.begin + s * each + n + i, own.end - 1);
            Sums* sums = (Sums*)&block[0][i * vectors] + tile.group;
            if (p.rows - tile.group * GROUP > GROUP / 2) run<BITS, GROUP>(p, tile, sums, 2 * W * vectors);
            else run<BITS, GROUP / 2>(p, tile, sums, 2 * W * vectors);
          }
    }
    for (i64 s = 0, column = own.begin + n; s < STREAMS && column < own.end; s++, column += each) {
      i64 width = min(count, own.end - column);
      for (i64 i = 0; p.bias && i < width * vectors; i++) block[s][i] += load(p.bias + column + i / vectors, 1)[0];
      lanes_to_rows(block[s], vectors, width, [&](i64 r) { return y + r * p.out + column; }, p.rows);
    }
  }
}

// Otherwise linear.cpp's kernel is the faster: it expands a weight once and sums across no lanes. In bf16 it
// wins as soon as the rows fill its lanes.
inline bool suit(const Linear& linear, i64 rows) {
  if (linear.in % SPAN || (PACK == 2 && ceil_div(rows, 4) * 4 % W == 0)) return false;
  return rows <= (linear.weight.bits == 4 ? MOST_NF4_DOT_ROWS : MOST_DOT_ROWS) && (PACK == 1 || rows < 2 * W);
}

template <class T> void decode_linear(const Value* x, const Linear& linear, T* y, i64 rows) {
  const i64 in = linear.in, rank = linear.rank, ranks = linear.parts * rank, bits = linear.weight.bits;
  const i64 padded = ceil_div(rows, GROUP) * GROUP;
  Value* narrow = (Value*)own_room<Linear>(ceil_div(rows * ranks, LINE));
  Team team;
#pragma omp parallel
  {
    Packs *arranged = (Packs*)own_room(padded * (in + rank + SPAN) / LINE), *arranged_narrow = arranged + padded * in / LINE;
    const Share own = team.share(linear.out, RUN);
    if (ranks) {
      arrange<PLAIN>(x, in, rows, in, arranged);
      multiply<PLAIN>({arranged, linear.a, rows, in, ranks}, narrow, team.share(ranks, 1));
    }
    if (!ranks || (PACK == 1 && bits != PLAIN)) (bits == PLAIN ? arrange<PLAIN> : arrange<4>)(x, in, rows, in, arranged);
    if (ranks) {
#pragma omp barrier
    }
    const Product product{arranged, linear.weight, rows, in, linear.out, arranged_narrow, linear.b, linear.bias, rank};
    team.time(own, [&] {
      for (i64 at = own.begin, end; at < own.end; at = end) {
        end = min(own.end, linear.ends[linear.part_of(at)]);
        arrange<PLAIN>(narrow + linear.part_of(at) * rank, ranks, rows, rank, arranged_narrow);
        (bits == 4 ? multiply<4, T> : bits == 16 ? multiply<16, T> : multiply<PLAIN, T>)(product, y, {at, end});
      }
    });
  }
}

}  // namespace dots
