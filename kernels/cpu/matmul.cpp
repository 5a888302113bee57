// Many tokens times a stored weight, with or without adapters, in fp32. Formulas: stored.py and linear.py.
#ifndef VALUE_IS_BF16
#include "panels.h"
#include "team.h"

struct Update {
  const float *a, *b;  // [rank][in] and [end - begin][rank]
  float *da, *db;      // null for a frozen adapter
  i64 rank, begin, end, first;  // its columns of y, and its first of `narrow`
  double scale;
};

struct Updates {
  const Update* list;
  i64 count;
  const Update* begin() const { return list; }
  const Update* end() const { return list + count; }
  i64 ranks() const { return count ? list[count - 1].first + list[count - 1].rank : 0; }
};

extern "C" {

// y[rows, out] (+)= x[rows, in] W, where W is [in, out]; or x W^T, where it is [out, in].
void matmul(const float* x, const Weight* weight, float* y, i64 rows, i64 in, i64 out, i64 transposed, i64 add) {
  Team team;
#pragma omp parallel
  {
    const Right w{*weight, transposed ? in : out, bool(transposed)};
    const Share own = team.share(out, PIECE);
    team.time(own, [&] { multiply({x, in}, w, {y, out, bool(add)}, rows, in, own.begin, own.end); });
  }
}

// narrow = scale x A^T;  y = x W^T + narrow B^T
void adapted_linear(const float* x, const Weight* weight, const Update* list, i64 count, float* narrow, float* y,
                    i64 rows, i64 in, i64 out) {
  const Updates updates{list, count};
  const i64 ranks = updates.ranks();
  Team team;
#pragma omp parallel
  {
    const Share tokens = team.share(rows, TALL), own = team.share(out, PIECE);
    for (const Update& u : updates) {
      const Result scaled{narrow + tokens.begin * ranks + u.first, ranks, false, float(u.scale)};
      multiply({x + tokens.begin * in, in}, {u.a, in, true}, scaled, tokens.end - tokens.begin, in, 0, u.rank);
    }
#pragma omp barrier
    auto add_updates = [&](i64 begin, i64 end) {
      for (const Update& u : updates)
        multiply({narrow + u.first, ranks}, {u.b, u.rank, true}, {y + u.begin, out, true}, rows, u.rank,
                 max(begin, u.begin) - u.begin, min(end, u.end) - u.begin);
    };
    const Right w{*weight, in, true};
    team.time(own, [&] { multiply({x, in}, w, {y, out, false}, rows, in, own.begin, own.end, add_updates); });
  }
}

// d_narrow = scale dy B;  dB = dy^T narrow;  dA = d_narrow^T x;  dx = dy W + d_narrow A, unless dx is null
void adapted_linear_backward(const float* dy, const float* x, const Weight* weight, const Update* list, i64 count,
                             const float* narrow, float* d_narrow, float* dx, i64 rows, i64 in, i64 out) {
  const Updates updates{list, count};
  const i64 ranks = updates.ranks();
  Team team;
#pragma omp parallel
  {
    const Share tokens = team.share(rows, TALL), own = team.share(in, PIECE);
    for (const Update& u : updates) {
      const Result scaled{d_narrow + tokens.begin * ranks + u.first, ranks, false, float(u.scale)};
      multiply({dy + tokens.begin * out + u.begin, out}, {u.b, u.rank, false}, scaled, tokens.end - tokens.begin,
               u.end - u.begin, 0, u.rank);
      if (!u.db) continue;
      const Share columns = team.share(u.end - u.begin, PIECE);
      const i64 width = columns.end - columns.begin, vectors = ceil_div(width, W);
      Floats* turned = own_room(u.rank * vectors);  // dB^T, so that dy is read by row
      multiply({narrow + u.first, 1, ranks}, {dy + u.begin + columns.begin, out, false},
               {(float*)turned, vectors * W, false}, u.rank, rows, 0, width);
      lanes_to_rows(turned, vectors, u.rank, [&](i64 i) { return u.db + (columns.begin + i) * u.rank; }, width);
    }
#pragma omp barrier
    for (const Update& u : updates)
      if (u.da)
        multiply({d_narrow + u.first, 1, ranks}, {x, in, false}, {u.da, in, false}, u.rank, rows, own.begin, own.end);
    auto add_updates = [&](i64 begin, i64 end) {
      for (const Update& u : updates)
        multiply({d_narrow + u.first, ranks}, {u.a, in, false}, {dx, in, true}, rows, u.rank, begin, end);
    };
    const Right w{*weight, in, false};
    if (dx) team.time(own, [&] { multiply({dy, out}, w, {dx, in, false}, rows, out, own.begin, own.end, add_updates); });
  }
}
}
#endif
