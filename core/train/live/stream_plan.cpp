#include "core/train/live/stream_plan.hpp"

#include <bit>

#include "core/bridge/megatron_names.hpp"
#include "core/bridge/quantised/output_formats.hpp"
#include "core/bridge/quantised/quantise.hpp"
#include "core/formats/hf_weights.hpp"
#include "core/io/crc.hpp"

namespace mbridge::live {
namespace {

// Tells which of a gatherer's elements a Hugging Face tensor is made of.
class Needs {
 public:
  Needs(const Description& description, const Gatherer& gatherer)
      : gatherer_(gatherer), pieces_(description.hf_tensors().size()) {
    for (const Piece& piece : description.mapping->pieces) pieces_[piece.views[kHf].tensor].push_back(&piece);
    for (const Description::Copy& copy : description.copies) pieces_[copy.tensor] = pieces_[copy.original];
    // A merge may have untied the head.
    for (const TensorInfo& parameter : description.parameters())
      held_.push_back(gatherer.find(gatherer.find(parameter.name) ? parameter.name : kEmbedding).value());
  }

  // Whether some of its rows need only some rows of the parameters.
  bool follows_rows(size_t tensor) const {
    return std::ranges::all_of(pieces_[tensor], [](const Piece* piece) {
      return std::ranges::all_of(piece->views, [](const View& view) { return view.axis[0] == 0 && view.step[0] == 1; });
    });
  }

  // Widens `needs`, by unit. Without a `band` of rows, they get whole units.
  void add(size_t tensor, const Box* band, std::map<uint32_t, Need>& needs) const {
    for (const Piece* piece : pieces_[tensor]) {
      const size_t held = held_[piece->views[kMegatron].tensor];
      Box box = piece->views[kMegatron].bounds(piece->size);
      if (band != nullptr) {
        const Box in_tensor = piece->views[kHf].bounds(piece->size);
        if (!overlaps(in_tensor, *band)) continue;
        const Box common = intersection(in_tensor, *band);
        box.offset[0] += common.offset[0] - in_tensor.offset[0];
        box.size[0] = common.size[0];
      }
      for (auto [unit, last] = gatherer_.holdings().units_of(held, box); unit < last; ++unit) {
        const Need more = band != nullptr ? Need{unit, box.offset[0], box.offset[0] + box.size[0]} : Need{unit};
        Need& need = needs.try_emplace(unit, more).first->second;
        need = {unit, std::min(need.begin, more.begin), std::max(need.end, more.end)};
      }
    }
  }

  uint64_t bytes_of(uint32_t unit) const {
    const HeldTensor& tensor = gatherer_.holdings().tensors()[gatherer_.holdings().tensor_of(unit)];
    return tensor.bytes() / (tensor.has_experts ? tensor.shape[0] : 1);
  }

 private:
  const Gatherer& gatherer_;
  std::vector<std::vector<const Piece*>> pieces_;  // by tensor
  std::vector<size_t> held_;                       // by parameter
};

}  // namespace

StreamPlan::StreamPlan(StreamParts given, const StreamOptions& options) : parts(std::move(given)) {
  if (options.bucket_bytes == 0) throw UsageError("a bucket must have at least one byte");
  if (!std::has_single_bit(options.alignment))
    throw UsageError(fmt::format("the alignment of tensors must be a power of two, not {}", options.alignment));
  conversion = {.dtype = options.dtype, .quantise = options.quantise, .max_shard_bytes = options.max_shard_bytes};
  conversion.output.threads = copying_threads(options.threads);
  if (options.content == Content::adapter) {
    if (!parts.adapter) fail("{} has no adapter to send or save", parts.model.checkpoint.name);
    if (!options.base_name.empty()) conversion.recorded["hf_model"] = options.base_name;
    output = plan_adapter_export(parts.adapter, options.peft, conversion);
  } else {
    plan_model(options);
  }
  side_files = output.side_files;
  std::erase_if(side_files, [](const SideFile& file) { return file.name == kSafetensorsIndex; });

  // Two rounds are staged at once, and count towards the memory of two buckets.
  const uint64_t round_bytes = gathers ? options.bucket_bytes / 8 : 0;
  plan_buckets(options, options.bucket_bytes - round_bytes);
  plan_rounds(round_bytes);

  std::string text = fmt::format("{} {}", static_cast<int>(options.content), options.bucket_bytes);
  for (const TensorInfo& tensor : source().tensors()) (text += tensor.name) += static_cast<char>(tensor.dtype);
  fingerprint = mbridge::fingerprint(text);
}

void StreamPlan::plan_model(const StreamOptions& options) {
  Model& model = parts.model;
  gathers = parts.gatherer && !parts.gatherer->is_view();
  if (options.content == Content::merged && parts.adapter)
    model = merged_model(std::move(model), parts.adapter, {.threads = conversion.output.threads});
  if (std::optional<Model> unfused = quantised::unfused_for_format(model, conversion)) model = std::move(*unfused);
  if (gathers && !options.quantise.empty() &&
      (options.quantise == quantised::kSourceFormat ||
       quantised::output_format(options.quantise, false).encoding.scheme.outer != OuterScale::none)) {
    throw UsageError(fmt::format(
        "weights that lie on several ranks or on a device cannot be quantised as {} on the way. Use fp8, or save them "
        "and run `mbridge quantize`.",
        options.quantise));
  }
  output = plan_export(model, conversion);
  if (parts.adapter && options.content == Content::merged) add_inputs(*parts.adapter, output);
}

void StreamPlan::plan_buckets(const StreamOptions& options, uint64_t capacity) {
  for (size_t i = 0; i < source().tensors().size(); ++i) {
    const TensorInfo& tensor = source().tensor(i);
    const int64_t alignment = std::max<int64_t>(static_cast<int64_t>(options.alignment), size_of(tensor.dtype));
    uint64_t offset = buckets.empty() ? 0 : round_up(static_cast<int64_t>(buckets.back().bytes), alignment);
    if (buckets.empty() || offset + tensor.bytes() > capacity) {
      buckets.push_back({.first = i});
      offset = 0;
    }
    buckets.back().offsets.push_back(offset);
    buckets.back().bytes = offset + tensor.bytes();
    if (buckets.back().bytes <= options.bucket_bytes) usual_bytes = std::max(usual_bytes, buckets.back().bytes);
  }
}

void StreamPlan::plan_rounds(uint64_t capacity) {
  const auto* encoded = dynamic_cast<const quantised::EncodedSource*>(output.source.get());
  if (gathers && encoded != nullptr) encoded->read_no_weight_ahead();
  const auto needs = gathers ? std::make_optional<Needs>(parts.model.description, *parts.gatherer) : std::nullopt;
  const bool is_dora = parts.adapter && parts.adapter->is_dora;  // whose norms need more than is read
  for (const BucketPlan& bucket : buckets) {
    std::vector<Round>& of_bucket = rounds.emplace_back(1);
    std::map<uint32_t, Need> taken;
    uint64_t filled = 0;
    const auto end_round = [&] {
      for (const auto& [unit, need] : std::exchange(taken, {})) of_bucket.back().needs.push_back(need);
      if (!of_bucket.back().boxes.empty()) of_bucket.emplace_back();
      filled = 0;
    };
    for (size_t i = bucket.first; i < bucket.first + bucket.offsets.size(); ++i) {
      const TensorInfo& tensor = source().tensor(i);
      const Box whole = Box::whole(tensor.shape);
      const size_t value = gathers && encoded != nullptr ? encoded->value_of(i) : i;
      const bool is_plain = encoded == nullptr || encoded->is_plain(i);
      if (gathers && tensor.bytes() > capacity && is_plain && !is_dora && needs->follows_rows(value)) {
        const int64_t row = element_count(tensor.shape) / tensor.shape[0];
        for_each_tile(whole, std::max<int64_t>(static_cast<int64_t>(capacity) / size_of(tensor.dtype), row),
                      [&](const Box& band) {
                        end_round();
                        of_bucket.back().boxes.emplace_back(i, band);
                        needs->add(value, &band, taken);
                      });
        end_round();
        continue;
      }
      std::map<uint32_t, Need> own;
      if (gathers) needs->add(value, nullptr, own);
      const auto new_bytes = [&] {
        uint64_t bytes = 0;
        for (const auto& [unit, need] : own) bytes += taken.contains(unit) ? 0 : needs->bytes_of(unit);
        return bytes;
      };
      if (const uint64_t more = new_bytes(); more > 0 && filled + more > capacity) end_round();
      filled += new_bytes();
      taken.merge(own);
      of_bucket.back().boxes.emplace_back(i, whole);
    }
    end_round();
    of_bucket.pop_back();
  }
}

}  // namespace mbridge::live
