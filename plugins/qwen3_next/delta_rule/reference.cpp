// The formula of definition.hpp and its gradient, token by token in double precision. It keeps every S.
#include <cmath>
#include <numeric>

#include "definition.hpp"

namespace delta_rule {
namespace {

using namespace mbridge::sdk;
using Numbers = std::vector<double>;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double dot(const Numbers& a, const Numbers& b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

Numbers read(const mb_tensor& x, int64_t row, int64_t head) {
  Numbers values(x.width);
  for (int64_t i = 0; i < x.width; ++i) values[i] = load(x, row, head, i);
  return values;
}

void write(const mb_tensor& x, int64_t row, int64_t head, const Numbers& values) {
  for (int64_t i = 0; i < x.width; ++i) store(x, row, head, i, static_cast<float>(values[i]));
}

double length(const Numbers& x) { return std::sqrt(dot(x, x) + kEpsilon); }

Numbers unit(Numbers x, double scale) {
  const double factor = scale / length(x);
  for (double& each : x) each *= factor;
  return x;
}

Numbers unit_gradient(const Numbers& x, double scale, Numbers dy) {
  const double size = length(x), along = dot(x, dy) / (size * size);
  for (size_t i = 0; i < x.size(); ++i) dy[i] = scale / size * (dy[i] - along * x[i]);
  return dy;
}

// One head in one document.
class Head {
 public:
  Head(const mb_run& run, int64_t document, int64_t head)
      : run_(run),
        head_(head),
        begin_(run.offsets[document]),
        rows_(run.inputs[kKey].width),
        columns_(run.inputs[kValue].width),
        memory_(run.state.width > 0 ? read(run.state, document, head) : Numbers(rows_ * columns_)) {
    for (int64_t t = begin_; t < run.offsets[document + 1]; ++t) step(t);
    if (run.state.width > 0) write(run.state, document, head, memory_);
  }

  // Adds to the gradients of each token's q and k, and of the head's two parameters.
  void differentiate(std::vector<Numbers>& dq, std::vector<Numbers>& dk, Numbers& dparameters) const {
    Numbers dmemory(memory_.size());
    for (int64_t n = std::ssize(tokens_) - 1; n >= 0; --n) {
      const Token& token = tokens_[n];
      const Numbers &q = token.q, &k = token.k, &r = token.r, &before = token.before;
      const int64_t t = begin_ + n;
      const double beta = token.beta, decay = std::exp(token.log_decay);
      const Numbers dy = read(run_.result_gradient, t, head_);
      Numbers dr(columns_);
      double dbeta = 0, ddecay = 0;
      for_each_element([&](int64_t i, int64_t j, int64_t at) {
        dq[n][i] += (decay * before[at] + beta * k[i] * r[j]) * dy[j];
        dmemory[at] += q[i] * dy[j];
        dk[n][i] += dmemory[at] * beta * r[j];
        dr[j] += dmemory[at] * beta * k[i];
        dbeta += dmemory[at] * k[i] * r[j];
      });
      for_each_element([&](int64_t i, int64_t j, int64_t at) {
        dk[n][i] -= decay * before[at] * dr[j];
        const double ddecayed = dmemory[at] - k[i] * dr[j];
        ddecay += ddecayed * before[at];
        dmemory[at] = decay * ddecayed;
      });
      const double dalpha = -ddecay * decay * rate() * sigmoid(token.raw_step);
      write(run_.input_gradients[kValue], t, head_, dr);
      write(run_.input_gradients[kBeta], t, head_, {dbeta * beta * (1 - beta)});
      write(run_.input_gradients[kAlpha], t, head_, {dalpha});
      dparameters[kALog] += ddecay * decay * token.log_decay;
      dparameters[kDtBias] += dalpha;
    }
  }

 private:
  struct Token {
    Numbers q, k, r, before;
    double beta, log_decay, raw_step;
  };

  double rate() const { return std::exp(double{load(run_.parameters[kALog], 0, head_)}); }

  template <class Visit>
  void for_each_element(const Visit& visit) const {
    for (int64_t at = 0; at < rows_ * columns_; ++at) visit(at / columns_, at % columns_, at);
  }

  void step(int64_t t) {
    const mb_tensor* in = run_.inputs;
    const int64_t key_head = head_ / (in[kValue].heads / in[kKey].heads);
    Token token{.q = unit(read(in[kQuery], t, key_head), 1 / std::sqrt(rows_)),
                .k = unit(read(in[kKey], t, key_head), 1),
                .r = read(in[kValue], t, head_),
                .before = memory_,
                .beta = sigmoid(load(in[kBeta], t, head_)),
                .raw_step = double{load(in[kAlpha], t, head_)} + load(run_.parameters[kDtBias], 0, head_)};
    token.log_decay = -rate() * (std::max(token.raw_step, 0.0) + std::log1p(std::exp(-std::abs(token.raw_step))));
    for (double& each : memory_) each *= std::exp(token.log_decay);
    for_each_element([&](int64_t i, int64_t j, int64_t at) { token.r[j] -= memory_[at] * token.k[i]; });
    Numbers y(columns_);
    for_each_element([&](int64_t i, int64_t j, int64_t at) {
      memory_[at] += token.beta * token.k[i] * token.r[j];
      y[j] += memory_[at] * token.q[i];
    });
    if (run_.backward == 0) return write(run_.result, t, head_, y);
    tokens_.push_back(std::move(token));
  }

  const mb_run& run_;
  int64_t head_, begin_, rows_, columns_;
  Numbers memory_;
  std::vector<Token> tokens_;
};

}  // namespace

void run_reference(const mb_run& run) {
  const mb_tensor &queries = run.inputs[kQuery], &keys = run.inputs[kKey];
  const int64_t heads = run.inputs[kValue].heads, group = heads / keys.heads;
  std::vector<Numbers> dparameters(heads, Numbers(2));
  for (int64_t document = 0; document < run.documents; ++document) {
    const int64_t begin = run.offsets[document], count = run.offsets[document + 1] - begin;
    for (int64_t key = 0; key < keys.heads; ++key) {
      std::vector<Numbers> dq(count, Numbers(keys.width)), dk = dq;
      for (int64_t h = key * group; h < (key + 1) * group; ++h) {
        const Head head(run, document, h);
        if (run.backward != 0) head.differentiate(dq, dk, dparameters[h]);
      }
      for (int64_t n = 0, t = begin; run.backward != 0 && n < count; ++n, ++t) {
        write(run.input_gradients[kQuery], t, key,
              unit_gradient(read(queries, t, key), 1 / std::sqrt(keys.width), dq[n]));
        write(run.input_gradients[kKey], t, key, unit_gradient(read(keys, t, key), 1, dk[n]));
      }
    }
  }
  for (int64_t h = 0; run.backward != 0 && h < heads; ++h) {
    for (const int p : {kALog, kDtBias}) {
      const mb_tensor& total = run.parameter_gradients[p];
      if (total.width > 0) write(total, 0, h, {load(total, 0, h) + dparameters[h][p]});
    }
  }
}

}  // namespace delta_rule
