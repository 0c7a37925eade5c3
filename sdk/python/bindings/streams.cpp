#include "sdk/python/bindings/streams.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <mutex>

#include "core/backends/open_backend.hpp"
#include "sdk/python/bindings/calls.hpp"
#include "sdk/python/bindings/pretrained.hpp"

namespace mbridge::python {
namespace {

using namespace nb::literals;
using live::Content;
using Listed = std::tuple<std::string, std::vector<int64_t>, std::string>;
using Named = std::pair<std::string, std::optional<Array>>;

void make_request(StreamRequest* self, Content content, std::optional<uint64_t> bucket_bytes,
                  const std::optional<std::string>& dtype, const std::optional<std::string>& quantize,
                  std::optional<int> cuda_device, bool every_rank_receives, std::optional<uint64_t> max_shard_bytes,
                  const std::optional<std::string>& base_name) {
  live::StreamOptions options{.content = content, .dtype = dtype_named(dtype), .quantise = quantize.value_or("")};
  options.bucket_bytes = bucket_bytes.value_or(options.bucket_bytes);
  options.max_shard_bytes = max_shard_bytes.value_or(options.max_shard_bytes);
  options.base_name = base_name.value_or("");
  options.device = cuda_backend(cuda_device.value_or(kHost));
  options.every_rank_receives = every_rank_receives;
  new (self) StreamRequest{std::move(options), cuda_device.value_or(kHost)};
}

std::vector<Listed> list_tensors(const OpenStream& self) {
  std::vector<Listed> listed;
  for (const TensorInfo& tensor : self.get().tensors())
    listed.emplace_back(tensor.name, std::vector(tensor.shape.begin(), tensor.shape.end()), name_of(tensor.dtype));
  return listed;
}

std::vector<Named> next_bucket(const OpenStream& self) {
  live::WeightStream& stream = self.get();
  const std::shared_ptr<const live::Bucket> bucket = without_gil([&] { return stream.next(); });
  std::vector<Named> tensors;
  if (!bucket) return tensors;
  const live::BucketPlan& plan = stream.buckets()[bucket->index];
  for (size_t i = 0; i < plan.offsets.size(); ++i) {
    const TensorInfo& tensor = stream.tensors()[plan.first + i];
    Named& named = tensors.emplace_back(tensor.name, std::nullopt);
    if (bucket->data == nullptr) continue;
    named.second =
        to_capsule(View::dense(bucket->data + plan.offsets[i], tensor.dtype, tensor.shape, self.device), bucket);
  }
  return tensors;
}

OpenStream stream_stored(const SharedModel& model, const std::optional<std::string>& adapter,
                         const StreamRequest& request) {
  auto stream = without_gil([&] {
    const auto opened =
        adapter ? open_adapter(open_checkpoint({.name = *adapter, .wanted = Wanted::adapter}), *model, {}) : nullptr;
    return live::stream_checkpoint(*model, opened, request.options);
  });
  return {std::move(stream), request.device, nb::none()};
}

}  // namespace

live::WeightStream& OpenStream::get() const {
  if (!stream_) throw UsageError("the stream of weights is closed");
  return *stream_;
}

void OpenStream::close() {
  std::unique_ptr<live::WeightStream> stream = std::move(stream_);
  if (!stream) return;
  {
    const nb::gil_scoped_release released;
    stream.reset();
  }
  owner_.reset();
}

Backend* cuda_backend(int device) {
  static std::mutex mutex;
  static std::map<int, Backend*> opened;
  const std::lock_guard lock(mutex);
  Backend*& backend = opened[device];
  if (device != kHost && backend == nullptr) backend = open_backend("cuda", device).release();
  return backend;
}

void bind_streams(nb::module_& module) {
  nb::enum_<Content>(module, "Content")
      .value("model", Content::model)
      .value("adapter", Content::adapter)
      .value("merged", Content::merged);

  nb::class_<StreamRequest>(module, "StreamOptions")
      .def("__init__", make_request, "content"_a = Content::merged, nb::kw_only(), "bucket_bytes"_a = nb::none(),
           "dtype"_a = nb::none(), "quantize"_a = nb::none(), "cuda_device"_a = nb::none(),
           "every_rank_receives"_a = true, "max_shard_bytes"_a = nb::none(), "base_name"_a = nb::none())
      .def_prop_ro("content", [](const StreamRequest& self) { return self.options.content; });

  nb::class_<OpenStream>(module, "WeightStream", "One pass over whole tensors. Use it from one thread.",
                         nb::is_weak_referenceable())
      .def("tensors", list_tensors, "The name, shape and dtype of each, in order.")
      .def("next_bucket", next_bucket,
           "Names and DLPack capsules; empty after the last. A rank that does not receive gets names alone.")
      .def(
          "write",
          [](const OpenStream& self, const Path& folder, bool weights_only, bool show_progress) {
            without_gil([&] {
              self.get().write({.destination = folder, .show_progress = show_progress},
                               {.joins_folder = true, .weights_only = weights_only});
            });
          },
          "folder"_a, "weights_only"_a, "show_progress"_a)
      .def_prop_ro("is_open", &OpenStream::is_open)
      .def("close", &OpenStream::close);

  module.def("stream_checkpoint", stream_stored, "model"_a, "adapter"_a.none(), "options"_a);
}

}  // namespace mbridge::python
