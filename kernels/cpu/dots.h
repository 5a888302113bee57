// A few rows times a stored weight's transpose, in fp32, as dot products.
//
// The lanes lie along the input. A weight goes from memory to a register and is expanded there, so
// reading overlaps the arithmetic, and fewer rows cost less. A thread reads from three distant places
// at once, which gets more out of memory than one place does.
#pragma once
#include "decoding.h"
#include "team.h"

namespace dots {

constexpr int STREAMS = 3;                 // a tile: one row of the weight from each stream, by a group of x's rows
constexpr i64 SPAN = 2 * W;                // inputs in a step; `in` is whole spans
constexpr i64 DEPTH = 768, RUN = 4;        // a group's inputs stay in the first cache for a run of tiles
typedef float Sums __attribute__((vector_size(4 * GROUP), may_alias));

// x[rows][width] -> out[group][span][half][GROUP], with the halves of `Stored::half`. Spare rows repeat the last.
template <int BITS> void arrange(const float* x, i64 stride, i64 rows, i64 width, Floats* out) {
  for (i64 first_row = 0; first_row < rows; first_row += GROUP)
    for (i64 k = 0; k < width; k += SPAN, out += 2 * GROUP)
#pragma GCC unroll 8
      for (i64 j = 0; j < GROUP; j++) {
        const float* from = x + min(first_row + j, rows - 1) * stride + k;
        Floats a = load(from, width - k), b = load(from + W, width - k - W);
        out[j] = BITS == 32 ? a : every_other(a, b, 0), out[GROUP + j] = BITS == 32 ? b : every_other(a, b, 1);
      }
}

// y[rows][out] = x weight^T + narrow b^T + bias, where x and narrow are arranged
struct Product {
  const Floats* x;
  Stored weight;
  float* y;
  i64 rows, in, out;
  const Floats* narrow = nullptr;
  const float *b = nullptr, *bias = nullptr;
  i64 rank = 0;
};

struct Tile {
  i64 columns[STREAMS], group, start, depth;
  i64 ahead, pace;  // bytes from a stream's row to what is to be fetched, and how they grow with each step
};

template <int BITS, int ROWS>
__attribute__((noinline)) void run(const Product& p, const Tile& tile, Sums* sums, i64 stream_stride) {
  Floats total[STREAMS][GROUP] = {};
  auto add = [&](const Floats* x, auto weight) __attribute__((always_inline)) {
    const Floats weights[STREAMS] = {weight(0), weight(1), weight(2)};
#pragma GCC unroll 8
    for (int j = 0; j < ROWS; j++)
#pragma GCC unroll 3
      for (int s = 0; s < STREAMS; s++) accumulate(total[s][j], weights[s], x[j]);
  };

  const Stored weight = p.weight;  // stays in registers
  const size_t at[STREAMS] = {size_t(tile.columns[0] * p.in), size_t(tile.columns[1] * p.in), size_t(tile.columns[2] * p.in)};
  for (int s = 0; s < STREAMS; s++) {
    if (BITS == 4) __builtin_prefetch(weight.scales + (at[s] + 2 * RUN * p.in + tile.start) / 64);
    for (i64 k = 0; tile.group + tile.start == 0 && k < p.rank; k += 16)
      __builtin_prefetch(p.b + (tile.columns[s] + RUN) * p.rank + k, 0, 2);
  }
  const Floats* x = p.x + (tile.group * p.in + tile.start) / W * GROUP;
  for (i64 k = tile.start, end = k + tile.depth, ahead = tile.ahead, pace = tile.pace; k < end; k += SPAN, ahead += pace)
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++, x += GROUP)
      add(x, [&](int s) {
        if (half == 0 || SPAN * BITS / 8 > 64) __builtin_prefetch(weight.data + at[s] * BITS / 8 + ahead + 64 * half, 0, 2);
        return weight.half<BITS>(at[s] + k, half);
      });

  x = p.narrow + tile.group * ceil_div(p.rank, SPAN) * 2 * GROUP;
  for (i64 k = 0; tile.start == 0 && k < p.rank; k += W, x += GROUP)
    add(x, [&](int s) { return load(p.b + tile.columns[s] * p.rank + k, p.rank - k); });

  Floats results[2];
  sum_tile(total, results);
#pragma GCC unroll 3
  for (int s = 0; s < STREAMS; s++, sums += stream_stride) *sums = ((Sums*)results)[s] + (tile.start ? *sums : Sums{});
}

// These columns of y.
template <int BITS> void multiply(const Product p, Share own) {
  const i64 each = ceil_div(own.end - own.begin, STREAMS), groups = ceil_div(p.rows, GROUP), vectors = ceil_div(p.rows, W);
  const i64 step = ceil_div(p.in / SPAN, ceil_div(p.in, DEPTH)) * SPAN, row_bytes = p.in * BITS / 8;
  Tile tile{.pace = ceil_div(SPAN * BITS / 8, groups)};
  for (i64 n = 0; n < each; n += W) {
    const i64 count = min(W, each - n);
    Floats block[STREAMS][W * vectors];  // [column][row]; spare rows are never stored
    for (i64 begin = 0; begin < count; begin += RUN) {
      if (i64 s = begin / RUN; s < STREAMS)  // where the results will go
        for (i64 r = 0; r < p.rows; r++) __builtin_prefetch(p.y + r * p.out + own.begin + s * each + n + W - 1, 1);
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
      for (i64 i = 0; p.bias && i < width * vectors; i++) block[s][i] += p.bias[column + i / vectors];
      lanes_to_rows(block[s], vectors, width, [&](i64 r) { return p.y + r * p.out + column; }, p.rows);
    }
  }
}

// Beyond this many rows, linear.cpp's kernel is the faster: it expands a weight once and sums across no lanes.
inline bool suit(const Linear& linear, i64 rows) {
  return linear.in % SPAN == 0 && rows <= (linear.weight.bits == 4 ? MOST_NF4_DOT_ROWS : MOST_DOT_ROWS);
}

inline void decode_linear(const float* x, const Linear& linear, float* y, i64 rows) {
  const i64 in = linear.in, rank = linear.rank, ranks = linear.parts * rank, bits = linear.weight.bits;
  const i64 padded = ceil_div(rows, GROUP) * GROUP;
  alignas(64) float narrow[rows * ranks + 1];
  Team team;
#pragma omp parallel
  {
    Floats *arranged = own_room(padded * (in + rank + SPAN) / W), *arranged_narrow = arranged + padded * in / W;
    const Share own = team.share(linear.out, RUN);
    if (ranks) {
      arrange<32>(x, in, rows, in, arranged);
      multiply<32>({arranged, linear.a, narrow, rows, in, ranks}, team.share(ranks, 1));
    }
    (bits == 32 ? arrange<32> : arrange<16>)(x, in, rows, in, arranged);
    if (ranks) {
#pragma omp barrier
    }
    const Product product{arranged, linear.weight, y, rows, in, linear.out, arranged_narrow, linear.b, linear.bias, rank};
    team.time(own, [&] {
      for (i64 at = own.begin, end; at < own.end; at = end) {
        end = min(own.end, linear.ends[linear.part_of(at)]);
        arrange<32>(narrow + linear.part_of(at) * rank, ranks, rows, rank, arranged_narrow);
        (bits == 4 ? multiply<4> : bits == 16 ? multiply<16> : multiply<32>)(product, {at, end});
      }
    });
  }
}

}  // namespace dots
