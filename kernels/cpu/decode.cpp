// One decoding step's attention. Formula: decode_attention.py.
#include "vector.h"

// One head's attention over two runs of keys. With SIZE known at compile time (0 is any size), the
// loops over a head unroll and their masks fold away, which is several times faster.
struct Run { const Value *keys, *values; i64 count; };

template <int SIZE>
static void attend(const Value* q, const Run (&runs)[2], i64 any_size, float* scores, Value* out) {
  const i64 size = SIZE ? SIZE : any_size, count = runs[0].count + runs[1].count;
  float* next = scores;
  for (const Run& run : runs) {
    auto score = [&](i64 start, auto key) {
      Floats dots[W] = {};
#pragma GCC unroll 16
      for (i64 d = 0; d < size; d += LINE) {
        Packs query = load_packs(q + d, size - d);
#pragma GCC unroll 16
        for (int i = 0; i < W; i++) dots[i] = dot_packs(dots[i], query, load_packs(key(i) + d, size - d));
      }
      store(next + start, sum_each(dots), run.count - start);
    };
    i64 j = 0;
    for (; j + W <= run.count; j += W) score(j, [at = run.keys + j * size, size](int i) { return at + i * size; });
    if (j < run.count) score(j, [&](int i) { return run.keys + min(j + i, run.count - 1) * size; });
    next += run.count;
  }

  Floats tops = splat(-INFINITY), mass = {};
  for (i64 j = 0; j < count; j += W) tops = max_where(first(count - j), tops, load(scores + j, count - j));
  float top = highest(tops), scale = LOG2E / sqrtf(size);
  for (i64 j = 0; j < count; j += W) {
    Floats weight = keep(first(count - j), exp2((load(scores + j, count - j) - top) * scale));
    store(scores + j, weight, count - j);
    mass += weight;
  }

  for (i64 d = 0; d < size; d += 4 * W) {
    const i64 left = SIZE ? 4 * W : size - d;
    const float* weight = scores;
    Floats even[4] = {}, odd[4] = {};  // two chains hide the latency of a sum
    for (const Run& run : runs) {
      const Value* value = run.values + d;
      auto add = [&](Floats(&chain)[4]) {
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) chain[i] += *weight * load(value + W * i, left - W * i);
        weight++, value += size;
      };
      for (i64 j = 0; j < run.count / 2; j++) add(even), add(odd);
      if (run.count % 2) add(even);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) store(out + d + W * i, (even[i] + odd[i]) / sum(mass), left - W * i);
  }
}

extern "C" {

void decode_attention(const Value* q, const Value* k, const Value* v, i64 v_stride, const Value* prompt_keys,
                      const Value* prompt_values, Value* keys, Value* values, const i64* slot, const i64* prompt_length,
                      const i64* length, Value* out, i64 rows, i64 heads, i64 kv_heads, i64 size, i64 prompt_span,
                      i64 own_span, i64 window) {
  i64 sharing = heads / kv_heads;
  auto attend_head = size == 64 ? attend<64> : size == 128 ? attend<128> : attend<0>;
#pragma omp parallel
  {
    std::vector<float> scores(prompt_span + own_span);
#pragma omp for collapse(2) schedule(static, 1) nowait
    for (i64 h = 0; h < kv_heads; h++)  // outermost, so that a prompt's keys stay cached for its group
      for (i64 r = 0; r < rows; r++) {
        i64 own = (r * kv_heads + h) * own_span * size, shared = (slot[r] * kv_heads + h) * prompt_span * size;
        memcpy(keys + own + length[r] * size, k + (r * kv_heads + h) * size, size * sizeof(Value));
        memcpy(values + own + length[r] * size, v + r * v_stride + h * size, size * sizeof(Value));
        i64 own_count = min(length[r] + 1, window), shared_count = min(prompt_length[r], window - own_count);
        own += (length[r] + 1 - own_count) * size;
        shared += (prompt_length[r] - shared_count) * size;
        Run runs[2] = {{prompt_keys + shared, prompt_values + shared, shared_count}, {keys + own, values + own, own_count}};
        for (i64 head = r * heads + h * sharing; head < r * heads + (h + 1) * sharing; head++)
          attend_head(q + head * size, runs, size, scores.data(), out + head * size);
      }
  }
}
}
