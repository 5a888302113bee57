// The ops that pass over each token once. Each has its formula in the Python file of its name.
#include "decoding.h"

constexpr i64 WORTH_THREADS = 16384;  // values

static Floats sigmoid(Floats x) { return 1 / (1 + exp2(x * -LOG2E)); }

extern "C" {

// Without a residual, `total` is not written: x is the sum.
void add_rms_norm(const Value* x, const Value* residual, const Value* weight, Value* y, Value* total, i64 rows,
                  i64 width, double eps) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
  for (i64 at = 0; at < rows * width; at += width) {
    const Value* s = residual ? total + at : x + at;
    Floats squares = {};
    for (i64 i = 0; i < width; i += W) {
      Floats value = load(x + at + i, width - i);
      if (residual) {
        value = rounded(value + load(residual + at + i, width - i));
        store(total + at + i, value, width - i);
      }
      squares += value * value;
    }
    float scale = 1 / sqrtf(sum(squares) / width + eps);
    for (i64 i = 0; i < width; i += W)
      store(y + at + i, load(s + i, width - i) * scale * load(weight + i, width - i), width - i);
  }
}

// With g = dy * weight and r = 1 / rms(s):  dx = ds + r g - s r^3 mean(g s).
void add_rms_norm_backward(const Value* dy, const Value* ds, const Value* s, const Value* weight, Value* dx, i64 rows,
                           i64 width, double eps) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
  for (i64 at = 0; at < rows * width; at += width) {
    auto g = [&](i64 i) { return load(dy + at + i, width - i) * load(weight + i, width - i); };
    Floats squares = {}, products = {};
    for (i64 i = 0; i < width; i += W) {
      Floats value = load(s + at + i, width - i);
      squares += value * value;
      products += value * g(i);
    }
    float r = 1 / sqrtf(sum(squares) / width + eps), along = r * r * r * sum(products) / width;
    for (i64 i = 0; i < width; i += W)
      store(dx + at + i, load(ds + at + i, width - i) + r * g(i) - along * load(s + at + i, width - i), width - i);
  }
}

void rope(const Value* x, i64 stride, const float* cos, const float* sin, Value* y, i64 tokens, i64 heads, i64 size) {
  i64 half = size / 2;
#pragma omp parallel for if (tokens * heads * size > WORTH_THREADS)
  for (i64 t = 0; t < tokens; t++)
    for (i64 h = 0; h < heads; h++)
      for (i64 i = 0; i < half; i += W) {
        const Value* from = x + t * stride + h * size + i;
        Value* to = y + (t * heads + h) * size + i;
        Floats c = load(cos + t * half + i, half - i), s = load(sin + t * half + i, half - i);
        Floats a = load(from, half - i), b = load(from + half, half - i);
        store(to, a * c - b * s, half - i);
        store(to + half, b * c + a * s, half - i);
      }
}

void swiglu(const Value* gate_up, Value* y, i64 rows, i64 width) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
  for (i64 r = 0; r < rows; r++)
    for (i64 i = 0; i < width; i += W) {
      const Value* from = gate_up + 2 * r * width + i;
      Floats gate = load(from, width - i);
      store(y + r * width + i, gate * sigmoid(gate) * load(from + width, width - i), width - i);
    }
}

void swiglu_backward(const Value* dy, const Value* gate_up, Value* dx, i64 rows, i64 width) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
  for (i64 r = 0; r < rows; r++)
    for (i64 i = 0; i < width; i += W) {
      i64 at = 2 * r * width + i, left = width - i;
      Floats gate = load(gate_up + at, left), up = load(gate_up + at + width, left);
      Floats open = sigmoid(gate), d = load(dy + r * width + i, left) * open;
      store(dx + at, d * up * (1 + gate * (1 - open)), left);
      store(dx + at + width, d * gate, left);
    }
}

// The mass is summed in runs, so that only the run which holds the token is gone through one by one.
void draw(const float* logits, const float* uniform, i64* tokens, float* logprobs, float* entropies, i64 rows,
          i64 vocab, double temperature) {
  constexpr i64 RUN = 256;
  float scale = LOG2E / temperature;
#pragma omp parallel for if (rows * vocab > WORTH_THREADS)
  for (i64 r = 0; r < rows; r++) {
    const float* row = logits + r * vocab;
    float top = largest(row, vocab);
    auto weight = [&](i64 i) { return keep(first(vocab - i), exp2((load(row + i, vocab - i) - top) * scale)); };
    double before[ceil_div(vocab, RUN) + 1], total = 0, weighted_logits = 0;
    for (i64 start = 0; start < vocab; start += RUN) {
      Floats mass = {}, weighted = {};
      for (i64 i = start; i < min(start + RUN, vocab); i += W) {
        const Floats weights = weight(i);
        mass += weights, weighted += weights * (load(row + i, vocab - i) - top);
      }
      before[start / RUN] = total, total += sum(mass), weighted_logits += sum(weighted);
    }
    double wanted = uniform[r] * total;
    i64 run = 0;
    while ((run + 1) * RUN < vocab && before[run + 1] <= wanted) run++;
    double mass = before[run];
    tokens[r] = 0;  // for NaN logits, which are reported later, by their log-probs
    for (i64 i = run * RUN; i < min((run + 1) * RUN, vocab) && mass <= wanted; i += W) {
      Floats weights = weight(i);
      for (i64 j = 0; j < W && mass <= wanted; j++)
        if (weights[j] > 0) mass += weights[j], tokens[r] = i + j;
    }
    logprobs[r] = (load(row + tokens[r], 1)[0] - top) / temperature - log(total);
    entropies[r] = log(total) - weighted_logits / total / temperature;
  }
}

// `gradient` may be null, or in the fp32 build the logits themselves.
void pick_logprobs(const float* logits, const i64* targets, float* logprobs, Value* gradient, i64 rows, i64 vocab,
                   double temperature) {
  float scale = LOG2E / temperature;
#pragma omp parallel for if (rows * vocab > WORTH_THREADS)
  for (i64 r = 0; r < rows; r++) {
    const float* row = logits + r * vocab;
    Floats mass = {};
    float top = largest(row, vocab);
    auto weight = [&](i64 i) { return exp2((load(row + i, vocab - i) - top) * scale); };
    for (i64 i = 0; i < vocab; i += W) mass += keep(first(vocab - i), weight(i));
    float total = sum(mass);
    logprobs[r] = (load(row + targets[r], 1)[0] - top) / temperature - logf(total);
    if (!gradient) continue;
    for (i64 i = 0; i < vocab; i += W) store(gradient + r * vocab + i, weight(i) * (-1 / total), vocab - i);
    store(gradient + r * vocab + targets[r], splat(-expm1f(logprobs[r])), 1);
  }
}
}
