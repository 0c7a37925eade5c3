#include "core/train/live/stream_plan.hpp"

#include <bit>

#include "core/bridge/megatron_names.hpp"
#include "core/bridge/quantised/output_formats.hpp"
#include "core/bridge/quantised/quantise.hpp"
#include "core/formats/hf_weights.hpp"
#include "core/io/crc.hpp"
#include "core/train/live/gatherer.hpp"

namespace mbridge::live {
namespace {

// By Hugging Face tensor.
std::vector<std::vector<uint32_t>> units_needed(const Description& description, const Gatherer& gatherer) {
  std::vector<std::vector<uint32_t>> needed(description.hf_tensors().size());
  for (const Piece& piece : description.mapping->pieces) {
    const View& view = piece.views[kMegatron];
    // A merge may have untied the head.
    const std::optional<size_t> held = gatherer.find(description.parameters()[view.tensor].name);
    const size_t tensor = held ? *held : gatherer.find(kEmbedding).value();
    std::vector<uint32_t>& units = needed[piece.views[kHf].tensor];
    for (auto [unit, last] = gatherer.holdings().units_of(tensor, view.bounds(piece.size)); unit < last; ++unit) {
      if (units.empty() || units.back() != unit) units.push_back(unit);
    }
  }
  for (const Description::Copy& copy : description.copies) needed[copy.tensor] = needed[copy.original];
  return needed;
}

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

  // What is gathered for one round counts towards the memory of two buckets.
  const uint64_t round_bytes = gathers ? options.bucket_bytes / 8 : 0;
  plan_buckets(options, options.bucket_bytes - round_bytes / 2);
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
  for (const BucketPlan& bucket : buckets) rounds.push_back({{bucket.first, bucket.first + bucket.offsets.size()}});
  if (!gathers) return;
  const std::vector<std::vector<uint32_t>> needed = units_needed(parts.model.description, *parts.gatherer);
  const auto* encoded = dynamic_cast<const quantised::EncodedSource*>(output.source.get());
  if (encoded != nullptr) encoded->read_no_weight_ahead();
  for (std::vector<Round>& of_bucket : rounds) {
    const Round all = std::exchange(of_bucket, {}).front();
    std::set<uint32_t> taken;
    uint64_t filled = 0;
    for (size_t i = all.first; i < all.last; ++i) {
      const std::vector<uint32_t>& units = needed[encoded != nullptr ? encoded->value_of(i) : i];
      uint64_t more = 0;
      for (const uint32_t unit : units) more += taken.contains(unit) ? 0 : parts.gatherer->holdings().bytes_of(unit);
      if (of_bucket.empty() || (more > 0 && filled + more > capacity)) {
        of_bucket.push_back({i, i});
        taken.clear();
        filled = 0;
      }
      of_bucket.back().last = i + 1;
      for (const uint32_t unit : units) {
        if (!taken.insert(unit).second) continue;
        of_bucket.back().units.push_back(unit);
        filled += parts.gatherer->holdings().bytes_of(unit);
      }
    }
  }
}

}  // namespace mbridge::live
