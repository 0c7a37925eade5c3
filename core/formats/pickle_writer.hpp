#pragma once

#include <string>
#include <string_view>
#include <unordered_map>

#include "core/base/box.hpp"
#include "core/formats/pickle_opcodes.hpp"

namespace mbridge::pickle {

// Writes protocol 2, the only one that PyTorch's `weights_only` loader reads. Calls follow the stack machine.
class Writer {
 public:
  Writer();

  Writer& op(Op op);
  Writer& boolean(bool value) { return op(value ? Op::newtrue : Op::newfalse); }
  Writer& integer(int64_t value);
  Writer& real(double value);
  Writer& text(std::string_view value);
  Writer& tuple_of(const Dims& values);

  // These are spelled out once, and referred to afterwards.
  Writer& word(std::string_view value);
  Writer& global(std::string_view module, std::string_view name);

  Writer& begin_dict() { return op(Op::empty_dict).op(Op::mark); }
  Writer& end_dict() { return op(Op::setitems); }

  // An instance whose state is the keys and values written in between.
  Writer& begin_object(std::string_view module, std::string_view name) { return instance(module, name).begin_dict(); }
  Writer& end_object() { return end_dict().op(Op::build); }
  Writer& instance(std::string_view module, std::string_view name) {
    return global(module, name).op(Op::empty_tuple).op(Op::newobj);
  }

  std::string finish();

 private:
  Writer& number(uint64_t value, size_t size);
  Writer& repeatable(const std::string& encoded);

  std::string bytes_;
  std::unordered_map<std::string, uint32_t> memo_;
};

}  // namespace mbridge::pickle
