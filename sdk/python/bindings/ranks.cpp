#include "sdk/python/bindings/ranks.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "sdk/python/bindings/calls.hpp"

namespace mbridge::python {
namespace {

using namespace nb::literals;
using graph::Collective;
using graph::Message;

// A Python object that may be dropped without the GIL.
class Held {
 public:
  explicit Held(nb::object object) : object_(std::move(object)) {}
  ~Held() {
    const nb::gil_scoped_acquire gil;
    object_.reset();
  }
  const nb::object* operator->() const { return &object_; }

 private:
  nb::object object_;
};

class TorchTransfer final : public graph::Transfer {
 public:
  explicit TorchTransfer(nb::object transfer) : transfer_(std::move(transfer)) {}

  void wait(Stream& /*stream*/) override {
    const nb::gil_scoped_acquire gil;
    transfer_->attr("wait")();
  }

 private:
  Held transfer_;
};

class TorchTransport final : public graph::Transport {
 public:
  TorchTransport(nb::object exchange, int device) : exchange_(std::move(exchange)), device_(device) {}

  std::string description() const override { return "torch.distributed"; }

  std::unique_ptr<graph::Transfer> start(Stream& stream, const Collective& messages) override {
    stream.synchronize();  // PyTorch's streams know nothing of ours
    const nb::gil_scoped_acquire gil;
    return std::make_unique<TorchTransfer>(post("start", messages, device_));
  }

  void exchange_on_host(const Collective& messages) override {
    const nb::gil_scoped_acquire gil;
    post("start_on_host", messages, kHost).attr("wait")();
  }

 private:
  nb::object post(const char* method, const Collective& messages, int device) const {
    const auto views = [&](const std::vector<Message>& all) {
      nb::list list;
      for (const auto& [peer, data, bytes] : all) {
        if (bytes == 0) continue;
        list.append(
            nb::make_tuple(peer, to_torch(View::dense(data, DType::u8, {static_cast<int64_t>(bytes)}, device))));
      }
      return list;
    };
    return exchange_->attr(method)(views(messages.sends), views(messages.receives), std::string(messages.purpose));
  }

  Held exchange_;
  int device_;
};

}  // namespace

void bind_ranks(nb::module_& module) {
  nb::class_<Ranks>(module, "Ranks", "This process among those that share a model.")
      .def(nb::init<>())
      .def(
          "__init__",
          [](Ranks* self, nb::object exchange, int rank, int size, std::optional<int> cuda_device) {
            const int device = cuda_device.value_or(kHost);
            auto transport = std::make_unique<TorchTransport>(std::move(exchange), device);
            const parallel::Rank own(rank, size, 1, transport.get());
            new (self) Ranks{std::move(transport), own, device};
          },
          "exchange"_a, "rank"_a, "size"_a, "cuda_device"_a.none())
      .def_prop_ro("rank", [](const Ranks& self) { return self.rank.rank(); })
      .def_prop_ro("size", [](const Ranks& self) { return self.rank.size(); })
      .def("barrier", [](Ranks& self) { without_gil([&] { self.rank.barrier(); }); })
      .def(
          "broadcast",
          [](Ranks& self, const std::string& text) { return without_gil([&] { return self.rank.broadcast(text); }); },
          "text"_a, "Every rank gets the text of rank 0.");
}

}  // namespace mbridge::python
