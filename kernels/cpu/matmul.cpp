// Many tokens times a stored weight, in fp32. Formula: stored.py.
//
// Any matrix product first copies one operand into panels, in the order that its tiles read. Here that
// copy also expands the weight, which therefore never exists whole.
#include "stored.h"

#ifndef VALUE_IS_BF16
namespace {

constexpr i64 DEPTH = 768;                   // of a panel, at most; it then stays in the second cache
constexpr i64 R = tile_rows(2), WIDE = 2 * W;  // a tile's rows and columns
typedef Floats Panel[PIECE / WIDE][DEPTH][2];

// y[rows][columns] (+)= x[rows][depth] x b[depth][2]
void panel_tile(const float* x, i64 x_stride, i64 rows, i64 depth, const Floats* b, float* y, i64 y_stride,
                i64 columns, bool add) {
  Floats total[R][2] = {};
  const float* row[R];
  for (int r = 0; r < R; r++) {
    row[r] = x + min<i64>(r, rows - 1) * x_stride;
    __builtin_prefetch(y + r * y_stride, 1);
  }
#pragma GCC unroll 4
  for (i64 k = 0; k < depth; k++, b += 2)
#pragma GCC unroll 8
    for (int r = 0; r < R; r++) {
      Floats value = splat(row[r][k]);
      total[r][0] = multiply_add(b[0], value, total[r][0]), total[r][1] = multiply_add(b[1], value, total[r][1]);
    }
#pragma GCC unroll 8
  for (int r = 0; r < R; r++)
#pragma GCC unroll 2
    for (int v = 0; v < 2; v++) {
      float* to = y + r * y_stride + v * W;
      if (r < rows) store(to, add ? load(to, columns - v * W) + total[r][v] : total[r][v], columns - v * W);
    }
}

// For x W: the panel's columns are those of W, from index `at` on.
void pack_columns(const Stored weight, i64 at, i64 stride, i64 depth, i64 columns, Panel& panel) {
  for (i64 k = 0; k < depth; k++, at += stride) {
    __builtin_prefetch(weight.from(at + 16 * stride));
    if (weight.scales) __builtin_prefetch(weight.scales + (at + 16 * stride) / 64);
    weight.read(at, columns, [&](int i, Floats x) { panel[i / WIDE][k][i / W % 2] = x; });
  }
}

// For x W^T: they are its rows.
void pack_rows(const Stored weight, i64 at, i64 stride, i64 depth, i64 columns, Panel& panel) {
  for (i64 n = 0; n < PIECE; n += W)
    for (i64 k = 0; k < depth; k += PIECE) {
      Packs blocks[PIECE / W][W];
      for (i64 r = 0; r < W; r++) {
        i64 from = at + min(n + r, columns - 1) * stride + k;
        __builtin_prefetch(weight.from(from + 2 * W * stride), 0, 2);
        weight.read(from, depth - k, [&](int i, Floats x) { blocks[i / W][r] = (Packs)x; });
      }
      for (i64 i = 0; i < PIECE; i += W) {
        transpose(blocks[i / W]);
        for (i64 j = 0; j < W; j++) panel[n / WIDE][k + i + j][n / W % 2] = (Floats)blocks[i / W][j];
      }
    }
}

}  // namespace
#endif

// y[rows, out] (+)= x[rows, in] W, where W is [in, out]; or x W^T, where it is [out, in].
extern "C" void matmul(const float* x, const void* data, i64 bits, const float* scales, const float* table, float* y,
                       i64 rows, i64 in, i64 out, i64 transposed, i64 add) {
#ifndef VALUE_IS_BF16
  const Stored weight(data, bits, scales, table);
  const i64 step = ceil_div(ceil_div(in, ceil_div(in, DEPTH)), PIECE) * PIECE;
#pragma omp parallel
  {
    Panel panel;
    for (i64 k = 0; k < in; k += step)
#pragma omp for schedule(static) nowait  // a thread gets the same columns every time
      for (i64 n = 0; n < out; n += PIECE) {
        i64 depth = min(step, in - k), columns = min(PIECE, out - n);
        if (transposed) pack_rows(weight, n * in + k, in, depth, columns, panel);
        else pack_columns(weight, k * out + n, out, depth, columns, panel);
        for (i64 r = 0; r < rows; r += R)
          for (i64 i = 0; i < columns; i += WIDE)
            panel_tile(x + r * in + k, in, rows - r, depth, panel[i / WIDE][0], y + r * out + n + i, out, columns - i,
                       add || k);
      }
  }
#endif
}
