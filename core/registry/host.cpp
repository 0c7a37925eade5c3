#include "core/registry/host.hpp"

#include <cmath>
#include <limits>
#include <span>

#include "core/base/json.hpp"
#include "core/base/text.hpp"
#include "core/registry/architecture.hpp"

struct mb_call {
  std::array<mbridge::Json, 2> settings{mbridge::Json::object(), mbridge::Json::object()};
  const mbridge::FormChooser* choose = nullptr;
  mbridge::Description description;
  std::vector<std::string> refusals;
  std::optional<std::string> failure;
};

namespace mbridge {
namespace {

static_assert(kMaxRank == MB_MAX_RANK);
constexpr size_t kMaxTensors = 1'000'000;
constexpr size_t kMaxPieces = 2'000'000;

// No exception may cross into the plugin.
template <class Body>
int32_t guarded(mb_call* call, const Body& body) noexcept {
  try {
    return call->failure ? -1 : static_cast<int32_t>(body());
  } catch (const std::exception& error) {
    call->failure = error.what();
    return -1;
  }
}

Dims read_dims(int32_t rank, const int64_t* values) {
  Dims dims;
  for (int axis = 0; axis < rank; ++axis) dims.push_back(axis < kMaxRank ? values[axis] : 0);
  element_count(dims);
  return dims;
}

const Json* find_setting(const Json& root, const char* path) {
  const Json* node = &root;
  for (const std::string& part : split(path, '/')) {
    const auto index = static_cast<size_t>(parse_integer(part).value_or(-1));
    if (node->is_array() && index < node->size()) {
      node = &(*node)[index];
    } else if (node->contains(part)) {
      node = &(*node)[part];
    } else {
      return nullptr;
    }
  }
  return node;
}

mb_value to_value(const Json* json) {
  constexpr size_t kSize = sizeof(mb_value);
  if (json == nullptr) return {kSize, MB_ABSENT};
  if (json->is_null()) return {kSize, MB_NULL};
  if (json->is_boolean()) return {kSize, MB_BOOL, json->get<bool>() ? 1 : 0};
  if (json->is_number_integer() && json->get<double>() < 0x1p62) return {kSize, MB_INTEGER, json->get<int64_t>()};
  if (json->is_number()) return {kSize, MB_REAL, 0, json->get<double>()};
  if (json->is_string()) return {kSize, MB_TEXT, 0, 0, json->get_ref<const std::string&>().c_str()};
  // This is how transformers 5 writes infinity.
  if (member(*json, "__float__") == "Infinity") return {kSize, MB_REAL, 0, std::numeric_limits<double>::infinity()};
  return {kSize, json->is_array() ? MB_LIST : MB_OBJECT, static_cast<int64_t>(json->size())};
}

Json to_json(const mb_value& value) {
  switch (value.kind) {
    case MB_BOOL: return value.integer != 0;
    case MB_INTEGER: return value.integer;
    case MB_REAL: return value.real;
    case MB_TEXT: return value.text != nullptr ? value.text : "";
    case MB_LIST: return Json::array();
    case MB_OBJECT: return Json::object();
    default: return nullptr;
  }
}

size_t add_tensor(mb_call& call, int side, TensorInfo tensor) {
  std::vector<TensorInfo>& tensors = call.description.mapping->tensors[side];
  if (tensors.size() == kMaxTensors) fail("the model is past the limit of {} tensors", kMaxTensors);
  tensors.push_back(std::move(tensor));
  return tensors.size() - 1;
}

size_t add_hf_tensor(mb_call& call, const mb_hf_tensor& raw) {
  Description& description = call.description;
  if (raw.role == MB_DERIVED) {
    description.derived.push_back(read_name(raw.name));
    return INT32_MAX;
  }
  const TensorInfo tensor{read_name(raw.name), read_dims(raw.rank, raw.shape)};
  if (raw.role == MB_COPY) {
    const auto original = static_cast<uint32_t>(raw.copy_of);
    if (original >= description.hf_tensors().size() || description.hf_tensors()[original].shape != tensor.shape) {
      fail("{} is declared a copy of a tensor that is unlike it", tensor.name);
    }
    description.copies.push_back({static_cast<uint32_t>(description.hf_tensors().size()), original});
  }
  return add_tensor(call, kHf, tensor);
}

size_t add_parameter(mb_call& call, const mb_parameter& raw) {
  const TensorInfo tensor{read_name(raw.name), read_dims(raw.rank, raw.shape)};
  ParameterTraits traits{raw.other_name != nullptr ? raw.other_name : "", raw.parallel_axis, raw.flags, {}};
  if (traits.row_axis() >= raw.rank || raw.parallel_axis >= raw.rank || element_count(tensor.shape) == 0) {
    fail("{} is empty, or has too few axes", tensor.name);
  }
  int64_t rows = 0;
  for (const mb_section& section : std::span(raw.sections, std::max(raw.section_count, 0))) {
    traits.sections.push_back({section.rows, section.name != nullptr ? section.name : ""});
    rows += element_count({section.rows});
  }
  if (traits.sections.empty()) traits.sections.push_back({rows = tensor.shape[traits.row_axis()], ""});
  if (rows != tensor.shape[traits.row_axis()]) fail("the sections of {} do not add up to its rows", tensor.name);
  call.description.traits.push_back(std::move(traits));
  return add_tensor(call, kMegatron, tensor);
}

View read_view(const mb_view& raw, const Dims& size, const std::vector<TensorInfo>& tensors) {
  if (static_cast<size_t>(raw.tensor) >= tensors.size()) fail("a piece names a tensor that was not declared");
  const TensorInfo& tensor = tensors[raw.tensor];
  View view{.tensor = static_cast<uint32_t>(raw.tensor)};
  for (int axis = 0; axis < tensor.shape.rank(); ++axis) view.origin.push_back(raw.origin[axis]);
  unsigned axes_used = 0;
  for (int k = 0; k < size.rank(); ++k) {
    const bool valid =
        raw.axis[k] >= 0 && raw.axis[k] < tensor.shape.rank() && (axes_used >> raw.axis[k] & 1) == 0 && raw.step[k] > 0;
    if (!valid) fail("a piece of {} has a wrong axis or step", tensor.name);
    element_count({size[k], raw.step[k]});
    axes_used |= 1U << raw.axis[k];
    view.axis[k] = static_cast<int8_t>(raw.axis[k]);
    view.step[k] = raw.step[k];
  }
  if (!lies_within(view.bounds(size), tensor.shape)) fail("a piece reaches outside {}", tensor.name);
  return view;
}

size_t add_piece(mb_call& call, const mb_piece& raw) {
  Mapping& mapping = *call.description.mapping;
  Piece piece{read_dims(raw.rank, raw.size), {}};
  if (element_count(piece.size) == 0) return 0;
  if (mapping.pieces.size() == kMaxPieces) fail("the model is past the limit of {} pieces", kMaxPieces);
  for (const int side : {kHf, kMegatron})
    piece.views[side] = read_view(raw.views[side], piece.size, mapping.tensors[side]);
  mapping.pieces.push_back(piece);
  return 0;
}

size_t set_offset(mb_call& call, int32_t parameter, double offset) {
  if (static_cast<size_t>(parameter) >= call.description.traits.size() || !std::isfinite(offset))
    fail("it gave an offset that is not finite, or to a parameter that was not declared");
  ParameterTraits& traits = call.description.traits[parameter];
  traits.offset = offset;
  traits.flags |= MB_FLOAT32;
  return 0;
}

size_t add_module(mb_call& call, const mb_module& raw) {
  if (static_cast<size_t>(raw.experts) > kMaxTensors) fail("the model is past the limit of {} experts", kMaxTensors);
  call.description.modules.push_back({read_name(raw.name), raw.experts, raw.outside_engine != 0});
  return 0;
}

Description::Images read_images(const DescribedOp& op) {
  const auto count = [&](const char* name, double least) {
    const auto found = op.options.find(name);
    const double value = found != op.options.end() && found->second.size() == 1 ? found->second[0] : -1;
    if (!(value >= least && value <= INT32_MAX)) fail("its patches lack a valid {}", name);
    return static_cast<int32_t>(value);
  };
  return {count("token", 0), count("width", 1), count("merge", 1)};
}

size_t add_op(mb_call& call, const mb_op& raw) {
  std::vector<DescribedOp>& ops = *call.description.ops;
  if (ops.size() == kMaxTensors) fail("the model is past the limit of {} ops", kMaxTensors);
  const auto list = [](const auto* values, int32_t count) {
    if (count < 0 || (count > 0 && values == nullptr)) fail("it gave an op a list that is not there");
    return std::vector(values, values + count);
  };
  DescribedOp op{read_name(raw.name), raw.place != nullptr ? raw.place : "", list(raw.inputs, raw.input_count),
                 list(raw.parameters, raw.parameter_count)};
  for (const mb_option& option : list(raw.options, raw.option_count))
    op.options[read_name(option.name)] = list(option.values, option.count);
  if (op.name == "patches") call.description.images = read_images(op);
  ops.push_back(std::move(op));
  return ops.size() - 1;
}

// A form is asked about for each layer, and the first answer stands: a file that mixes forms then fails to match.
bool has_form(mb_call& call, const std::string& form, const std::string& sign, bool usual) {
  const auto [entry, is_new] = call.description.forms.try_emplace(form);
  if (is_new) entry->second = *call.choose ? (*call.choose)(form, sign, usual) : usual;
  return entry->second;
}

}  // namespace

const mb_host& host_table() {
  static const mb_host table{
      .struct_size = sizeof(mb_host),
      .abi_major = MB_ABI_MAJOR,
      .fail =
          [](mb_call* call, const char* message) {
            guarded(call, [&] { return call->failure.emplace(read_name(message)).size(); });
          },
      .refuse =
          [](mb_call* call, const char* message) {
            guarded(call, [&] { return call->refusals.emplace_back(read_name(message)).size(); });
          },
      .get =
          [](mb_call* call, int32_t side, const char* path, mb_value* value) {
            mb_value found = to_value(nullptr);
            guarded(call, [&] { return (found = to_value(find_setting(call->settings.at(side), path))).kind; });
            found.struct_size = value->struct_size;
            std::memcpy(value, &found, std::min(value->struct_size, sizeof found));
          },
      .set =
          [](mb_call* call, int32_t side, const char* path, const mb_value* value) {
            guarded(call, [&] {
              return (call->settings.at(side)[Json::json_pointer("/" + read_name(path))] = to_json(read_sized(value)))
                  .size();
            });
          },
      .has_form =
          [](mb_call* call, const char* form, const char* sign, int32_t usual) {
            return guarded(call, [&] { return has_form(*call, read_name(form), read_name(sign), usual != 0); });
          },
      .add_hf_tensor =
          [](mb_call* call, const mb_hf_tensor* raw) {
            return guarded(call, [&] { return add_hf_tensor(*call, read_sized(raw)); });
          },
      .add_parameter =
          [](mb_call* call, const mb_parameter* raw) {
            return guarded(call, [&] { return add_parameter(*call, read_sized(raw)); });
          },
      .add_piece = [](mb_call* call,
                      const mb_piece* raw) { guarded(call, [&] { return add_piece(*call, read_sized(raw)); }); },
      .add_module = [](mb_call* call,
                       const mb_module* raw) { guarded(call, [&] { return add_module(*call, read_sized(raw)); }); },
      .add_op = [](mb_call* call,
                   const mb_op* raw) { return guarded(call, [&] { return add_op(*call, read_sized(raw)); }); },
      .set_offset = [](mb_call* call, int32_t parameter,
                       double offset) { guarded(call, [&] { return set_offset(*call, parameter, offset); }); },
  };
  return table;
}

Json Architecture::translate(const Json& from, int to, std::vector<std::string>& refusals,
                             const FormChooser& choose) const {
  mb_call call;
  call.choose = &choose;
  call.settings[1 - to] = from;
  callbacks.translate(callbacks.user, &call, to);
  if (call.failure) fail("{}", *call.failure);
  refusals.insert(refusals.end(), call.refusals.begin(), call.refusals.end());
  return std::move(call.settings[to]);
}

Description Architecture::describe(const Json& megatron_settings, const FormChooser& choose) const {
  mb_call call;
  call.settings[kMegatron] = megatron_settings;
  call.choose = &choose;
  callbacks.describe(callbacks.user, &call);
  try {
    if (call.failure) fail("{}", *call.failure);
    if (!call.refusals.empty()) fail("{}", list_some(call.refusals));
    if (call.description.parameters().empty()) fail("it declares no parameter");
    check_coverage(call.description);
    const auto is_score = [](const TensorInfo& tensor) { return tensor.name.ends_with("score.weight"); };
    if (member(megatron_settings, "task_type") == "seq_cls" &&
        std::ranges::none_of(call.description.hf_tensors(), is_score))
      fail("it has no head for sequence classification. The SDK's `embeddings` block gives one.");
  } catch (const Error& error) {
    fail("the plugin {} cannot describe this {} model: {}", plugin_file, model_type, error.what());
  }
  return std::move(call.description);
}

}  // namespace mbridge
