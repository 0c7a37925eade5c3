#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include "mbridge/call.hpp"

namespace mbridge::sdk {

using Shape = std::vector<int64_t>;

// A tensor, or a strided part of one.
class View {
 public:
  View(int32_t tensor, Shape shape) : view_{tensor}, size_(std::move(shape)) {
    for (size_t k = 0; k < size_.size(); ++k) {
      view_.axis[k] = static_cast<int32_t>(k);
      view_.step[k] = 1;
    }
  }

  // `count` rows from `first`, `step` apart.
  View rows(int64_t first, int64_t count, int32_t step = 1) const {
    View part = *this;
    part.view_.origin[view_.axis[0]] += first * view_.step[0];
    part.view_.step[0] *= step;
    part.size_.at(0) = count;
    return part;
  }

  // One position of the first axis, such as an expert.
  View operator[](int64_t index) const {
    View part = rows(index, 1);
    std::rotate(part.view_.axis, part.view_.axis + 1, part.view_.axis + MB_MAX_RANK);
    std::rotate(part.view_.step, part.view_.step + 1, part.view_.step + MB_MAX_RANK);
    part.size_.erase(part.size_.begin());
    return part;
  }

  // With an axis and the next one swapped.
  View transposed(size_t axis = 0) const {
    View swapped = *this;
    std::swap(swapped.size_.at(axis), swapped.size_.at(axis + 1));
    std::swap(swapped.view_.axis[axis], swapped.view_.axis[axis + 1]);
    std::swap(swapped.view_.step[axis], swapped.view_.step[axis + 1]);
    return swapped;
  }

  const Shape& size() const { return size_; }
  const mb_view& raw() const { return view_; }

 private:
  mb_view view_;
  Shape size_;
};

// Which of a weight's axes, [out, in] after any experts, tensor parallelism cuts.
enum class Split { none = -1, rows = 0, columns = 1 };

struct Parameter {
  std::string name;
  Shape shape;
  Split split = Split::none;
  uint32_t flags = 0;
  std::vector<mb_section> sections;
  std::string other_name;
  double offset = 0;  // Megatron's value less Hugging Face's
};

// The result of an op of the forward pass.
struct Value {
  int32_t id = -1;
};

struct Option {
  Option(const char* name, double value) : name(name), values{value} {}
  Option(const char* name, int64_t value) : Option(name, static_cast<double>(value)) {}
  Option(const char* name, bool value) : Option(name, value ? 1.0 : 0.0) {}
  Option(const char* name, std::vector<double> values) : name(name), values(std::move(values)) {}

  const char* name;
  std::vector<double> values;
};

// A place in the model: a prefix of names on each side.
class Scope : public Call {
 public:
  using Call::Call;

  Scope at(const std::string& hf_prefix, const std::string& megatron_prefix) const {
    Scope inner = *this;
    inner.hf_ += hf_prefix;
    inner.megatron_ += megatron_prefix;
    return inner;
  }

  // Begins a layer: the unit of recomputation and of pipeline stages. `index` selects its per-layer settings.
  Scope layer(const std::string& hf_prefix, const std::string& megatron_prefix, int64_t index) const {
    Scope inner = at(hf_prefix, megatron_prefix);
    inner.layer_index_ = index;
    inner.op("layer");
    return inner;
  }
  int64_t layer_index() const { return layer_index_; }

  // These begin a block of a vision tower, or of what turns its results into tokens. Each is a unit of recomputation,
  // and a recipe freezes the two kinds apart.
  Scope part_of_tower(const std::string& hf_prefix, const std::string& megatron_prefix) const {
    return at(hf_prefix, megatron_prefix).marked("tower");
  }
  Scope part_of_aligner(const std::string& hf_prefix, const std::string& megatron_prefix) const {
    return at(hf_prefix, megatron_prefix).marked("aligner");
  }

  // The residual stream, which each block reads and adds to. All scopes of a model share it.
  Value& hidden() const { return *hidden_; }

  // ops.hpp has a function for each op.
  Value op(const std::string& name, const std::vector<Value>& inputs = {}, const std::vector<View>& parameters = {},
           const std::vector<Option>& options = {}) const {
    std::vector<int32_t> numbers;
    std::vector<mb_option> raw_options(options.size());
    numbers.reserve(inputs.size() + parameters.size());
    for (const Value& input : inputs) numbers.push_back(input.id);
    for (const View& each : parameters) numbers.push_back(each.raw().tensor);
    std::transform(options.begin(), options.end(), raw_options.begin(), [](const Option& option) {
      return mb_option{option.name, static_cast<int32_t>(option.values.size()), option.values.data()};
    });
    const mb_op raw{sizeof raw,
                    name.c_str(),
                    hf_.c_str(),
                    static_cast<int32_t>(inputs.size()),
                    numbers.data(),
                    static_cast<int32_t>(parameters.size()),
                    numbers.data() + inputs.size(),
                    static_cast<int32_t>(options.size()),
                    raw_options.data()};
    return {checked(host_.add_op(call_, &raw))};
  }

  int64_t size(const std::string& setting) const { return megatron(setting).count(); }
  bool has(const std::string& setting) const { return megatron(setting).flag(); }
  const std::string& hf_prefix() const { return hf_; }

  bool has_form(const std::string& form, const std::string& sign, bool usual) const {
    return checked(host_.has_form(call_, form.c_str(), (hf_ + sign).c_str(), usual ? 1 : 0)) != 0;
  }

  View tensor(const std::string& name, const Shape& shape) const { return add_hf_tensor(name, shape, MB_WEIGHT, 0); }
  void copy(const std::string& name, const View& original) const {
    add_hf_tensor(name, original.size(), MB_COPY, original.raw().tensor);
  }
  void derived(const std::string& name) const { add_hf_tensor(name, {}, MB_DERIVED, 0); }

  View parameter(const Parameter& p) const {
    const std::string name = megatron_ + p.name;
    const std::string other_name = megatron_ + p.other_name;
    mb_parameter raw{sizeof raw, name.c_str(), p.other_name.empty() ? nullptr : other_name.c_str()};
    raw.rank = fill(p.shape, raw.shape);
    raw.parallel_axis = static_cast<int32_t>(p.split) + (p.split != Split::none && (p.flags & MB_EXPERTS) != 0 ? 1 : 0);
    raw.flags = p.flags;
    raw.section_count = static_cast<int32_t>(p.sections.size());
    raw.sections = p.sections.data();
    const int32_t number = checked(host_.add_parameter(call_, &raw));
    if (p.offset != 0) host_.set_offset(call_, number, p.offset);
    return {number, p.shape};
  }

  // The two views hold the same elements.
  void pair(const View& hf_view, const View& megatron_view) const {
    if (hf_view.size() != megatron_view.size())
      throw std::logic_error("views of unequal sizes are paired under " + hf_);
    mb_piece piece{sizeof piece};
    piece.rank = fill(hf_view.size(), piece.size);
    piece.views[MB_HF] = hf_view.raw();
    piece.views[MB_MEGATRON] = megatron_view.raw();
    host_.add_piece(call_, &piece);
  }

  // A tensor that is the same on both sides. `same` returns the Hugging Face one, and `weight` Megatron's, for ops.
  struct Both {
    View hf;
    View megatron;
  };
  Both both(const std::string& hf_name, const Parameter& p) const {
    Both views{tensor(hf_name, p.shape), parameter(p)};
    pair(views.hf, views.megatron);
    return views;
  }
  View same(const std::string& hf_name, const Parameter& p) const { return both(hf_name, p).hf; }
  View weight(const std::string& hf_name, const Parameter& p) const { return both(hf_name, p).megatron; }

  // A tensor that the forward pass has no use for, such as one of a vision tower. It is converted, and kept in
  // training.
  void carry(const std::string& name, const Shape& shape) const { op("carry", {}, {weight(name, {name, shape})}); }

  // Megatron's loader wants an `_extra_state` for each Transformer Engine module, and for a few others.
  void module(const std::string& name, int64_t experts = 0, bool outside_engine = false) const {
    const std::string full_name = megatron_ + name;
    const mb_module raw{sizeof raw, full_name.c_str(), experts, outside_engine ? 1 : 0};
    host_.add_module(call_, &raw);
  }

 private:
  Scope marked(const char* marker) const {
    op(marker);
    return *this;
  }

  static int32_t checked(int32_t result) {
    if (result < 0) throw std::runtime_error("the host has ended the call");
    return result;
  }

  static int32_t fill(const Shape& shape, int64_t* out) {
    if (shape.size() > MB_MAX_RANK) throw std::logic_error("a tensor has too many axes");
    std::copy(shape.begin(), shape.end(), out);
    return static_cast<int32_t>(shape.size());
  }

  View add_hf_tensor(const std::string& name, const Shape& shape, int32_t role, int32_t copy_of) const {
    const std::string full_name = hf_ + name;
    mb_hf_tensor raw{sizeof raw, full_name.c_str()};
    raw.rank = fill(shape, raw.shape);
    raw.role = role;
    raw.copy_of = copy_of;
    return {checked(host_.add_hf_tensor(call_, &raw)), shape};
  }

  std::string hf_;
  std::string megatron_;
  int64_t layer_index_ = 0;
  std::shared_ptr<Value> hidden_ = std::make_shared<Value>();
};

}  // namespace mbridge::sdk
