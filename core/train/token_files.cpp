#include "core/train/token_files.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cmath>

#include "core/base/interrupt.hpp"
#include "core/base/scored_place.hpp"
#include "core/bridge/classifier.hpp"
#include "core/formats/safetensors.hpp"

namespace mbridge::train {
namespace {

constexpr int64_t kMostTokens = 1 << 24;

std::vector<int32_t> read_integers(const Source& file, size_t tensor) {
  const TensorInfo& info = file.tensor(tensor);
  const auto read_as = [&](auto type) {
    std::vector<decltype(type)> stored(element_count(info.shape));
    file.read(tensor, Box::whole(info.shape),
              Strided::dense(reinterpret_cast<std::byte*>(stored.data()), info.dtype, info.shape));
    for (const auto value : stored) {
      if (!std::in_range<int32_t>(value))
        fail("{} in {} holds {}, which is no token id", info.name, file.origin(tensor), value);
    }
    return std::vector<int32_t>(stored.begin(), stored.end());
  };
  if (info.dtype != DType::i64 && info.dtype != DType::i32)
    fail("{} in {} is {}, and should be int64 or int32", info.name, file.origin(tensor), name_of(info.dtype));
  return info.dtype == DType::i64 ? read_as(int64_t{}) : read_as(int32_t{});
}

// As the model's processor names them.
void read_images(const Source& file, const Path& path, graph::Batch& batch) {
  if (file.find("pixel_values_videos")) fail("{} has pixel_values_videos, and videos are not supported", path.string());
  const std::optional<size_t> pixels = file.find("pixel_values"), grids = file.find("image_grid_thw");
  if (!pixels && !grids) return;
  const auto is_matrix = [&](std::optional<size_t> tensor) { return tensor && file.tensor(*tensor).shape.rank() == 2; };
  if (!is_matrix(pixels) || !is_matrix(grids) || file.tensor(*grids).shape[1] != 3 ||
      !is_plain_float(file.tensor(*pixels).dtype))
    fail("{} should have both pixel_values [patches, width] in floats and image_grid_thw [images, 3]", path.string());
  const Dims& shape = file.tensor(*pixels).shape;
  batch.grids = read_integers(file, *grids);
  double patches = 0;
  for (auto grid = batch.grids.begin(); grid != batch.grids.end(); grid += 3)
    patches += *std::min_element(grid, grid + 3) > 0 ? 1.0 * grid[0] * grid[1] * grid[2] : NAN;
  if (patches != static_cast<double>(shape[0]))
    fail("image_grid_thw in {} does not count the {} rows of pixel_values", path.string(), shape[0]);
  batch.patches.resize(element_count(shape));
  file.read(*pixels, Box::whole(shape),
            Strided::dense(reinterpret_cast<std::byte*>(batch.patches.data()), DType::f32, shape));
}

}  // namespace

graph::Batch read_token_file(const Path& path) {
  safetensors::Reader file;
  file.add_file(path);
  const std::optional<size_t> ids = file.find("input_ids"), labels = file.find("labels"),
                              mask = file.find("attention_mask");
  if (!ids) fail("{} has no tensor input_ids", path.string());
  const Dims& shape = file.tensor(*ids).shape;
  if (shape.rank() != 2 || element_count(shape) == 0 || element_count(shape) > kMostTokens)
    fail("input_ids in {} is {}, and should be [batch, seq], with 1 to 2^24 tokens", path.string(), to_string(shape));
  for (const auto& other : {labels, mask}) {
    if (other && file.tensor(*other).shape != shape)
      fail("{} in {} is not of the shape of input_ids", file.tensor(*other).name, path.string());
  }
  // Padding on the right changes no token before it.
  const std::vector<int32_t> attended = mask ? read_integers(file, *mask) : std::vector<int32_t>();
  for (size_t i = 1; i < attended.size(); ++i) {
    if (i % shape[1] != 0 && attended[i] > attended[i - 1])
      fail("attention_mask in {} pads on the left; only padding on the right is possible", path.string());
  }
  graph::Batch batch = batch_of_rows(read_integers(file, *ids), shape[1]);
  batch.labels = batch.shifted(labels ? read_integers(file, *labels) : batch.ids, 1, -1);
  read_images(file, path, batch);
  return batch;
}

void require_known_padding(const Model& model, const Path& path) {
  safetensors::Reader file;
  file.add_file(path);
  const std::optional<size_t> mask = file.find("attention_mask");
  if (!mask || label_count(model.settings) == 0) return;
  const std::vector<int32_t> ids = read_integers(file, file.find("input_ids").value()),
                             attended = read_integers(file, *mask);
  for (size_t i = 0; i < ids.size(); ++i) {
    if (attended[i] == 0 && ids[i] != padding_token(model))
      fail("{} pads with the token {}, which is not the pad_token_id of {}, so the padding would be scored",
           path.string(), ids[i], model.origin);
  }
}

Json shape_of_logits(const Model& model, const graph::Batch& batch) {
  if (label_count(model.settings) > 0) return {batch.lengths.size(), logit_count(model)};
  return {batch.lengths.size(), batch.lengths[0], logit_count(model)};
}

bool holds_only_logits(const Path& path) {
  try {
    const std::vector<safetensors::Entry> entries = safetensors::read_header(InputFile(path));
    return entries.size() == 1 && entries[0].info.name == "logits";
  } catch (const Error&) {
    return false;
  }
}

void write_logits(const Model& model, DType dtype, Backend& backend, const graph::Batch& batch, const Path& path) {
  const Path partial = path.parent_path() / fmt::format(".{}.{}.partial", path.filename().string(), getpid());
  const InterruptScope interruptible;
  const Descriptor file(open(partial.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file) fail_errno("cannot create {}", path.string());
  const bool classifies = label_count(model.settings) > 0;
  const int64_t width = logit_count(model), length = batch.lengths[0];
  const uint64_t row_bytes = width * sizeof(float);
  uint64_t size = 0;
  const auto append = [&](const void* data, size_t bytes) {
    write_at(file, partial, std::exchange(size, size + bytes), {static_cast<const std::byte*>(data), bytes});
  };
  try {
    int64_t token = 0;
    const graph::Task task{.take_logits = [&](const float* values, int64_t rows) {
      if (!classifies) return append(values, rows * row_bytes);
      for (int64_t row = 0; row < rows; ++row, ++token) {
        const auto text = std::span(batch.ids).subspan(token - token % length, length);
        if (std::cmp_equal(token % length, scored_place(text, padding_token(model))))
          append(values + row * width, row_bytes);
      }
    }};
    Predictor predictor(model, dtype, backend, bounds_of(batch), task);
    const Json entry = {{"dtype", "F32"},
                        {"shape", shape_of_logits(model, batch)},
                        {"data_offsets", {0, (classifies ? batch.lengths.size() : batch.ids.size()) * row_bytes}}};
    std::string header = Json{{"logits", entry}}.dump();
    const uint64_t header_size = round_up(header.size(), uint64_t{8});
    header.resize(header_size, ' ');
    append(&header_size, sizeof header_size);
    append(header.data(), header_size);
    predictor.run(batch, task);
    sync_path(partial);
    std::filesystem::rename(partial, path);
  } catch (const std::exception&) {
    unlink(partial.c_str());
    throw;
  }
}

}  // namespace mbridge::train
