// Every layer of a decoding step in one call, since Python between the ops would take a quarter of the step.
// Formula: `Layer.__call__` in model/decoder.py.
#include "decoding.h"

struct Layer {
  const Value *input_norm, *q_norm, *k_norm, *post_attention_norm;
  Linear qkv, o, gate_up, down;
  Value *keys, *values;
  i64 window;
};
static_assert(sizeof(Layer) == 8 * (7 + 4 * 14), "layers.py lays these fields out");

// x: [rows, width], the embeddings; it becomes the last block's output, which is yet to join `residual` (zeros).
// The three buffers hold [rows, the widest projection's output].
extern "C" void decode_layers(Value* x, Value* residual, Value* projected, Value* input, Value* rotated,
                              const Layer* layers, const float* cos, const float* sin, const Step* step,
                              i64 count, double eps) {
  const i64 rows = step->rows * step->width, heads = step->heads, kv_heads = step->kv_heads, size = step->size;
  for (const Layer* layer = layers; layer < layers + count; layer++) {
    i64 width = layer->qkv.in, stride = layer->qkv.out;
    Value *q = projected, *k = q + heads * size, *v = k + kv_heads * size, *rotated_k = rotated + rows * heads * size;

    add_rms_norm(x, residual, layer->input_norm, input, residual, rows, width, eps);
    decode_linear(input, &layer->qkv, projected, rows);
    for (i64 at = 0; layer->q_norm && at < rows * stride; at += stride) {
      add_rms_norm(q + at, nullptr, layer->q_norm, q + at, nullptr, heads, size, eps);
      add_rms_norm(k + at, nullptr, layer->k_norm, k + at, nullptr, kv_heads, size, eps);
    }
    rope(q, stride, cos, sin, rotated, rows, heads, size);
    rope(k, stride, cos, sin, rotated_k, rows, kv_heads, size);
    decode_attention(rotated, rotated_k, v, stride, layer->keys, layer->values, input, step, layer->window);
    decode_linear(input, &layer->o, x, rows);

    add_rms_norm(x, residual, layer->post_attention_norm, input, residual, rows, width, eps);
    decode_linear(input, &layer->gate_up, projected, rows);
    swiglu(projected, input, rows, layer->down.in);
    decode_linear(input, &layer->down, x, rows);
  }
}
