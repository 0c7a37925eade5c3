#include "core/train/live/live_model.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "sdk/python/bindings/calls.hpp"
#include "sdk/python/bindings/pretrained.hpp"
#include "sdk/python/bindings/ranks.hpp"
#include "sdk/python/bindings/streams.hpp"

namespace mbridge::python {
namespace {

using namespace nb::literals;

// The name and shape of the whole tensor, where the shard lies in it, its memory, and whether it is a replica.
using Given = std::tuple<std::string, std::vector<int64_t>, std::vector<int64_t>, Array, bool>;

struct HeldModel {
  std::vector<Given> shards;  // which keep their memory alive
  std::unique_ptr<live::LiveModel> model;
};

Dims dims_of(const std::vector<int64_t>& values, const std::string& name) {
  if (values.size() > kMaxRank) fail("{} has {} axes, and at most {} are possible", name, values.size(), kMaxRank);
  Dims dims;
  for (const int64_t value : values) dims.push_back(value);
  return dims;
}

live::Ranks live_ranks(const Ranks& ranks) {
  live::Ranks result{{std::vector<int>(ranks.rank.size()), ranks.rank.rank()}, ranks.transport.get()};
  std::iota(result.world.ranks.begin(), result.world.ranks.end(), 0);
  return result;
}

std::vector<live::Shard> shards_of(const std::vector<Given>& given, int& device) {
  std::vector<live::Shard> shards;
  for (const auto& [name, shape, offset, array, is_replica] : given) {
    View view = view_of(array, name);
    if (view.data == nullptr && view.count() > 0) fail("{} has no memory. Has the model been offloaded?", name);
    if (device == kHost) device = view.device;
    if (view.device != kHost && view.device != device)
      fail("{} is on another GPU than the rest of this rank's model", name);
    while (view.shape.rank() < std::min<int>(static_cast<int>(shape.size()), kMaxRank)) {
      view.shape = view.shape.with_leading(1);
      view.strides = view.strides.with_leading(0);
    }
    shards.push_back({name,
                      dims_of(shape, name),
                      {dims_of(offset, name), view.shape},
                      {static_cast<std::byte*>(view.data), view.dtype, view.strides},
                      view.device != kHost,
                      is_replica});
  }
  return shards;
}

void make_model(HeldModel* self, const SharedModel& described, std::vector<Given> given, const Ranks& own,
                live::Naming naming, std::optional<double> alpha, double dropout, int tensor_ranks,
                int expert_tensor_ranks) {
  auto model = without_gil([&] {
    live::Ranks ranks = live_ranks(own);
    std::vector<live::Shard> shards;
    ranks.together("the shards of a model", [&] {
      int device = kHost;
      shards = shards_of(given, device);
      ranks.backend = cuda_backend(device);
    });
    const live::AdapterSettings adapter{alpha, dropout, {.tensor = tensor_ranks, .expert_tensor = expert_tensor_ranks}};
    return std::make_unique<live::LiveModel>(*described, std::move(shards), naming, ranks, adapter);
  });
  new (self) HeldModel{std::move(given), std::move(model)};
}

}  // namespace

void bind_live_model(nb::module_& module) {
  nb::enum_<live::Naming>(module, "Naming")
      .value("parameters", live::Naming::parameters)
      .value("keys", live::Naming::keys);

  module.def(
      "agree",
      [](const Ranks& ranks, const std::string& subject, const std::optional<std::string>& problem) {
        without_gil(
            [&] { live_ranks(ranks).agree(subject, problem ? std::make_exception_ptr(Error(*problem)) : nullptr); });
      },
      "ranks"_a, "subject"_a, "problem"_a.none(), "Fails on every rank if one has a problem, or another subject.");

  nb::class_<HeldModel>(module, "LiveModel", "Weights in the memory of some ranks, which all make the same calls.")
      .def("__init__", make_model, "described"_a, "shards"_a, "ranks"_a, "naming"_a, nb::kw_only(),
           "alpha"_a = nb::none(), "dropout"_a = 0.0, "tensor_ranks"_a = 1, "expert_tensor_ranks"_a = 1,
           nb::keep_alive<1, 4>())
      .def(
          "load",
          [](const HeldModel& self, const SharedModel& checkpoint) {
            if (!checkpoint->parameters) fail("{} has no weights", checkpoint->checkpoint.name);
            without_gil([&] { self.model->load(*checkpoint); });
          },
          "checkpoint"_a)
      .def(
          "load_adapter",
          [](const HeldModel& self, const std::string& name) {
            without_gil([&] { self.model->load_adapter({.name = name, .wanted = Wanted::adapter}); });
          },
          "name"_a)
      .def(
          "let_go", [](HeldModel& self) { self.shards.clear(); },
          "From now on the caller sees to it that the memory is there when it is used.")
      .def(
          "stream",
          [](nb::pointer_and_handle<HeldModel> self, const StreamRequest& request, nb::handle memory) {
            return OpenStream(without_gil([&] { return self.p->model->stream(request.options); }), request.device,
                              nb::make_tuple(self.h, memory));
          },
          "options"_a, "memory"_a = nb::none(), "The stream keeps `memory` alive.");
}

}  // namespace mbridge::python
