// One decoding step's attention. Formula: decode_attention.py.
#include "decoding.h"
#include "team.h"

// The KV slots that one token sees, in one head's pools.
struct Seen { const Value *keys, *values; const int32_t* kv_slots; i64 count; };

constexpr i64 AHEAD = 16;  // KV slots; they lie anywhere and are cold, so they are fetched before they are needed

static inline void fetch(const Value* kv_slot, i64 size) {
  for (i64 i = 0; i < size * i64(sizeof(Value)); i += 64) __builtin_prefetch((const char*)kv_slot + i, 0, 2);
}

// The attention of H neighbouring heads, whose keys are read once for all of them.
// With SIZE known at compile time (0 is any size), the loops over a head unroll and their masks fold
// away, which is several times faster. scores: [H][span], with a vector to spare in each row.
template <int SIZE, int H>
static void attend(const Value* q, const Seen& seen, i64 any_size, float* scores, i64 span, Value* out, bool cold) {
  const i64 size = SIZE ? SIZE : any_size, count = seen.count;
  for (i64 j = 0; j < count; j += GROUP) {
    const Value* keys[GROUP];
#pragma GCC unroll 8
    for (int i = 0; i < GROUP; i++) {
      const i64 kv_slot = seen.kv_slots[min(j + i, count - 1)];
      keys[i] = seen.keys + kv_slot * size;
      if (cold) fetch(seen.values + kv_slot * size, size), fetch(seen.keys + seen.kv_slots[min(j + i + AHEAD, count - 1)] * size, size);
    }
    Floats dots[H][GROUP] = {}, sums[2];
    for (i64 d = 0; d < size; d += LINE)
#pragma GCC unroll 8
      for (int i = 0; i < GROUP; i++)
#pragma GCC unroll 3
        for (int h = 0; h < H; h++)
          dots[h][i] = dot_packs(dots[h][i], load_packs(q + h * size + d, size - d), load_packs(keys[i] + d, size - d));
    sum_tile(dots, sums);
#pragma GCC unroll 3
    for (int h = 0; h < H; h++) memcpy(scores + h * span + j, (float*)sums + h * GROUP, 4 * GROUP);
  }

  float shares[H], scale = LOG2E / sqrtf(size);
  for (int h = 0; h < H; h++) {
    float *row = scores + h * span, top = largest(row, count);
    Floats mass = {};
    for (i64 j = 0; j < count; j += W) {
      Floats weight = keep(first(count - j), exp2((load(row + j, count - j) - top) * scale));
      store(row + j, weight);
      mass += weight;
    }
    shares[h] = 1 / sum(mass);
  }

  for (i64 d = 0; d < size; d += 4 * W) {
    const i64 left = SIZE ? 4 * W : size - d;
    Floats mixed[H][4] = {};
    for (i64 j = 0; j < count; j++) {
      const Value* value = seen.values + seen.kv_slots[j] * size + d;
#pragma GCC unroll 4
      for (int i = 0; i < 4; i++)
#pragma GCC unroll 3
        for (int h = 0; h < H; h++) accumulate(mixed[h][i], splat(scores[h * span + j]), load(value + W * i, left - W * i));
    }
#pragma GCC unroll 3
    for (int h = 0; h < H; h++)
#pragma GCC unroll 4
      for (int i = 0; i < 4; i++) store(out + h * size + d + W * i, mixed[h][i] * shares[h], left - W * i);
  }
}

template <int H> static auto attend_for(i64 size) { return size == 64 ? attend<64, H> : size == 128 ? attend<128, H> : attend<0, H>; }

extern "C" {

void decode_attention(const Value* q, const Value* k, const Value* v, i64 v_stride, Value* keys, Value* values,
                      Value* out, const Step* step, i64 window) {
  const i64 rows = step->rows, width = step->width, heads = step->heads, kv_heads = step->kv_heads, size = step->size;
  const i64 sharing = heads / kv_heads, turns = ceil_div(sharing, 3), span = step->span + W;
  Team team;  // with the paces of the linear layers: these items differ in cost, so they are not timed
#pragma omp parallel
  {
    float* scores = (float*)own_room(ceil_div(3 * span, W));
    const Share share = team.share(kv_heads * rows, 1);
    for (i64 item = share.begin; item < share.end; item++) {
      const i64 h = item / rows, r = item % rows;  // by head first, so that a prompt's keys stay cached for its group
      Value *head_keys = keys + h * step->capacity * size, *head_values = values + h * step->capacity * size;
      const int32_t* kv_slots = step->table + r * step->table_stride;
      for (i64 w = 0; w < width; w++) {
        const i64 token = r * width + w, position = step->lengths[r] + w, count = min(position + 1, window);
        memcpy(head_keys + kv_slots[position] * size, k + (token * kv_heads + h) * size, size * sizeof(Value));
        memcpy(head_values + kv_slots[position] * size, v + token * v_stride + h * size, size * sizeof(Value));
        const Seen seen = {head_keys, head_values, kv_slots + position + 1 - count, count};
        for (i64 turn = 0; turn < turns; turn++) {
          const i64 from = sharing * turn / turns, together = sharing * (turn + 1) / turns - from;
          const i64 at = (token * heads + h * sharing + from) * size;
          auto attend_heads = together == 3 ? attend_for<3>(size) : together == 2 ? attend_for<2>(size) : attend_for<1>(size);
          attend_heads(q + at, seen, size, scores, span, out + at, w == 0 && turn == 0);
        }
      }
    }
  }
}
}
