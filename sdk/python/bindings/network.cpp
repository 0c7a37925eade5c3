// What runs the tensors of a transformers model on our kernels.
#include "core/train/module/network.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "core/backends/open_backend.hpp"
#include "core/train/module/device.hpp"
#include "sdk/python/bindings/calls.hpp"
#include "sdk/python/bindings/lent_shards.hpp"
#include "sdk/python/bindings/ranks.hpp"

namespace mbridge::python {
namespace {

using namespace nb::literals;
using module::Link;
using module::LinkedTensor;
using module::Network;
using Sizes = std::vector<int64_t>;
using Arrays = std::vector<std::optional<Array>>;
using Tokens = nb::ndarray<const int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

Sizes sizes_of(const Dims& dims) { return {dims.begin(), dims.end()}; }

Dims dims_of(const Sizes& sizes) {
  Dims dims;
  for (const int64_t size : sizes) dims.push_back(size);
  return dims;
}

struct Kernels {
  module::Device device;
  int index;

  // The kernels trust what they are given, so nothing reaches them unchecked.
  Tensor checked(const Array& array, DType dtype, int64_t count, std::string_view what) const {
    const Tensor tensor = tensor_of(array, what);
    if (view_of(array, what).device != index) fail("{} is on another device than the model", what);
    if (tensor.dtype != dtype || tensor.count() != count)
      fail("{} has {} elements of {}, and not {} of {}", what, tensor.count(), name_of(tensor.dtype), count,
           name_of(dtype));
    return tensor;
  }

  template <class Work>
  auto use(const Work& work) {
    return without_gil([&] {
      const std::lock_guard alone(device.in_use);
      return work();
    });
  }
};

struct Runner {
  const Network& network;
  Kernels& kernels;
  module::Runner runner;

  int64_t width() const { return network.graph.parameters[network.graph.nodes.back().parameters[0]].columns(); }

  module::Addresses addresses(const Arrays& arrays, const std::vector<bool>& needed, DType compute) const {
    module::Addresses all(needed.size());
    for (size_t i = 0; i < needed.size(); ++i) {
      const graph::Parameter& parameter = network.graph.parameters[i];
      if (!needed[i]) continue;
      all[i] = kernels
                   .checked(arrays.at(i).value(), parameter.dtype(compute), element_count(network.shards[i].shape),
                            parameter.name)
                   .data;
    }
    return all;
  }
};

struct Flight {
  nb::object owner;  // the runner
  Arrays values;
  module::RunOptions options;
  int64_t hidden_count;
  std::unique_ptr<module::Flight> flight;
};

std::optional<Flight> forward(Runner& self, const Tokens& ids, std::vector<int32_t> lengths, Arrays values,
                              std::vector<bool> trained, bool recomputes, const Array& hidden) {
  const graph::Batch batch{.ids = {ids.data(), ids.data() + ids.size()}, .lengths = std::move(lengths)};
  const int64_t tokens = std::accumulate(batch.lengths.begin(), batch.lengths.end(), int64_t{0});
  if (tokens == 0 || tokens > 1 << 24 || tokens != std::ssize(batch.ids) || std::ranges::min(batch.lengths) < 0)
    fail("a batch needs from 1 to 2^24 tokens, and this one has {}", batch.ids.size());
  self.network.require_known(batch.ids);
  std::vector<bool> in_body(self.network.graph.parameters.size());
  for (size_t i = 0; i < in_body.size(); ++i) in_body[i] = self.network.is_in_body(i);
  if (!trained.empty()) trained.resize(in_body.size());
  const DType dtype = view_of(hidden, "the hidden state").dtype == DType::f32 ? DType::f32 : DType::bf16;
  const module::RunOptions options{dtype, std::move(trained), recomputes};
  const Tensor out = self.kernels.checked(hidden, dtype, tokens * self.width(), "the hidden state");
  const module::Addresses addresses = self.addresses(values, in_body, dtype);
  auto flight = self.kernels.use([&] { return self.runner.forward(batch, addresses, options, out); });
  if (!flight) return {};
  return Flight{nb::find(self), std::move(values), options, out.count(), std::move(flight)};
}

void backward(Flight& self, const Array& hidden_gradient, const Arrays& gradients) {
  const Runner& runner = nb::cast<Runner&>(self.owner);
  const Tensor in = runner.kernels.checked(hidden_gradient, self.options.dtype, self.hidden_count, "the gradient");
  const module::Addresses addresses = runner.addresses(gradients, self.options.trained, DType::f32);
  runner.kernels.use([&] { self.flight->backward(in, addresses); });
}

void head_loss(Kernels& self, const Array& hidden, const Array& weight, const Array& labels, const Array& losses,
               const std::optional<Array>& hidden_gradient, const std::optional<Array>& weight_gradient, float scale) {
  const Tensor x = tensor_of(hidden, "the hidden state");
  const int64_t head_count = tensor_of(weight, "the head").rows * x.width;
  ops::LinearCrossEntropy op{.x = self.checked(hidden, x.dtype, x.count(), "the hidden state"),
                             .weight = self.checked(weight, x.dtype, head_count, "the head"),
                             .labels = self.checked(labels, DType::i32, x.rows, "the labels"),
                             .losses = self.checked(losses, DType::f32, x.rows, "the losses"),
                             .gradient_scale = scale,
                             .chunk_tokens = self.index == kHost ? 512 : 2048};
  if (hidden_gradient) op.dx = self.checked(*hidden_gradient, x.dtype, x.count(), "the gradient");
  if (weight_gradient) op.dweight = self.checked(*weight_gradient, DType::f32, head_count, "the head's gradient");
  if (x.rows > 0) self.use([&] { self.device.run(op); });
}

void bind_kernels(nb::module_& module) {
  nb::class_<Kernels>(module, "Kernels", "Our kernels on one device.")
      .def(
          "__init__",
          [](Kernels* self, std::optional<int> cuda_device, int threads) {
            auto backend = open_backend(cuda_device ? "cuda" : "cpu", cuda_device.value_or(0), threads);
            new (self) Kernels{module::Device(std::move(backend)), cuda_device.value_or(kHost)};
          },
          "cuda_device"_a.none(), "threads"_a)
      .def(
          "allocate",
          [](Kernels& self, int64_t bytes) {
            const std::shared_ptr<std::byte> memory = self.device.backend->allocate(bytes, Memory::device);
            return to_torch(View::dense(memory.get(), DType::u8, {bytes}, self.index), memory);
          },
          "bytes"_a)
      .def(
          "zeros",
          [](Kernels& self, int64_t count) {
            const auto memory = self.use([&] { return self.device.lend_zeros(count * sizeof(float)); });
            return to_torch(View::dense(memory.get(), DType::f32, {count}, self.index), memory);
          },
          "count"_a, "In fp32, and in memory that is used again once it has been dropped.")
      .def("head_loss", &head_loss, "hidden"_a, "weight"_a, "labels"_a, "losses"_a, "hidden_gradient"_a.none(),
           "weight_gradient"_a.none(), "scale"_a);
}

void bind_links(nb::module_& module) {
  const auto view = [](const Link& link, const module::Place& place) {
    return nb::typed<nb::tuple, Sizes, Sizes, int64_t>(
        nb::make_tuple(sizes_of(link.size), sizes_of(place.strides), place.offset));
  };
  nb::class_<Link>(module, "Link", "The same elements in a tensor and in a shard: a size, strides and an offset.")
      .def_ro("shard", &Link::parameter)
      .def_prop_ro("in_tensor", [view](const Link& self) { return view(self, self.in_tensor); })
      .def_prop_ro("in_shard", [view](const Link& self) { return view(self, self.in_shard); });
  nb::class_<LinkedTensor>(module, "LinkedTensor")
      .def_ro("name", &LinkedTensor::name)
      .def_ro("links", &LinkedTensor::links)
      .def_ro("start", &LinkedTensor::start)
      .def_prop_ro("shape", [](const LinkedTensor& self) { return sizes_of(self.box.size); });
}

struct ShardTraits {
  int64_t count;
  bool is_always_fp32, is_in_body, has_experts;
};

std::vector<ShardTraits> shards_of(const Network& self) {
  std::vector<ShardTraits> all(self.graph.parameters.size());
  for (size_t i = 0; i < all.size(); ++i) {
    all[i] = {element_count(self.shards[i].shape), self.shards[i].dtype == DType::f32, self.is_in_body(i),
              self.graph.parameters[i].has_experts};
  }
  return all;
}

void read(const Network& self, const std::string& name, const std::string& revision,
          const std::vector<Array>& tensors) {
  std::vector<Strided> to;
  for (const LinkedTensor& tensor : self.tensors) {
    const View view = view_of(tensors.at(to.size()), tensor.name);
    if (view.shape != tensor.box.size || view.device != kHost) fail("{} cannot be read into that tensor", tensor.name);
    to.push_back({static_cast<std::byte*>(view.data), view.dtype, view.strides});
  }
  without_gil([&] {
    self.read(open_model(open_checkpoint({.name = name, .revision = revision}), {.drop_mtp = true}, plugins()), to);
  });
}

std::vector<LentShard> live_shards(const Network& self, const std::vector<Array>& values) {
  std::vector<Tensor> tensors;
  for (const graph::Shard& shard : self.shards.all) {
    tensors.push_back(tensor_of(values.at(tensors.size()), "a shard"));
    if (tensors.back().count() != element_count(shard.shape)) fail("a shard has another size than the model's");
  }
  const int device = view_of(values[0], "a shard").device;
  return lend(self.live_shards(tensors, device != kHost), device, std::make_shared<std::vector<Array>>(values));
}

std::vector<std::pair<std::string, std::string>> copies_of(const Network& self) {
  const std::vector<TensorInfo>& tensors = self.description.hf_tensors();
  std::vector<std::pair<std::string, std::string>> pairs;
  pairs.reserve(self.description.copies.size());
  for (const auto& [copy, original] : self.description.copies)
    pairs.emplace_back(tensors[copy].name, tensors[original].name);
  return pairs;
}

}  // namespace

void bind_network(nb::module_& module) {
  bind_kernels(module);
  bind_links(module);
  nb::class_<ShardTraits>(module, "ShardTraits")
      .def_ro("count", &ShardTraits::count)
      .def_ro("is_always_fp32", &ShardTraits::is_always_fp32)
      .def_ro("is_in_body", &ShardTraits::is_in_body)
      .def_ro("has_experts", &ShardTraits::has_experts);
  nb::class_<Network>(module, "Network", "A plugin's view of a transformers model.")
      .def(
          "__init__",
          [](Network* self, const Path& config, const std::vector<std::pair<std::string, Sizes>>& shapes,
             int expert_parallel_size, const Ranks& ranks) {
            std::vector<TensorInfo> tensors;
            tensors.reserve(shapes.size());
            for (const auto& [name, shape] : shapes) tensors.push_back({name, dims_of(shape)});
            new (self) Network(ModelConfig::read(config, plugins()), tensors, expert_parallel_size, ranks.rank);
          },
          "config"_a, "shapes"_a, "expert_parallel_size"_a, "ranks"_a)
      .def_ro("tensors", &Network::tensors)
      .def_prop_ro("shards", &shards_of)
      .def_prop_ro("copies", &copies_of)
      .def("live_shards", &live_shards, "values"_a)
      .def("read", &read, "checkpoint"_a, "revision"_a, "tensors"_a);
  nb::class_<Flight>(module, "Flight", "A forward pass that waits for its backward pass.")
      .def("backward", &backward, "hidden_gradient"_a, "gradients"_a);
  nb::class_<Runner>(module, "Runner")
      .def(
          "__init__",
          [](Runner* self, const Network& network, Kernels& kernels, Ranks& ranks) {
            new (self) Runner{
                network, kernels, {network.graph, network.placement, *kernels.device.backend, ranks.transport.get()}};
          },
          "network"_a, "kernels"_a, "ranks"_a, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
      .def("forward", &forward, "ids"_a, "lengths"_a, "values"_a, "trained"_a, "recomputes"_a, "hidden"_a);
}

}  // namespace mbridge::python
