// The model of a provider.
#include "core/train/module/session.hpp"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>

#include "core/backends/open_backend.hpp"
#include "core/train/live/trainer_weights.hpp"
#include "sdk/python/bindings/calls.hpp"
#include "sdk/python/bindings/lent_shards.hpp"
#include "sdk/python/bindings/ranks.hpp"
#include "sdk/python/bindings/streams.hpp"

namespace mbridge::python {
namespace {

using namespace nb::literals;
using Numbers = std::vector<int32_t>;
using Logits = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

struct Session {
  std::shared_ptr<Backend> backend;
  int device;
  module::Session session;
  std::mutex in_use;

  template <class Work>
  auto use(const Work& work) {
    return without_gil([&] {
      const std::lock_guard alone(in_use);
      return work();
    });
  }

  // The weights as they lie now. They stay for as long as this does, even if the session plans again.
  std::shared_ptr<const void> memory() const {
    return std::make_shared<std::pair<decltype(backend), std::shared_ptr<train::Trainer>>>(backend, session.trainer());
  }
};

void open(Session* self, const std::vector<std::string>& keys, const std::string& revision, int64_t tokens,
          Ranks& ranks, std::optional<int> cuda_device, int threads) {
  without_gil([&] {
    train::Job job = train::open_job(train::read_recipe(keys), plugins(), {.revision = revision});
    const std::shared_ptr<Backend> backend =
        open_backend(cuda_device ? "cuda" : "cpu", cuda_device.value_or(0), threads);
    new (self) Session{backend, cuda_device.value_or(kHost), {std::move(job), tokens, ranks.rank, *backend}};
  });
}

std::map<std::string, double> step(Session& self, Numbers ids, Numbers lengths, Numbers labels,
                                   std::optional<double> learning_rate) {
  const module::Rows rows{std::move(ids), std::move(lengths), std::move(labels)};
  const double rate = learning_rate.value_or(self.session.job().recipe.learning_rate());
  const train::StepResult result = self.use([&] { return self.session.step(rows, rate); });
  return {{"loss", result.loss},
          {"grad_norm", result.grad_norm},
          {"labelled_tokens", result.labelled_tokens},
          {"skipped", result.is_finite ? 0 : 1}};
}

void logits(Session& self, Numbers ids, Numbers lengths, const Logits& out) {
  if (out.shape(0) != ids.size() || std::cmp_not_equal(out.shape(1), self.session.vocabulary()))
    fail("the logits need a row for each token, and a column for each id");
  const module::Rows rows{std::move(ids), std::move(lengths)};
  self.use([&] { self.session.logits(rows, out.data()); });
}

OpenStream stream(Session& self, const StreamRequest& request, const Ranks& channel) {
  auto made =
      self.use([&] { return live::stream_trainer(*self.session.trainer(), channel.transport.get(), request.options); });
  const nb::capsule memory(new std::shared_ptr<const void>(self.memory()),
                           [](void* kept) noexcept { delete static_cast<std::shared_ptr<const void>*>(kept); });
  return {std::move(made), request.device, nb::make_tuple(nb::find(self), nb::find(channel), memory)};
}

}  // namespace

void bind_session(nb::module_& module) {
  nb::class_<Session>(module, "Session", "Our trainer, whose caller brings the batches.")
      .def("__init__", &open, "recipe_keys"_a, "revision"_a, "tokens"_a, "ranks"_a, "cuda_device"_a.none(), "threads"_a,
           nb::keep_alive<1, 5>())
      .def_prop_ro("vocabulary", [](const Session& self) { return self.session.vocabulary(); })
      .def("step", &step, "ids"_a, "lengths"_a, "labels"_a, "learning_rate"_a.none())
      .def("logits", &logits, "ids"_a, "lengths"_a, "out"_a.noconvert())
      .def("shards", [](const Session& self) { return lend(self.session.shards(), self.device, self.memory()); })
      .def("forget_remainders", [](Session& self) { self.use([&] { self.session.forget_remainders(); }); })
      .def("stream", &stream, "options"_a, "channel"_a);
}

}  // namespace mbridge::python
