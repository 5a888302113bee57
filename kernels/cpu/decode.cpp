// One decoding step's linear layers and attention. Formulas: nf4.py, linear.py and decode_attention.py.
#include "vector.h"

// The sums of 16 vectors, one in each lane.
static Floats sum_each(Floats (&x)[16]) {
  const Packs even = _mm512_set_epi32(30, 28, 26, 24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0);
  const Packs odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
#pragma GCC unroll 4
  for (int count = 8; count; count /= 2)
#pragma GCC unroll 8
    for (int i = 0; i < count; i++)
      x[i] = _mm512_permutex2var_ps(x[2 * i], even, x[2 * i + 1]) + _mm512_permutex2var_ps(x[2 * i], odd, x[2 * i + 1]);
  return x[0];
}

// One head's attention over two runs of keys. With SIZE known at compile time (0 is any size), the
// loops over a head unroll and their masks fold away, which is several times faster.
struct Run { const Value *keys, *values; i64 count; };

template <int SIZE>
static void attend(const Value* q, const Run (&runs)[2], i64 any_size, float* scores, Value* out) {
  const i64 size = SIZE ? SIZE : any_size, count = runs[0].count + runs[1].count;
  float* next = scores;
  for (const Run& run : runs) {
    auto score = [&](i64 first, auto key) {
      Floats dots[16] = {};
#pragma GCC unroll 8
      for (i64 d = 0; d < size; d += LINE) {
        Packs query = load_packs(q + d, size - d);
#pragma GCC unroll 16
        for (int i = 0; i < 16; i++) dots[i] = dot_packs(dots[i], query, load_packs(key(i) + d, size - d));
      }
      store(next + first, sum_each(dots), run.count - first);
    };
    i64 j = 0;
    for (; j + 16 <= run.count; j += 16) score(j, [at = run.keys + j * size, size](int i) { return at + i * size; });
    if (j < run.count) score(j, [&](int i) { return run.keys + min(j + i, run.count - 1) * size; });
    next += run.count;
  }

  Floats tops = splat(-INFINITY), mass = {};
  for (i64 j = 0; j < count; j += 16) tops = _mm512_mask_max_ps(tops, first16(count - j), tops, load(scores + j, count - j));
  float top = _mm512_reduce_max_ps(tops), scale = LOG2E / sqrtf(size);
  for (i64 j = 0; j < count; j += 16) {
    Floats weight = _mm512_maskz_mov_ps(first16(count - j), exp2((load(scores + j, count - j) - top) * scale));
    store(scores + j, weight, count - j);
    mass += weight;
  }

  for (i64 d = 0; d < size; d += 64) {
    const i64 left = SIZE ? 64 : size - d;
    const float* weight = scores;
    Floats even[4] = {}, odd[4] = {};  // two chains hide the latency of a sum
    for (const Run& run : runs) {
      const Value* value = run.values + d;
      auto add = [&](Floats(&chain)[4]) {
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) chain[i] += *weight * load(value + 16 * i, left - 16 * i);
        weight++, value += size;
      };
      for (i64 j = 0; j < run.count / 2; j++) add(even), add(odd);
      if (run.count % 2) add(even);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) store(out + d + 16 * i, (even[i] + odd[i]) / sum(mass), left - 16 * i);
  }
}

// Blocks of 64 NF4 values. The table of 16 fills one vector, so a lookup is one instruction.
static void expand_blocks(Value* out, const uint8_t* codes, const float* scales, const float* table, i64 blocks) {
  const Packs byte = _mm512_set_epi32(7, 7, 6, 6, 5, 5, 4, 4, 3, 3, 2, 2, 1, 1, 0, 0), shift = _mm512_set1_epi64(4);
  for (i64 block = 0; block < blocks; block++, codes += 32, out += 64) {
    __builtin_prefetch(codes + 4096, 0, 2);
    Floats values = load(table) * scales[block];
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) {
      i64 eight;
      memcpy(&eight, codes + 8 * i, 8);
      Packs code = _mm512_srlv_epi32(_mm512_shuffle_epi8(_mm512_set1_epi64(eight), byte), shift);
      store(out + 16 * i, _mm512_permutexvar_ps(code, values));  // it reads a lane's low four bits
    }
  }
}

extern "C" {

void expand_nf4(Value* out, const uint8_t* codes, const float* scales, const float* table, i64 blocks) {
#pragma omp parallel for schedule(static)
  for (i64 at = 0; at < blocks; at += 256)
    expand_blocks(out + 64 * at, codes + 32 * at, scales + at, table, min<i64>(256, blocks - at));
}

// y[rows, out] = x W^T + (x A^T) B^T + bias. The batch lies in the lanes; `in` and `rank` are whole packs.
// With `scales`, W is NF4, and is expanded eight rows at a time, within the cache.
void decode_linear(const Value* x, const void* weight, const float* scales, const float* table, const Value* bias,
                   const Value* a, const Value* b, Value* y, i64 rows, i64 in, i64 out, i64 rank) {
  i64 vectors = ceil_div(rows, 16);
  static thread_local std::vector<Packs> scratch;
  scratch.resize(max<size_t>(scratch.size(), (in + rank) / PACK * vectors));
  Packs *lanes = scratch.data(), *narrow_lanes = lanes + in / PACK * vectors;
  rows_to_lanes([&](i64 r) { return x + r * in; }, rows, in, lanes, vectors);
#pragma omp parallel
  {
    Floats block[32 * vectors];
    Packs expanded[scales ? 8 * in / LINE : 1];
#pragma omp for schedule(static)
    for (i64 n = 0; n < rank; n += 8) {
      i64 count = min<i64>(8, rank - n);
      gemm<true>(a + n * in, in, count, in / PACK, lanes, block, vectors, false);
      for (i64 i = 0; i < count; i += PACK)
        for (i64 v = 0; v < vectors; v++)
          narrow_lanes[(n + i) / PACK * vectors + v] = pack([&](i64 j) { return block[j * vectors + v]; }, i);
    }
#pragma omp for schedule(static) nowait
    for (i64 n = 0; n < out; n += 32) {
      i64 count = min<i64>(32, out - n);
      if (!scales) gemm<true>((const Value*)weight + n * in, in, count, in / PACK, lanes, block, vectors, false);
      for (i64 i = 0; scales && i < count; i += 8) {
        i64 at = (n + i) * in, tall = min<i64>(8, count - i);
        expand_blocks((Value*)expanded, (const uint8_t*)weight + at / 2, scales + at / 64, table, tall * in / 64);
        gemm((Value*)expanded, in, tall, in / PACK, lanes, block + i * vectors, vectors, false);
      }
      if (rank) gemm<true>(b + n * rank, rank, count, rank / PACK, narrow_lanes, block, vectors, true);
      for (i64 i = 0; bias && i < count * vectors; i++) block[i] += load(bias + n + i / vectors, 1)[0];
      lanes_to_rows(block, vectors, count, [&](i64 r) { return y + r * out + n; }, rows);
    }
  }
}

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
