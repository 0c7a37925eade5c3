#include "core/train/servers/servers.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "sdk/python/bindings/calls.hpp"
#include "sdk/python/bindings/ranks.hpp"
#include "sdk/python/bindings/streams.hpp"

namespace mbridge::python {
namespace {

using namespace nb::literals;
using servers::Servers;
using servers::TokenIds;

void open_servers(Servers* self, Ranks& ranks, const std::vector<std::string>& urls, const StreamRequest& stream,
                  const std::string& route, const std::optional<Path>& folder, double timeout, int64_t retries,
                  const std::string& adapter_name, int gpu) {
  without_gil([&] {
    new (self)
        Servers({urls, route, folder.value_or(""), timeout, retries, adapter_name, gpu, stream.options}, ranks.rank);
  });
}

std::shared_ptr<live::WeightStream> open_stream(nb::handle make, const live::StreamOptions& options, int gpu) {
  const nb::gil_scoped_acquire gil;
  nb::object made = make(StreamRequest{options, options.device != nullptr ? gpu : kHost});
  auto& open = nb::cast<OpenStream&>(made);
  live::WeightStream& stream = open.get();
  return {&stream, [&open, owner = made.release()](live::WeightStream*) {
            const nb::gil_scoped_acquire again;
            open.close();
            owner.dec_ref();
          }};
}

std::string sync_stream(Servers& self, const nb::typed<nb::callable, OpenStream(StreamRequest)>& make_stream) {
  return without_gil([&] {
    return dump_json(self.sync(
        [&](const live::StreamOptions& options) { return open_stream(make_stream, options, self.options().gpu); }));
  });
}

std::string sync_checkpoint(Servers& self, const std::string& name, const std::optional<std::string>& adapter_name) {
  const Registry& registry = plugins();
  // It is opened within the sync, so that a failure reaches all ranks.
  const auto make = [&](const live::StreamOptions& options) -> std::shared_ptr<live::WeightStream> {
    if (!self.leads()) return nullptr;
    const Model model = open_model(open_checkpoint({.name = name}), {}, registry);
    const auto adapter =
        adapter_name ? open_adapter(open_checkpoint({.name = *adapter_name, .wanted = Wanted::adapter}), model, {})
                     : nullptr;
    return live::stream_checkpoint(model, adapter, options);
  };
  return without_gil([&] { return dump_json(self.sync(make)); });
}

std::vector<std::pair<TokenIds, bool>> complete(const Servers& self, const std::vector<TokenIds>& prompts, int64_t n,
                                                double temperature, double top_p, int64_t top_k, int64_t max_tokens,
                                                const TokenIds& stop_ids, uint64_t seed) {
  const servers::Sampling sampling{temperature, top_p, top_k, max_tokens, stop_ids, seed};
  std::vector<std::pair<TokenIds, bool>> all;
  for (auto& [tokens, ended] : without_gil([&] { return self.complete(prompts, n, sampling); }))
    all.emplace_back(std::move(tokens), ended);
  return all;
}

}  // namespace

void bind_servers(nb::module_& module) {
  nb::class_<Servers>(module, "Servers", "Running vLLM or SGLang servers. A sync returns its report as JSON.")
      .def("__init__", open_servers, "ranks"_a, "urls"_a, "stream"_a, "route"_a, "folder"_a.none(), "timeout"_a,
           "retries"_a, "adapter_name"_a, "gpu"_a, nb::keep_alive<1, 2>())
      .def_prop_ro("route", &Servers::route)
      .def("sync", sync_stream, "make_stream"_a)
      .def("sync_checkpoint", sync_checkpoint, "name"_a, "adapter"_a.none())
      .def("complete", complete, "prompts"_a, "n"_a, "temperature"_a, "top_p"_a, "top_k"_a, "max_tokens"_a,
           "stop_ids"_a, "seed"_a);
}

}  // namespace mbridge::python
