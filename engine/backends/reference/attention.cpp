#include <cmath>
#include <numeric>

#include "engine/backends/reference/error_bounds.h"

namespace traind::reference {
namespace {

// One query of one head, and where its vectors start in the arrays.
struct Query {
  double dot(const Array& a, int64_t a_start, const Array& b, int64_t b_start) const {
    return std::inner_product(&a[a_start], &a[a_start] + size, &b[b_start], 0.0);
  }

  void add_scaled(Array& to, int64_t to_start, double factor, const Array& from, int64_t from_start) const {
    for (int64_t i = 0; i < size; ++i) to[to_start + i] += factor * from[from_start + i];
  }

  int64_t size;
  int64_t start;
  int64_t log_sum;
  std::vector<int64_t> keys;
};

std::vector<Query> all_queries(const Launch& launch) {
  const Shape& q = launch.inputs[0].layout.shape;
  const int64_t key_count = launch.inputs[1].layout.shape[1];
  const int64_t tokens = q[1];
  const int64_t heads = q[2];
  std::vector<Query> queries;
  for (int64_t index = 0; index < q[0] * heads * tokens; ++index) {
    const int64_t sample = index / tokens / heads;
    const int64_t head = index / tokens % heads;
    Query query{q[3], ((sample * tokens + index % tokens) * heads + head) * q[3], index};
    for (int64_t key = 0; key < key_count; ++key)
      query.keys.push_back(((sample * key_count + key) * heads + head) * q[3]);
    queries.push_back(std::move(query));
  }
  return queries;
}

enum Input { kQ, kK, kV, kY, kLogSums, kDy };

// The relative error in fp32 of each of the query's probabilities: that of its own score and of the log of their sum.
double probability_error(const Query& query, double scale, const Arrays& sizes, double log_sum) {
  double largest = 0;
  for (const int64_t key : query.keys) largest = std::max(largest, query.dot(sizes[kQ], query.start, sizes[kK], key));
  return kSumError * (2 * std::abs(scale) * largest + std::abs(log_sum) + 1);
}

}  // namespace

void attention(const Launch& launch, const Arrays& inputs, Arrays& outputs) {
  for (const Query& query : all_queries(launch)) {
    Array scores;
    for (const int64_t key : query.keys)
      scores.push_back(launch.get<double>() * query.dot(inputs[kQ], query.start, inputs[kK], key));
    const double largest = std::ranges::max(scores);
    double total = 0;
    for (const double score : scores) total += std::exp(score - largest);
    const double log_sum = outputs[1][query.log_sum] = largest + std::log(total);
    for (size_t i = 0; i < scores.size(); ++i) {
      query.add_scaled(outputs[0], query.start, std::exp(scores[i] - log_sum), inputs[kV], query.keys[i]);
    }
  }
}

void attention_gradient(const Launch& launch, const Arrays& inputs, Arrays& outputs) {
  const double scale = launch.get<double>();
  for (const Query& query : all_queries(launch)) {
    const double expected = query.dot(inputs[kDy], query.start, inputs[kY], query.start);
    for (const int64_t key : query.keys) {
      const double score = scale * query.dot(inputs[kQ], query.start, inputs[kK], key);
      const double probability = std::exp(score - inputs[kLogSums][query.log_sum]);
      const double d_score = scale * probability * (query.dot(inputs[kDy], query.start, inputs[kV], key) - expected);
      query.add_scaled(outputs[kQ], query.start, d_score, inputs[kK], key);
      query.add_scaled(outputs[kK], key, d_score, inputs[kQ], query.start);
      query.add_scaled(outputs[kV], key, probability, inputs[kDy], query.start);
    }
  }
}

Arrays attention_errors(const Launch& launch, const Arrays& inputs, const Array& log_sums, DType inside) {
  const double scale = launch.get<double>();
  const double unit = rounding_error(inside, 1);
  const Arrays sizes = magnitudes(inputs);
  Arrays errors = zeros_like(launch.outputs);
  for (const Query& query : all_queries(launch)) {
    // The sum that the probabilities are divided by may be of the rounded ones.
    const double sum_error = probability_error(query, scale, sizes, log_sums[query.log_sum]) + unit;
    errors[1][query.log_sum] = sum_error;
    for (const int64_t key : query.keys) {
      const double score = scale * query.dot(inputs[kQ], query.start, inputs[kK], key);
      const double probability = std::exp(score - log_sums[query.log_sum]);
      const double error = (sum_error + unit) * probability + rounding_error(inside, 0);
      query.add_scaled(errors[0], query.start, error, sizes[kV], key);
    }
  }
  return errors;
}

Arrays attention_gradient_errors(const Launch& launch, const Arrays& inputs, DType inside) {
  const double scale = launch.get<double>();
  const double unit = rounding_error(inside, 1);
  const double underflow = rounding_error(inside, 0);
  const Arrays sizes = magnitudes(inputs);
  Arrays errors = zeros_like(launch.outputs);
  for (const Query& query : all_queries(launch)) {
    const double log_sum = inputs[kLogSums][query.log_sum];
    const double share = probability_error(query, scale, sizes, log_sum) + unit;
    const double expected = query.dot(inputs[kDy], query.start, inputs[kY], query.start);
    const double expected_terms = query.dot(sizes[kDy], query.start, sizes[kY], query.start);
    for (const int64_t key : query.keys) {
      const double probability = std::exp(scale * query.dot(inputs[kQ], query.start, inputs[kK], key) - log_sum);
      const double error = share * probability + underflow;
      const double difference = std::abs(query.dot(inputs[kDy], query.start, inputs[kV], key) - expected);
      const double difference_error = kSumError * (query.dot(sizes[kDy], query.start, sizes[kV], key) + expected_terms);
      // The score's gradient has the errors of both its factors, and is then rounded itself.
      const double d_score_error =
          std::abs(scale) * ((error + unit * probability) * difference + probability * difference_error) + underflow;
      query.add_scaled(errors[kQ], query.start, d_score_error, sizes[kK], key);
      query.add_scaled(errors[kK], key, d_score_error, sizes[kQ], query.start);
      query.add_scaled(errors[kV], key, error, sizes[kDy], query.start);
    }
  }
  return errors;
}

}  // namespace traind::reference
