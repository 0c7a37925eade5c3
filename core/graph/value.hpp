#pragma once

#include "core/graph/executor.hpp"

namespace mbridge::graph {

// The gradient of one op's result. Views of that result write their columns in place, so cutting costs no copy.
class Gradient {
 public:
  explicit Gradient(const Tensor& result) : result_(result) {}

  // All of it, for the op that made the result. It is zero where nothing was added.
  Array take(Executor& executor);

 private:
  friend class Contribution;
  friend struct Port;

  Tensor part(const Tensor& view) const;
  bool claim(const Tensor& view);
  void zero_the_rest(Executor& executor);

  Tensor result_;
  Array array_;
  std::vector<char> written_;  // by column of a row
};

// Where the gradient of a value goes. It does not keep the value's memory in use.
struct Port {
  Tensor view;
  std::shared_ptr<Gradient> gradient;  // null if nothing before the value is trained

  explicit operator bool() const { return gradient != nullptr; }

  // Adds a gradient that exists already, and shares its memory if it is the first.
  void add(Executor& executor, const Array& array) const;
};

// What one backward op gives to an input. The op writes `to`, or adds to it if `adds`; then commit() is called.
class Contribution {
 public:
  Contribution(Executor& executor, const Port& port, bool can_add = false);
  void commit();

  Tensor to;
  bool adds = false;

 private:
  Executor& executor_;
  Array apart_;
  Tensor total_;
};

// How tensor parallelism spreads a value: each rank has some tokens, all of it, some columns, or some whole heads.
// The gradient of a value that every rank has is the sum of theirs.
enum class Spread : uint8_t { tokens, whole, columns, heads };

struct Routing;

struct Value : Array {
  std::shared_ptr<Gradient> gradient;
  Spread spread = Spread::tokens;
  std::vector<int64_t> sections;
  std::shared_ptr<const Routing> routing;  // of a choice of experts, and of rows that have been dispatched

  // If set, the backward pass calls this rather than keep the memory.
  std::function<Array()> remake;

  // If set, the value is still on its way from other ranks, and this gives it.
  std::function<Value()> await;

  // Or it is rows of experts that come in waves. Each wave is computed when it is first asked for, so one can go
  // through its experts while the others travel.
  std::vector<std::function<Value()>> waves;

  Port port() const { return {*this, gradient}; }
  Value viewed(const Tensor& part) const;

  // For the backward pass.
  std::function<Array()> saved() const;
};

// Calls `make` the first time, and from then on keeps only its result.
std::function<Value()> once(std::function<Value()> make);

}  // namespace mbridge::graph
