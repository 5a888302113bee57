// One decoding step's linear layers and attention. Formulas: linear.py and decode_attention.py.
#include "vector.h"

// The sums of 16 vectors, one in each lane.
static Floats sum_each(Floats (&x)[16]) {
  const Pairs even = _mm512_set_epi32(30, 28, 26, 24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0);
  const Pairs odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
#pragma GCC unroll 4
  for (int count = 8; count; count /= 2)
#pragma GCC unroll 8
    for (int i = 0; i < count; i++)
      x[i] = _mm512_permutex2var_ps(x[2 * i], even, x[2 * i + 1]) + _mm512_permutex2var_ps(x[2 * i], odd, x[2 * i + 1]);
  return x[0];
}

// scores[j] = q . keys[j]
static void score_keys(const bf16* q, const bf16* keys, i64 count, i64 size, float* scores) {
  for (i64 j = 0; j < count; j += 16) {
    Floats dots[16] = {};
    for (i64 d = 0; d < size; d += 32) {
      Pairs query = load_pairs(q + d, size - d);
#pragma GCC unroll 16
      for (int i = 0; i < 16; i++)
        dots[i] = dot_pairs(dots[i], query, load_pairs(keys + min(j + i, count - 1) * size + d, size - d));
    }
    store(scores + j, sum_each(dots), count - j);
  }
}

// even, odd += sum_j weights[j] * values[j][0 .. 32), split as the two halves of each pair
static void mix_values(const float* weights, const bf16* values, i64 count, i64 size, i64 left, Floats& even,
                       Floats& odd) {
  Floats evens[4] = {}, odds[4] = {};
  auto add = [&](int chain, i64 j) {
    Pairs value = load_pairs(values + j * size, left);
    evens[chain] += weights[j] * (Floats)_mm512_slli_epi32(value, 16);
    odds[chain] += weights[j] * (Floats)_mm512_and_si512(value, _mm512_set1_epi32(~0xFFFF));
  };
  i64 j = 0;
  for (; j + 4 <= count; j += 4) add(0, j), add(1, j + 1), add(2, j + 2), add(3, j + 3);
  for (; j < count; j++) add(0, j);
  even += evens[0] + evens[1] + evens[2] + evens[3];
  odd += odds[0] + odds[1] + odds[2] + odds[3];
}

extern "C" {

// y[rows, out] = x W^T + (x A^T) B^T + bias. The batch lies in the lanes; `in` and `rank` are even.
void decode_linear(const bf16* x, const bf16* weight, const bf16* bias, const bf16* a, const bf16* b, bf16* y,
                   i64 rows, i64 in, i64 out, i64 rank) {
  i64 vectors = ceil_div(rows, 16);
  static thread_local std::vector<Pairs> scratch;
  scratch.resize(max<size_t>(scratch.size(), (in + rank) / 2 * vectors));
  Pairs *lanes = scratch.data(), *narrow_lanes = lanes + in / 2 * vectors;
  rows_to_lanes([&](i64 r) { return x + r * in; }, rows, in, lanes, vectors);
#pragma omp parallel
  {
    Floats block[32 * vectors];
#pragma omp for schedule(static)
    for (i64 n = 0; n < rank; n += 8) {
      i64 count = min<i64>(8, rank - n);
      gemm<true>(a + n * in, in, count, in / 2, lanes, block, vectors, false);
      for (i64 i = 0; i < count; i += 2)
        for (i64 v = 0; v < vectors; v++)
          narrow_lanes[(n + i) / 2 * vectors + v] = pair_up(block[i * vectors + v], block[(i + 1) * vectors + v]);
    }
#pragma omp for schedule(static) nowait
    for (i64 n = 0; n < out; n += 32) {
      i64 count = min<i64>(32, out - n);
      gemm<true>(weight + n * in, in, count, in / 2, lanes, block, vectors, false);
      if (rank) gemm<true>(b + n * rank, rank, count, rank / 2, narrow_lanes, block, vectors, true);
      for (i64 i = 0; bias && i < count * vectors; i++) block[i] += load(bias + n + i / vectors, 1)[0];
      lanes_to_rows(block, vectors, count, [&](i64 r) { return y + r * out + n; }, rows);
    }
  }
}

void decode_attention(const bf16* q, const bf16* k, const bf16* v, i64 v_stride, const bf16* prompt_keys,
                      const bf16* prompt_values, bf16* keys, bf16* values, const i64* slot, const i64* prompt_length,
                      const i64* length, bf16* out, i64 rows, i64 heads, i64 kv_heads, i64 size, i64 prompt_span,
                      i64 own_span, i64 window) {
  i64 sharing = heads / kv_heads;
  float scale = LOG2E / sqrtf(size);
#pragma omp parallel
  {
    std::vector<float> buffer(prompt_span + own_span);
    float* scores = buffer.data();
#pragma omp for collapse(2) schedule(static, 1) nowait
    for (i64 h = 0; h < kv_heads; h++)  // outermost, so that a prompt's keys stay cached for its group
      for (i64 r = 0; r < rows; r++) {
        i64 own = (r * kv_heads + h) * own_span * size, shared = (slot[r] * kv_heads + h) * prompt_span * size;
        memcpy(keys + own + length[r] * size, k + (r * kv_heads + h) * size, 2 * size);
        memcpy(values + own + length[r] * size, v + r * v_stride + h * size, 2 * size);
        i64 own_count = min(length[r] + 1, window), shared_count = min(prompt_length[r], window - own_count);
        i64 count = shared_count + own_count;
        own += (length[r] + 1 - own_count) * size;
        shared += (prompt_length[r] - shared_count) * size;
        for (i64 i = 0; i < own_count * size; i += 32) __builtin_prefetch(values + own + i, 0, 2);

        for (i64 head = h * sharing; head < (h + 1) * sharing; head++) {
          i64 at = (r * heads + head) * size;
          score_keys(q + at, prompt_keys + shared, shared_count, size, scores);
          score_keys(q + at, keys + own, own_count, size, scores + shared_count);
          Floats tops = splat(-INFINITY), mass = {};
          for (i64 j = 0; j < count; j += 16)
            tops = _mm512_mask_max_ps(tops, first16(count - j), tops, load(scores + j, count - j));
          float top = _mm512_reduce_max_ps(tops);
          for (i64 j = 0; j < count; j += 16) {
            Floats weight = _mm512_maskz_mov_ps(first16(count - j), exp2((load(scores + j, count - j) - top) * scale));
            store(scores + j, weight, count - j);
            mass += weight;
          }
          float share = 1 / sum(mass);
          for (i64 d = 0; d < size; d += 32) {
            Floats even = {}, odd = {};
            mix_values(scores, prompt_values + shared + d, shared_count, size, size - d, even, odd);
            mix_values(scores + shared_count, values + own + d, own_count, size, size - d, even, odd);
            _mm512_mask_storeu_epi16(out + at + d, first32(size - d), pair_up(even * share, odd * share));
          }
        }
      }
  }
}
}
