// Many tokens times a stored weight, with or without adapters. Formulas: stored.py, linear.py and experts.py.
#include "decoding.h"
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

// x[rows][width] as [width][rows], until this thread's next call.
static Left turned(Left x, i64 rows, i64 width) {
  const i64 vectors = ceil_div(rows, LINE);
  Packs* out = (Packs*)own_room<Left>(ceil_div(width, W) * W * vectors);
  for (i64 t = 0; t < rows; t += LINE)
    for (i64 at = 0; at < width; at += W) {
      auto token = [&](i64 i) { return t + i < rows ? load(x.data + (t + i) * x.stride + at, width - at) : Floats{}; };
      Packs block[W];
      for (int i = 0; i < W; i++) block[i] = pack(token, PACK * i);
      transpose(block);
      for (int i = 0; i < W; i++) out[(at + i) * vectors + t / LINE] = block[i];
    }
  return {(Value*)out, vectors * LINE};
}

// out[count][rank] = the transpose of in[rank][vectors]
static void store_turned(const Floats* in, i64 vectors, i64 rank, float* out, i64 count) {
  for (i64 v = 0; v < vectors; v++)
    for (i64 at = 0; at < rank; at += W) {
      Packs block[W];
      for (int i = 0; i < W; i++) block[i] = (Packs)in[min(at + i, rank - 1) * vectors + v];
      transpose(block);
      for (int i = 0; i < W && v * W + i < count; i++) store(out + (v * W + i) * rank + at, (Floats)block[i], rank - at);
    }
}

extern "C" {

// y[rows, out] (+)= x[rows, in] W, where W is [in, out]; or x W^T, where it is [out, in].
void matmul(const Value* x, const Weight* weight, Value* y, i64 rows, i64 in, i64 out, i64 transposed, i64 add) {
  Team team;
#pragma omp parallel
  {
    const Right w{*weight, transposed ? in : out, bool(transposed)};
    const Share own = team.share(out, PIECE);
    team.time(own, [&] { multiply<Value>({x, in}, w, {y, out, bool(add)}, rows, in, own.begin, own.end); });
  }
}

// `matmul` with each expert's own matrix, for its rows of x. An expert without rows is not read.
void grouped_matmul(const Value* x, const Weight* stack, const int32_t* ends, Value* y, i64 experts, i64 in, i64 out,
                    i64 transposed, i64 add, i64 few_rows) {
  for (i64 expert = 0, start = 0; expert < experts; start = ends[expert++]) {
    const i64 rows = ends[expert] - start, first = expert * in * out;
    if (!rows) continue;
    const float* scales = stack->scales ? stack->scales + first / 64 : nullptr;
    const Weight weight{Stored(*stack).from(first), stack->bits, scales, stack->table};
    const Linear linear{weight, nullptr, nullptr, nullptr, in, out, 0, 1, {out, out, out}};
    if (transposed && !add && rows <= few_rows && in % PACK == 0) decode_linear(x + start * in, &linear, y + start * out, rows);
    else matmul(x + start * in, &weight, y + start * out, rows, in, out, transposed, add);
  }
}

// y = x W^T, left in fp32.
void logits(const Value* x, const Weight* weight, float* y, i64 rows, i64 in, i64 out) {
  Team team;
#pragma omp parallel
  {
    const Share own = team.share(out, PIECE);
    team.time(own, [&] { multiply<float>({x, in}, {*weight, in, true}, {y, out}, rows, in, own.begin, own.end); });
  }
}

// narrow = scale x A^T;  y = x W^T + narrow B^T
void adapted_linear(const Value* x, const Weight* weight, const Update* list, i64 count, Value* narrow, Value* y,
                    i64 rows, i64 in, i64 out) {
  const Updates updates{list, count};
  const i64 ranks = updates.ranks();
  Team team;
#pragma omp parallel
  {
    const Share tokens = team.share(rows, TALL), own = team.share(out, PIECE);
    for (const Update& u : updates) {
      const Result<Value> scaled{narrow + tokens.begin * ranks + u.first, ranks, false, float(u.scale)};
      multiply({x + tokens.begin * in, in}, {u.a, in, true}, scaled, tokens.end - tokens.begin, in, 0, u.rank);
    }
#pragma omp barrier
    auto add_updates = [&](i64 first, i64 columns, float* sums) {
      for (const Update& u : updates)
        if (i64 from = max(first, u.begin), to = min(first + columns, u.end); from < to)
          sum_panel({narrow + u.first, ranks}, {u.b, u.rank, true}, rows, u.rank, from - u.begin, to - from,
                    sums + from - first, true, to < u.end);
    };
    const Right w{*weight, in, true};
    team.time(own, [&] { multiply<Value>({x, in}, w, {y, out}, rows, in, own.begin, own.end, add_updates); });
  }
}

// d_narrow = scale dy B;  dB = dy^T narrow;  dA = d_narrow^T x;  dx = dy W + d_narrow A, unless dx is null
void adapted_linear_backward(const Value* dy, const Value* x, const Weight* weight, const Update* list, i64 count,
                             const Value* narrow, Value* d_narrow, Value* dx, i64 rows, i64 in, i64 out) {
  const Updates updates{list, count};
  const i64 ranks = updates.ranks();
  Team team;
#pragma omp parallel
  {
    const Share tokens = team.share(rows, TALL), own = team.share(in, PIECE);
    for (const Update& u : updates) {
      const Result<Value> scaled{d_narrow + tokens.begin * ranks + u.first, ranks, false, float(u.scale)};
      multiply({dy + tokens.begin * out + u.begin, out}, {u.b, u.rank, false}, scaled, tokens.end - tokens.begin,
               u.end - u.begin, 0, u.rank);
      const Share columns = team.share(u.end - u.begin, PIECE);
      const i64 width = columns.end - columns.begin, vectors = ceil_div(width, W);
      if (!u.db || !width) continue;
      Floats* db = own_room(u.rank * vectors);  // dB^T, so that dy is read by row
      multiply<float>(turned({narrow + u.first, ranks}, rows, u.rank), {dy + u.begin + columns.begin, out, false},
                      {(float*)db, vectors * W}, u.rank, rows, 0, width);
      store_turned(db, vectors, u.rank, u.db + columns.begin * u.rank, width);
    }
#pragma omp barrier
    for (const Update& u : updates)
      if (u.da)
        multiply<float>(turned({d_narrow + u.first, ranks}, rows, u.rank), {x, in, false}, {u.da, in}, u.rank, rows,
                        own.begin, own.end);
    auto add_updates = [&](i64 first, i64 columns, float* sums) {
      for (const Update& u : updates)
        sum_panel({d_narrow + u.first, ranks}, {u.a, in, false}, rows, u.rank, first, columns, sums, true, true);
    };
    const Right w{*weight, in, false};
    if (dx) team.time(own, [&] { multiply<Value>({dy, out}, w, {dx, in}, rows, out, own.begin, own.end, add_updates); });
  }
}
}
