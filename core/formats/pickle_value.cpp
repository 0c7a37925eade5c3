#include "core/base/error.hpp"
#include "core/formats/pickle.hpp"

namespace mbridge::pickle {

Node::Node(Kind kind, std::string text, std::vector<Value> items)
    : kind(kind), text(std::move(text)), items(std::move(items)) {}

// Without recursion, since a pickle can nest as deep as it is long.
Node::~Node() {
  while (!items.empty()) {
    const Value last = std::move(items.back());
    items.pop_back();
    const auto* child = last.as<std::shared_ptr<Node>>();
    if (child == nullptr || child->use_count() != 1) continue;
    for (Value& grandchild : (*child)->items) items.push_back(std::move(grandchild));
    (*child)->items.clear();
  }
}

Node* Value::node() const {
  const auto* pointer = as<std::shared_ptr<Node>>();
  return pointer != nullptr ? pointer->get() : nullptr;
}

bool Value::is(Kind kind) const { return node() != nullptr && node()->kind == kind; }

int64_t Value::integer() const {
  if (as<int64_t>() == nullptr) fail("an integer is missing");
  return *as<int64_t>();
}

const std::string& Value::text() const {
  if (!is(Kind::text)) fail("a string is missing");
  return node()->text;
}

const std::vector<Value>& Value::items() const {
  if (!is(Kind::tuple) && !is(Kind::list) && !is(Kind::dict) && !is(Kind::persistent)) fail("a sequence is missing");
  return node()->items;
}

const Value& Value::at(size_t index) const {
  if (index >= items().size()) fail("a sequence is too short");
  return items()[index];
}

const Value& Value::find(std::string_view key) const {
  static const Value kNone;
  if (!is(Kind::dict)) fail("the dictionary that should hold \"{}\" is missing", key);
  const std::vector<Value>& entries = node()->items;
  for (size_t end = entries.size(); end >= 2; end -= 2) {
    if (entries[end - 2].is(Kind::text) && entries[end - 2].text() == key) return entries[end - 1];
  }
  return kNone;
}

std::string_view Value::global_name() const {
  const Value& global = is(Kind::object) ? node()->items[0] : *this;
  return global.is(Kind::global) ? std::string_view(global.node()->text) : std::string_view();
}

const Value& Value::arguments() const {
  if (!is(Kind::object)) fail("an object is missing");
  return node()->items[1];
}

const Value& Value::state() const {
  if (!is(Kind::object)) fail("an object is missing");
  return node()->items[2];
}

}  // namespace mbridge::pickle
