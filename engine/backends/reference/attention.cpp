#include <cmath>
#include <numeric>

#include "engine/backends/reference/error_bounds.h"
#include "engine/ops/attention.h"

namespace traind::reference {
namespace {

enum Input { kQ, kK, kV, kY, kLogSums, kDy };

// A key that a query sees.
struct Key {
  int64_t token;
  int64_t start;
  double bias;
  double kept;  // What dropout multiplies its probability by.
};

// One query of one head, and where its vectors start in the arrays.
struct Query {
  double dot(const Array& a, int64_t a_start, const Array& b, int64_t b_start) const {
    return std::inner_product(&a[a_start], &a[a_start] + size, &b[b_start], 0.0);
  }

  void add_scaled(Array& to, int64_t to_start, double factor, const Array& from, int64_t from_start) const {
    for (int64_t i = 0; i < size; ++i) to[to_start + i] += factor * from[from_start + i];
  }

  double score(const Arrays& inputs, const Key& key) const {
    return scale * dot(inputs[kQ], start, inputs[kK], key.start) + key.bias;
  }

  double scale;
  int64_t size;
  int64_t start;
  int64_t log_sum;
  std::vector<Key> keys;
};

std::vector<Query> all_queries(const Launch& launch, const Arrays& inputs) {
  const auto [scale, causal, dropout] = launch.get<AttentionAttributes>();
  const Shape& q = launch.inputs[kQ].layout.shape;
  const int64_t key_count = launch.inputs[kK].layout.shape[1];
  const int64_t tokens = q[1];
  const int64_t heads = q[2];
  const Shape scores{q[0], heads, tokens, key_count};
  const std::optional<int> bias = attention_bias_input(*launch.op, inputs.size());
  const Dims strides = bias ? Layout::dense(launch.inputs[*bias].layout.shape).strides_over(scores) : Dims();
  std::vector<Query> queries;
  for (int64_t index = 0; index < q[0] * heads * tokens; ++index) {
    const int64_t sample = index / tokens / heads;
    const int64_t head = index / tokens % heads;
    Query query{scale, q[3], ((sample * tokens + index % tokens) * heads + head) * q[3], index};
    for (int64_t key = 0; key < key_count && (!causal || key <= index % tokens); ++key) {
      const double added = bias ? inputs[*bias][offset_of(index * key_count + key, scores, strides)] : 0;
      if (added <= kMaskedBias) continue;
      const bool drops =
          dropout > 0 && random_uniform(inputs.back()[index], static_cast<double>(key)) < static_cast<float>(dropout);
      const int64_t start = ((sample * key_count + key) * heads + head) * q[3];
      query.keys.push_back({key, start, added, drops ? 0 : 1 / (1 - dropout)});
    }
    queries.push_back(std::move(query));
  }
  return queries;
}

// The relative error in fp32 of each of the query's probabilities: that of its own score and of the log of their sum.
double probability_error(const Query& query, const Arrays& inputs, const Arrays& sizes, double log_sum) {
  constexpr double kLeastExponent = -200;  // A key that is this far below the sum has no probability to be wrong.
  double largest = 0;
  for (const Key& key : query.keys) {
    const double bias = query.score(inputs, key) - log_sum < kLeastExponent ? 0 : std::abs(key.bias);
    largest = std::max(largest, query.scale * query.dot(sizes[kQ], query.start, sizes[kK], key.start) + bias);
  }
  return kSumError * (2 * largest + std::abs(log_sum) + 1);
}

// Where the gradient of a score is added in the result of kAttentionBiasGradient.
double& bias_term(const Launch& launch, Array& result, const Query& query, const Key& key) {
  return result[(query.log_sum * launch.outputs[0].layout.shape[3] + key.token) % std::ssize(result)];
}

}  // namespace

void attention(const Launch& launch, const Arrays& inputs, Arrays& outputs) {
  for (const Query& query : all_queries(launch, inputs)) {
    if (query.keys.empty()) continue;
    Array scores;
    for (const Key& key : query.keys) scores.push_back(query.score(inputs, key));
    const double largest = std::ranges::max(scores);
    double total = 0;
    for (const double score : scores) total += std::exp(score - largest);
    const double log_sum = outputs[1][query.log_sum] = largest + std::log(total);
    for (size_t i = 0; const Key& key : query.keys) {
      query.add_scaled(outputs[0], query.start, key.kept * std::exp(scores[i++] - log_sum), inputs[kV], key.start);
    }
  }
}

void attention_gradient(const Launch& launch, const Arrays& inputs, Arrays& outputs) {
  for (const Query& query : all_queries(launch, inputs)) {
    const double expected = query.dot(inputs[kDy], query.start, inputs[kY], query.start);
    for (const Key& key : query.keys) {
      const double probability = std::exp(query.score(inputs, key) - inputs[kLogSums][query.log_sum]);
      const double d_score =
          probability * (key.kept * query.dot(inputs[kDy], query.start, inputs[kV], key.start) - expected);
      if (launch.op == &kAttentionBiasGradient) {
        bias_term(launch, outputs[0], query, key) += d_score;
        continue;
      }
      query.add_scaled(outputs[kQ], query.start, query.scale * d_score, inputs[kK], key.start);
      query.add_scaled(outputs[kK], key.start, query.scale * d_score, inputs[kQ], query.start);
      query.add_scaled(outputs[kV], key.start, key.kept * probability, inputs[kDy], query.start);
    }
  }
}

Arrays attention_errors(const Launch& launch, const Arrays& inputs, const Array& log_sums, DType inside) {
  const double unit = rounding_error(inside, 1);
  const Arrays sizes = magnitudes(inputs);
  Arrays errors = zeros_like(launch.outputs);
  for (const Query& query : all_queries(launch, inputs)) {
    // The sum that the probabilities are divided by may be of the rounded ones.
    const double sum_error = probability_error(query, inputs, sizes, log_sums[query.log_sum]) + unit;
    errors[1][query.log_sum] = sum_error;
    for (const Key& key : query.keys) {
      const double probability = std::exp(query.score(inputs, key) - log_sums[query.log_sum]);
      const double error = (sum_error + unit) * probability + rounding_error(inside, 0);
      query.add_scaled(errors[0], query.start, key.kept * error, sizes[kV], key.start);
    }
  }
  return errors;
}

Arrays attention_gradient_errors(const Launch& launch, const Arrays& inputs, DType inside) {
  const double unit = rounding_error(inside, 1);
  const double underflow = rounding_error(inside, 0);
  const Arrays sizes = magnitudes(inputs);
  Arrays errors = zeros_like(launch.outputs);
  for (const Query& query : all_queries(launch, inputs)) {
    const double log_sum = inputs[kLogSums][query.log_sum];
    const double share = probability_error(query, inputs, sizes, log_sum) + unit;
    const double expected = query.dot(inputs[kDy], query.start, inputs[kY], query.start);
    const double expected_terms = query.dot(sizes[kDy], query.start, sizes[kY], query.start);
    for (const Key& key : query.keys) {
      const double probability = std::exp(query.score(inputs, key) - log_sum);
      const double error = share * probability + underflow;
      const double difference =
          std::abs(key.kept * query.dot(inputs[kDy], query.start, inputs[kV], key.start) - expected);
      const double difference_error =
          kSumError * (key.kept * query.dot(sizes[kDy], query.start, sizes[kV], key.start) + expected_terms);
      // The score's gradient has the errors of both its factors, and is then rounded itself.
      const double d_score_error = (error + unit * probability) * difference + probability * difference_error;
      if (launch.op == &kAttentionBiasGradient) {
        bias_term(launch, errors[0], query, key) += d_score_error + underflow;
        continue;
      }
      const double scaled_error = query.scale * d_score_error + underflow;
      query.add_scaled(errors[kQ], query.start, scaled_error, sizes[kK], key.start);
      query.add_scaled(errors[kK], key.start, scaled_error, sizes[kQ], query.start);
      query.add_scaled(errors[kV], key.start, key.kept * error, sizes[kDy], query.start);
    }
  }
  return errors;
}

}  // namespace traind::reference
