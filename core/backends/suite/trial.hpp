#pragma once

#include <map>
#include <optional>
#include <random>
#include <set>
#include <vector>

#include "core/graph/device/backend.hpp"
#include "core/registry/op_definition.hpp"

namespace mbridge::suite {

// A case as it is written: "norm bf16 tokens=37 width=1000 residual=1".
class Case {
 public:
  explicit Case(const std::string& text);

  double number(const std::string& key, std::optional<double> otherwise = std::nullopt);
  int64_t size(const std::string& key, std::optional<int64_t> otherwise = std::nullopt);
  bool flag(const std::string& key) { return size(key, 0) != 0; }
  std::vector<int32_t> sizes(const std::string& key);  // "5,0,64"; empty if absent
  int choice(const std::string& key, const std::vector<std::string>& choices,
             std::optional<int> otherwise = std::nullopt);
  std::vector<std::string> unread_keys() const;
  void refuse_unread_keys() const;

  std::string text, recipe;
  DType dtype = DType::bf16;
  std::shared_ptr<const OpDefinition> plugin_op;  // if the recipe names one

 private:
  const std::string* find(const std::string& key, bool required);

  std::map<std::string, std::string> settings_;
  std::set<std::string> read_;
};

struct Extents {
  int64_t rows, heads, width;
};

// Normally distributed values. A tensor with no dtype of its own has the case's, and its `pad` columns between rows.
struct Draw {
  float deviation = 1, mean = 0;
  std::optional<DType> dtype;
};

// A case's tensors and ops on one back end. The same case draws the same inputs on every back end.
class Trial {
 public:
  struct Slot {
    std::string name;
    Tensor tensor;
    Buffer buffer;
    std::vector<float> initial;  // repeated to fill the tensor; empty for a poisoned one
    bool is_input, is_result;

    // What an accumulator held before the ops added to it.
    double start() const { return is_input || initial.empty() ? 0 : initial[0]; }
  };

  Trial(Backend& backend, Stream& stream, Case& settings);

  Tensor input(const std::string& name, Extents extents, Draw draw = {});
  Tensor given(const std::string& name, Extents extents, DType dtype, std::vector<float> values);
  Tensor indices(const std::string& name, int64_t rows, const std::vector<int32_t>& values);
  Tensor output(const std::string& name, Extents extents, std::optional<DType> dtype = std::nullopt);
  Tensor accumulator(const std::string& name, const Tensor& like);
  Tensor temporary(Extents extents, std::optional<DType> dtype = std::nullopt);
  Tensor updated(const Tensor& last_input);  // makes it a result too

  std::vector<ops::Op> all_ops() const;
  const std::vector<Slot>& slots() const { return slots_; }
  std::vector<std::byte> download(const Slot& slot);

  std::mt19937 random{1};
  std::vector<ops::Op> set_up, forward, backward, wind_up;  // only the middle two are timed

 private:
  Slot& add(const std::string& name, Extents extents, std::optional<DType> dtype, std::vector<float> initial);

  Backend& backend_;
  Stream& stream_;
  DType dtype_;
  int64_t pad_;
  std::vector<Slot> slots_;
};

// Makes the tensors and ops that a case names.
void follow_recipe(Case& settings, Trial& trial);
void follow_plugin_recipe(Case& settings, Trial& trial);

// The documents and their number of tokens. `empty` more follow, as in a batch that has fewer than its bound.
std::pair<ops::Documents, int64_t> documents_of(Case& c, Trial& t);

}  // namespace mbridge::suite
