// One thread's part of a matrix product over many rows, in fp32.
//
// Any matrix product first copies one operand into panels, in the order that its tiles read. Here that
// copy also expands the weight, which therefore never exists whole.
#pragma once
#include "stored.h"

constexpr i64 DEPTH = 768;  // of a panel, at most; it then stays in the second cache
constexpr i64 TALL = 6, WIDE = PANEL_VECTORS * W;  // a tile's rows and columns
constexpr i64 COLUMNS = std::max(WIDE, PIECE);     // of a panel

struct Panel {
  Floats tiles[COLUMNS / WIDE][DEPTH][PANEL_VECTORS];
  Floats& at(i64 k, size_t column) { return tiles[column / WIDE][k][column % WIDE / W]; }
};

struct Left {  // [rows][depth]
  const float* data;
  i64 stride, step = 1;  // from row to row, and along a row
  Left from(i64 row, i64 k) const { return {data + row * stride + k * step, stride, step}; }
};

struct Right {  // [depth][columns], or the transpose of [columns][depth]
  Stored matrix;
  i64 stride;
  bool transposed;
  i64 index(i64 k, i64 column) const { return transposed ? column * stride + k : k * stride + column; }
};

struct Result {
  float* data;
  i64 stride;
  bool add;
  float scale = 1;  // of the product
  Result from(i64 row, i64 column) const { return {data + row * stride + column, stride, add, scale}; }
};

// The cache lines of the next panel, which the tiles of this one ask for one by one.
struct Lines {
  const uint8_t *run = nullptr;
  i64 runs = 0, bytes = 0, stride = 0, at = 0;
  void advance() {
    if (!runs) return;
    __builtin_prefetch(run + at, 0, 2);
    if ((at += 64) >= bytes) at = 0, run += stride, runs--;
  }
};

// y[rows][columns] (+)= x[rows][depth] x b[depth][PANEL_VECTORS], for up to R rows and V vectors
template <int R, int V>
void panel_tile(const Left& x, i64 rows, i64 depth, const Floats* b, const Result& y, i64 columns, Lines& lines) {
  Floats total[R][V] = {};
  const float* row[R];
#pragma GCC unroll 6
  for (int r = 0; r < R; r++) {
    row[r] = x.data + min<i64>(r, rows - 1) * x.stride;
    for (i64 i = 0; i < V * W; i += 16) __builtin_prefetch(y.data + r * y.stride + i, 1);
  }
  i64 at = 0, along = x.step;
  auto step = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 6
    for (int r = 0; r < R; r++)
#pragma GCC unroll 4
      for (int v = 0; v < V; v++) accumulate(total[r][v], b[v], splat(row[r][at]));
    at += along, b += PANEL_VECTORS;
    asm("" : "+r"(at));  // one index for all rows and steps
  };
  for (; depth >= 8; depth -= 8) {
    lines.advance();
#pragma GCC unroll 8
    for (int k = 0; k < 8; k++) step();
  }
  while (depth--) step();
  const Result to = y;
  auto write = [&](i64 rows, i64 columns) __attribute__((always_inline)) {
#pragma GCC unroll 6
    for (int r = 0; r < R; r++)
#pragma GCC unroll 4
      for (int v = 0; v < V; v++) {
        float* place = to.data + r * to.stride + v * W;
        i64 left = r < rows ? columns - v * W : 0;
        Floats sum = to.add ? load(place, left) : Floats{};
        accumulate(sum, total[r][v], splat(to.scale));
        store(place, sum, left);
      }
  };
  rows >= R && columns >= V * W ? write(R, V * W) : write(rows, columns);  // the first needs no masks
}

template <int V> auto tile_for(i64 rows) { return rows > 4 ? panel_tile<6, V> : rows > 2 ? panel_tile<4, V> : panel_tile<2, V>; }

// For x W: the panel's columns are those of W, from index `at` on.
inline void pack_columns(const Stored weight, i64 at, i64 stride, i64 depth, i64 columns, Panel& panel) {
  for (i64 k = 0; k < depth; k++, at += stride) {
    if (weight.scales) __builtin_prefetch(weight.scales + (at + 16 * stride) / 64);
    for (i64 n = 0; n < columns; n += PIECE) {
      __builtin_prefetch(weight.from(at + n + 16 * stride));
      weight.read(at + n, columns - n, [&](int i, Floats x) { panel.at(k, n + i) = x; });
    }
  }
}

// For x W^T: they are its rows.
inline void pack_rows(const Stored weight, i64 at, i64 stride, i64 depth, i64 columns, Panel& panel) {
  for (i64 n = 0; n < ceil_div(columns, PIECE) * PIECE; n += W)
    for (i64 k = 0; k < depth; k += PIECE) {
      Packs blocks[PIECE / W][W];
      for (i64 r = 0; r < W; r++)
        weight.read(at + min(n + r, columns - 1) * stride + k, depth - k, [&](int i, Floats x) { blocks[i / W][r] = (Packs)x; });
      for (i64 i = 0; i < PIECE; i += W) {
        transpose(blocks[i / W]);
        for (i64 j = 0; j < W; j++) panel.at(k + i + j, n) = (Floats)blocks[i / W][j];
      }
    }
}

// Columns [begin, end) of y (+)= x w. then(begin, end) follows each panel that is done, while it is in the cache.
template <class Then = void (*)(i64, i64)>
void multiply(Left x, const Right& w, Result y, i64 rows, i64 depth, i64 begin, i64 end, Then then = [](i64, i64) {}) {
  const i64 step = ceil_div(ceil_div(depth, ceil_div(depth, DEPTH)), PIECE) * PIECE, bits = w.matrix.bits;
  Panel panel;
  for (i64 k = 0; k < depth; k += step, y.add = true)
    for (i64 n = begin; n < end; n += COLUMNS) {
      const i64 deep = min(step, depth - k), columns = min(COLUMNS, end - n);
      (w.transposed ? pack_rows : pack_columns)(w.matrix, w.index(k, n), w.stride, deep, columns, panel);
      Lines next;
      if (n + COLUMNS < end || k + step < depth)
        next = {w.matrix.from(n + COLUMNS < end ? w.index(k, n + COLUMNS) : w.index(k + step, begin)),
                w.transposed ? COLUMNS : deep, (w.transposed ? deep : COLUMNS) * bits / 8, w.stride * bits / 8};
      for (i64 r = 0; r < rows; r += TALL)
        for (i64 i = 0; i < columns; i += WIDE) {
          auto tile = columns - i > WIDE / 2 ? tile_for<PANEL_VECTORS>(rows - r) : tile_for<PANEL_VECTORS / 2>(rows - r);
          tile(x.from(r, k), rows - r, deep, &panel.at(0, i), y.from(r, n + i), columns - i, next);
        }
      if (k + step >= depth) then(n, n + columns);
    }
}
