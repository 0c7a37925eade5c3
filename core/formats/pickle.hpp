#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/io/file.hpp"

// Python's pickle format, read as plain data. No global is looked up and nothing is called: an instance of any class
// is only a record of its name, arguments and state.
namespace mbridge::pickle {

constexpr uint64_t kMaxBytes = uint64_t{4} << 30;
constexpr size_t kMaxLiveValues = 32'000'000;

enum class Kind : uint8_t { text, bytes, tuple, list, dict, global, object, persistent };

struct Node;

// The accessors fail on a value of another type.
class Value {
 public:
  Value() = default;
  template <class T>
  explicit Value(T content) : content_(std::move(content)) {}

  template <class T>
  const T* as() const {
    return std::get_if<T>(&content_);
  }
  Node* node() const;
  bool is(Kind kind) const;
  bool is_none() const { return content_.index() == 0; }

  int64_t integer() const;
  const std::string& text() const;
  const std::vector<Value>& items() const;  // of a tuple or list; of a dict, keys and values in turn
  const Value& at(size_t index) const;
  const Value& find(std::string_view key) const;  // in a dict; None if it is absent

  // "module.name" of a global, or of the global that made an object. Otherwise empty.
  std::string_view global_name() const;
  const Value& arguments() const;  // of an object
  const Value& state() const;

 private:
  std::variant<std::monostate, bool, int64_t, double, std::shared_ptr<Node>> content_;
};

struct Node {
  Node(Kind kind, std::string text, std::vector<Value> items);
  ~Node();
  Node(const Node&) = delete;

  Kind kind;
  bool shared = false;
  int64_t memo_slot = -1;
  std::string text;
  std::vector<Value> items;  // of an object: what made it, its arguments, its state
};

// Sees each object when it is made and again when it gets its state, and may put a small value in its place.
// That keeps an index of a million records from filling memory.
using Condenser = std::function<std::optional<Value>(const Value& object)>;

class Document {
 public:
  explicit Document(const Bytes& bytes, const Condenser& condense = {});
  ~Document();
  Document(const Document&) = delete;

  const Value& root() const { return root_; }

 private:
  Value root_;
  std::vector<std::weak_ptr<Node>> shared_;  // the only nodes that can close a cycle
};

}  // namespace mbridge::pickle
