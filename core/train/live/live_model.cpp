#include "core/train/live/live_model.hpp"

#include <map>

#include "core/base/interrupt.hpp"
#include "core/base/threads.hpp"
#include "core/bridge/box_images.hpp"
#include "core/bridge/megatron_names.hpp"
#include "core/bridge/settings.hpp"
#include "core/train/live/gatherer.hpp"
#include "core/train/live/whole_copy.hpp"

namespace mbridge::live {
namespace {

constexpr int64_t kTileBytes = 4 << 20;
constexpr const char* kLiveModel = "the live model";

// Names and shapes, with no values.
class Listing final : public Source {
 public:
  using Source::add_tensor;

  void read(size_t /*tensor*/, const Box& /*box*/, const Strided& /*out*/) const override {}
  void confirm_reads() const override {}
  std::string origin(size_t /*tensor*/) const override { return kLiveModel; }
  std::string identity() const override { return {}; }
};

void require_sound(const Shard& shard, const Ranks& ranks) {
  const int axes = shard.shape.rank();
  if (axes == 0 || shard.box.offset.rank() != axes || shard.box.size.rank() != axes ||
      shard.memory.strides.rank() != axes || !lies_within(shard.box, shard.shape)) {
    fail("a shard of {} at {}, of size {}, does not lie within its shape {}", shard.name, to_string(shard.box.offset),
         to_string(shard.box.size), to_string(shard.shape));
  }
  if (!is_plain_float(shard.memory.dtype))
    fail("{} is {}, and live weights must be bfloat16, float16 or float32", shard.name, name_of(shard.memory.dtype));
  if (std::any_of(shard.memory.strides.begin(), shard.memory.strides.end(), [](int64_t step) { return step < 0; }))
    fail("a shard of {} has a negative stride", shard.name);
  if (shard.is_on_device && ranks.backend == nullptr) fail("{} is on a device, and no back end is given", shard.name);
}

// Of all ranks.
std::map<std::string, Dims> gather_shapes(const std::vector<Shard>& shards, const Ranks& ranks) {
  std::set<std::pair<std::string_view, Dims>> distinct;
  for (const Shard& shard : shards) distinct.emplace(shard.name, shard.shape);
  Json own = Json::array();
  for (const auto& [name, shape] : distinct) own.push_back({name, std::vector(shape.begin(), shape.end())});
  std::map<std::string, Dims> shapes;
  for (const std::string& text : ranks.gather(own.dump())) {
    for (const Json& entry : Json::parse(text)) {
      Dims shape;
      for (const Json& size : entry[1]) shape.push_back(size);
      const auto& [name, known] = *shapes.try_emplace(entry[0], shape).first;
      if (known != shape) fail("{} is {} in one shard, and {} in another", name, to_string(known), to_string(shape));
    }
  }
  return shapes;
}

// A stage may have no adapted layer.
AdapterSettings common_settings(AdapterSettings own, const Ranks& ranks) {
  std::set<std::string> stated;
  for (std::string& text : ranks.gather(own.alpha ? Json{*own.alpha, own.dropout}.dump() : "")) {
    if (!text.empty()) stated.insert(std::move(text));
  }
  if (stated.size() != 1) fail("the live adapter needs one alpha and dropout, and its ranks state {}", stated.size());
  const Json values = Json::parse(*stated.begin());
  if (!values[0].is_number() || values[0] <= 0)
    fail("the live adapter has alpha {}, which is not above 0", show(values[0]));
  return {values[0].get<double>(), values[1].get<double>(), own.sizes};
}

bool is_of_adapter(const std::string& key) {
  const std::array<std::string_view, 4> marks{".adapter.", ".lora_A.", ".lora_B.", kSwiftSavedModule};
  return std::any_of(marks.begin(), marks.end(), [&](auto mark) { return key.find(mark) != std::string::npos; });
}

std::shared_ptr<Mapping> match_parameters(const Source& held, const Description& description, TensorAudit& audit) {
  auto mapping = std::make_shared<Mapping>();
  mapping->tensors.fill(description.parameters());
  for (size_t i = 0; i < description.parameters().size(); ++i) {
    TensorInfo& tensor = mapping->tensors[kStored][i];
    const View whole = View::trailing(i, Dims::filled(tensor.shape.rank(), 0), tensor.shape.rank());
    mapping->pieces.push_back({tensor.shape, {whole, whole}});
    if (const auto found = held.find(tensor.name); found && description.traits[i].has(MB_VOCABULARY))
      tensor.shape[0] = std::max(tensor.shape[0], held.tensor(*found).shape[0]);
    audit.expect(tensor.name, tensor.shape);
  }
  return mapping;
}

// The part of a shard that lies past the last row of a vocabulary.
std::optional<HeldBox> padding_of(const HeldBox& held, const Dims& shape, int64_t rows) {
  Box past = Box::whole(shape);
  past.size[0] -= past.offset[0] = rows;
  if (past.size[0] <= 0 || !overlaps(past, held.box)) return std::nullopt;
  return held.part(intersection(past, held.box));
}

using Fill = std::function<void(const HeldBox& tile, const Strided& to)>;

void fill_boxes(const std::vector<HeldBox>& boxes, const Ranks& ranks, int threads, const Fill& fill) {
  std::vector<HeldBox> tiles;
  for (const HeldBox& held : boxes) {
    if (element_count(held.box.size) == 0) continue;
    for_each_tile(held.box, kTileBytes / size_of(held.memory.dtype),
                  [&](const Box& tile) { tiles.push_back(held.part(tile)); });
  }
  std::vector<std::unique_ptr<Stream>> streams(copying_threads(threads));
  parallel_for(tiles.size(), static_cast<int>(streams.size()), [&](size_t index, int worker) {
    throw_if_interrupted();
    const HeldBox& tile = tiles[index];
    if (tile.is_on_device && !streams[worker]) streams[worker] = ranks.backend->make_stream();
    tile.write([&](const Strided& to) { fill(tile, to); }, streams[worker].get());
  });
}

// Nothing is written unless the source has exactly the held tensors.
void load_holdings(const Holdings& holdings, const Source& source, const std::string& name, int threads) {
  TensorAudit audit(source);
  for (const HeldTensor& tensor : holdings.tensors()) audit.expect(tensor.name, tensor.shape);
  audit.conclude(name, kLiveModel, "Was the model built with another config, or other adapter targets or ranks?");
  fill_boxes(holdings.own(), holdings.ranks(), threads, [&](const HeldBox& tile, const Strided& to) {
    const std::string& tensor = holdings.tensors()[tile.tensor].name;
    try {
      source.read(source.find(tensor).value(), tile.box, to);
    } catch (const Overflow& overflow) {
      fail("{} of {} {}", tensor, name, overflow.what());
    }
  });
  source.confirm_reads();
}

}  // namespace

LiveModel::LiveModel(Model described, std::vector<Shard> shards, Naming naming, const Ranks& ranks,
                     const AdapterSettings& adapter)
    : described_(std::move(described)) {
  const Description& description = described_.description;
  ranks.together(
      fmt::format("a {} model of {} parameters", described_.architecture->model_type, description.parameters().size()),
      [&] {
        for (const Shard& shard : shards) require_sound(shard, ranks);
      });
  Listing of_model, of_adapter;
  for (const auto& [name, shape] : gather_shapes(shards, ranks))
    (naming == Naming::keys && is_of_adapter(name) ? of_adapter : of_model).add_tensor({name, shape});

  TensorAudit audit(of_model);
  const std::shared_ptr<Mapping> mapping =
      naming == Naming::keys ? match_keys(of_model, description, count_of(described_.settings, "num_layers"), audit)
                             : match_parameters(of_model, description, audit);
  audit.conclude(kLiveModel, fmt::format("the {} model of {}", described_.architecture->model_type, described_.origin),
                 "Was it built from another config, or did a rank leave out some of its chunks?");

  std::unordered_map<std::string_view, size_t> numbers;
  for (const TensorInfo& key : mapping->tensors[kStored]) numbers.emplace(key.name, numbers.size());
  const BoxImages in_parameters(*mapping, kStored);
  std::vector<HeldBox> own, own_factors;
  for (const Shard& shard : shards) {
    HeldBox held{0, shard.box, shard.memory, shard.is_on_device, shard.is_replica};
    if (const std::optional<size_t> factor = of_adapter.find(shard.name)) {
      held.tensor = *factor;
      own_factors.push_back(held);
      continue;
    }
    const size_t key = numbers.at(shard.name);
    in_parameters.of(key, shard.box, [&](const BoxImages::Image& image) {
      const Strided memory{held.part(image.original).memory.data, shard.memory.dtype,
                           image.strides(held.memory.strides)};
      own.push_back({image.tensor, image.box, memory, shard.is_on_device, shard.is_replica});
    });
    if (const auto padding = padding_of(held, shard.shape, in_parameters.rows_covered(key)))
      padding_.push_back(*padding);
  }

  std::vector<HeldTensor> tensors, factors;
  for (size_t i = 0; i < description.parameters().size(); ++i)
    tensors.push_back({description.parameters()[i], description.traits[i].has(MB_EXPERTS)});
  holdings_ = std::make_shared<Holdings>(std::move(tensors), std::move(own), ranks);
  // Their axes of layers and experts come first.
  for (const TensorInfo& factor : of_adapter.tensors()) factors.push_back({factor, factor.shape.rank() > 2});
  if (factors.empty()) return;
  adapter_settings_ = common_settings(adapter, ranks);
  factors_ = std::make_shared<Holdings>(std::move(factors), std::move(own_factors), ranks);
}

LiveModel::~LiveModel() = default;

void LiveModel::load(const Model& checkpoint, int threads) const {
  const Ranks& ranks = holdings_->ranks();
  ranks.together("loading a model", [&] {
    if (ranks.world.index == 0) checkpoint.require_equal_copies(copying_threads(threads));
    load_holdings(*holdings_, *checkpoint.parameters, checkpoint.checkpoint.name, threads);
    fill_boxes(padding_, ranks, threads, [](const HeldBox& tile, const Strided& to) {
      std::vector<float> row(tile.box.size.back());
      Dims repeated = Dims::filled(tile.box.size.rank(), 0);
      repeated[repeated.rank() - 1] = 1;
      copy_box(tile.box.size, as_strided(row.data(), repeated), to);
    });
  });
}

void LiveModel::load_adapter(const Location& location, int threads) const {
  if (!factors_) fail("the live model has no adapter to load {} into. Add its layers first.", location.name);
  factors_->ranks().together("loading an adapter", [&] {
    Listing held;
    for (const HeldTensor& tensor : factors_->tensors()) held.add_tensor(tensor);
    const auto adapter = open_adapter(open_checkpoint(location), described_, {.threads = copying_threads(threads)});
    const auto keys = live_adapter_keys(described_, adapter, layout_of(held).value(), adapter_settings_.sizes,
                                        adapter_settings_.alpha.value());
    load_holdings(*factors_, *keys, adapter->checkpoint.name, threads);
  });
}

std::shared_ptr<const Adapter> LiveModel::current_adapter(const Model& base) const {
  Checkpoint copy = whole_copy(factors_, "the live adapter");
  copy.saved.values["tensor_model_parallel_size"] = adapter_settings_.sizes.tensor;
  const auto adapter = std::make_shared<Adapter>(
      *open_adapter(std::move(copy), base, {.alpha = adapter_settings_.alpha, .other_base = true}));
  adapter->dropout = adapter_settings_.dropout;
  adapter->record["base"] = base.checkpoint.name;
  return adapter;
}

std::unique_ptr<WeightStream> LiveModel::stream(const StreamOptions& options) const {
  StreamParts parts = parts_of(described_, holdings_);
  if (factors_ && options.content != Content::model) parts.adapter = current_adapter(parts.model);
  return std::make_unique<WeightStream>(std::move(parts), options);
}

StreamParts parts_of(Model described, std::shared_ptr<const Holdings> holdings) {
  StreamParts parts{std::move(described), nullptr, std::make_shared<Gatherer>(std::move(holdings))};
  Model& model = parts.model;
  model.parameters = parts.gatherer;
  model.stored_values = model.parameters_as_stored = nullptr;
  model.decoded = nullptr;
  model.stored_copies.clear();
  // A dtype that depended on the values could change from one stream to the next.
  model.hf_layout = {model.description.forms};
  return parts;
}

}  // namespace mbridge::live
