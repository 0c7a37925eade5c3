#include "core/backends/suite/trial.hpp"

#include <algorithm>

#include "core/backends/reference/reference.hpp"
#include "core/base/error.hpp"
#include "core/base/text.hpp"

namespace mbridge::suite {
namespace {

// Large inputs repeat after a prime number of elements, so that no two rows or tiles are alike.
constexpr int64_t longest_draw = 1'000'003;
constexpr float accumulator_start = 0.25F;  // not zero, so that overwriting shows
constexpr uint8_t poison = 0xff;            // NaN in every float format

template <class... Args>
[[noreturn]] void refuse(const std::string& text, fmt::format_string<Args...> format, Args&&... args) {
  throw UsageError(fmt::format("case '{}': {}", printable(text), fmt::format(format, std::forward<Args>(args)...)));
}

size_t bytes_of(const Tensor& tensor) { return tensor.rows * tensor.row_stride * size_of(tensor.dtype); }

}  // namespace

Case::Case(const std::string& text) : text(text) {
  const auto words = split(trim(text), ' ');
  if (words.size() < 2 || (words[1] != "bf16" && words[1] != "fp32")) {
    refuse(text, "expected a recipe, bf16 or fp32, and then key=value settings");
  }
  recipe = words[0];
  dtype = words[1] == "bf16" ? DType::bf16 : DType::f32;
  for (size_t i = 2; i < words.size(); ++i) {
    const auto pair = split(words[i], '=');
    if (pair.size() != 2) refuse(text, "expected key=value, not '{}'", printable(words[i]));
    settings_[pair[0]] = pair[1];
  }
}

const std::string* Case::find(const std::string& key, bool required) {
  read_.insert(key);
  const auto found = settings_.find(key);
  if (found == settings_.end() && required) refuse(text, "{} is missing", key);
  return found == settings_.end() ? nullptr : &found->second;
}

double Case::number(const std::string& key, std::optional<double> otherwise) {
  const std::string* value = find(key, !otherwise);
  if (value == nullptr) return *otherwise;
  char* end = nullptr;
  const double number = std::strtod(value->c_str(), &end);
  if (value->empty() || *end != '\0') refuse(text, "{} is not a number", key);
  return number;
}

std::vector<int32_t> Case::sizes(const std::string& key) {
  std::vector<int32_t> sizes;
  const std::string* value = find(key, false);
  if (value == nullptr) return sizes;
  for (const std::string& part : split(*value, ',')) {
    const auto size = parse_integer(part);
    if (!size || *size < 0 || *size > INT32_MAX) refuse(text, "{} holds '{}', not a size", key, printable(part));
    sizes.push_back(static_cast<int32_t>(*size));
  }
  return sizes;
}

int64_t Case::size(const std::string& key, std::optional<int64_t> otherwise) {
  if (find(key, !otherwise) == nullptr) return *otherwise;
  const auto values = sizes(key);
  if (values.size() != 1) refuse(text, "{} takes one size", key);
  const bool may_be_zero = key == "tokens" || otherwise == 0;
  if (values[0] == 0 && !may_be_zero) refuse(text, "{} cannot be zero", key);
  return values[0];
}

int Case::choice(const std::string& key, const std::vector<std::string>& choices, std::optional<int> otherwise) {
  if (find(key, !otherwise) == nullptr) return *otherwise;
  const auto found = std::find(choices.begin(), choices.end(), *find(key, true));
  if (found == choices.end()) refuse(text, "{} is one of {}", key, list_some(choices));
  return static_cast<int>(found - choices.begin());
}

std::vector<std::string> Case::unread_keys() const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : settings_) {
    if (!read_.contains(key)) keys.push_back(key);
  }
  return keys;
}

void Case::refuse_unread_keys() const {
  for (const std::string& key : unread_keys())
    refuse(text, "{} is not among {}", printable(key), list_some({read_.begin(), read_.end()}, read_.size()));
}

Trial::Trial(Backend& backend, Stream& stream, Case& settings)
    : backend_(backend), stream_(stream), dtype_(settings.dtype), pad_(settings.size("pad", 0)) {}

Trial::Slot& Trial::add(const std::string& name, Extents extents, std::optional<DType> dtype,
                        std::vector<float> initial) {
  Tensor tensor = Tensor::dense(nullptr, dtype.value_or(dtype_), extents.rows, extents.heads, extents.width);
  if (!dtype) tensor.row_stride += pad_;
  Buffer buffer = backend_.allocate(bytes_of(tensor), Memory::device);
  tensor.data = buffer.get();
  stream_.fill(tensor.data, poison, bytes_of(tensor));

  const int64_t period = std::ssize(initial), size = size_of(tensor.dtype);
  std::vector<std::byte> encoded(period * size);
  const Tensor pattern = Tensor::dense(encoded.data(), tensor.dtype, 1, 1, period);
  for (int64_t i = 0; i < period; ++i) initial[i] = static_cast<float>(reference::at(pattern, i) = initial[i]);
  const int64_t row = tensor.heads * tensor.width, unbroken = tensor.row_stride == row ? tensor.count() : row;
  for (int64_t done = 0, length = 0; period > 0 && done < tensor.count(); done += length) {
    length = std::min(unbroken - done % unbroken, period - done % period);
    stream_.copy(buffer.get() + (done / row * tensor.row_stride + done % row) * size, &encoded[done % period * size],
                 length * size);
  }
  stream_.synchronize();
  return slots_.emplace_back(Slot{name, tensor, std::move(buffer), std::move(initial), false, false});
}

Tensor Trial::input(const std::string& name, Extents extents, Draw draw) {
  std::vector<float> values(std::min(longest_draw, extents.rows * extents.heads * extents.width));
  std::normal_distribution<float> normal;
  for (float& value : values) value = draw.mean + draw.deviation * normal(random);
  Slot& slot = add(name, extents, draw.dtype, std::move(values));
  slot.is_input = true;
  return slot.tensor;
}

Tensor Trial::given(const std::string& name, Extents extents, DType dtype, std::vector<float> values) {
  Slot& slot = add(name, extents, dtype, std::move(values));
  slot.is_input = true;
  return slot.tensor;
}

Tensor Trial::indices(const std::string& name, int64_t rows, const std::vector<int32_t>& values) {
  return given(name, {rows, 1, std::ssize(values) / rows}, DType::i32, {values.begin(), values.end()});
}

Tensor Trial::output(const std::string& name, Extents extents, std::optional<DType> dtype) {
  return updated(add(name, extents, dtype, {}).tensor);
}

Tensor Trial::accumulator(const std::string& name, const Tensor& like) {
  if (!like) return {};
  const std::vector<float> start(std::min(longest_draw, like.count()), accumulator_start);
  return updated(add(name, {like.rows, like.heads, like.width}, DType::f32, start).tensor);
}

Tensor Trial::temporary(Extents extents, std::optional<DType> dtype) { return add("", extents, dtype, {}).tensor; }

Tensor Trial::updated(const Tensor& last_input) {
  slots_.back().is_result = true;
  return last_input;
}

std::vector<ops::Op> Trial::all_ops() const {
  std::vector<ops::Op> all;
  for (const auto* pass : {&set_up, &forward, &backward, &wind_up}) all.insert(all.end(), pass->begin(), pass->end());
  return all;
}

std::vector<std::byte> Trial::download(const Slot& slot) {
  std::vector<std::byte> bytes(bytes_of(slot.tensor));
  stream_.copy(bytes.data(), slot.tensor.data, bytes.size());
  stream_.synchronize();
  return bytes;
}

}  // namespace mbridge::suite
