#include <mpi.h>

#include <thread>

#include "core/base/error.hpp"
#include "core/base/module.hpp"
#include "core/parallel/stall.hpp"

namespace mbridge::parallel {
namespace {

using graph::Collective;
using graph::Message;

class MpiTransfer final : public graph::Transfer {
 public:
  MpiTransfer(const Collective& messages, int tag, Seconds limit) : purpose_(messages.purpose), limit_(limit) {
    for (const Message& message : messages.receives) post(message, tag, MPI_Irecv);
    for (const Message& message : messages.sends) post(message, tag, MPI_Isend);
  }

  void wait(Stream& /*stream*/) override { finish(); }

  // Polls eagerly at first, and then leaves the core to ranks that share it.
  void finish() {
    using namespace std::chrono_literals;
    const auto start = std::chrono::steady_clock::now();
    for (size_t i = 0; i < requests_.size(); ++i) {
      for (int done = 0; MPI_Test(&requests_[i], &done, MPI_STATUS_IGNORE), done == 0;) {
        const auto waited = std::chrono::steady_clock::now() - start;
        if (waited > limit_) fail("{}", stall_message(limit_, fmt::format("rank {}", peers_[i]), purpose_));
        waited < 1s ? std::this_thread::yield() : std::this_thread::sleep_for(50us);
      }
    }
  }

 private:
  template <class Post>
  void post(const Message& message, int tag, const Post& start) {
    constexpr size_t kMost = 1 << 30;  // MPI counts in an int
    for (size_t done = 0; done < message.bytes; done += kMost) {
      start(static_cast<std::byte*>(message.data) + done, static_cast<int>(std::min(kMost, message.bytes - done)),
            MPI_BYTE, message.peer, tag, MPI_COMM_WORLD, &requests_.emplace_back());
      peers_.push_back(message.peer);
    }
  }

  std::string_view purpose_;
  Seconds limit_;
  std::vector<MPI_Request> requests_;
  std::vector<int> peers_;
};

// For a back end whose memory is the host's, and whose work is done when a call returns.
class MpiTransport final : public graph::Transport {
 public:
  explicit MpiTransport(Seconds limit) : limit_(limit) {}

  std::string description() const override { return "Open MPI"; }
  std::unique_ptr<graph::Transfer> start(Stream& /*stream*/, const Collective& messages) override {
    return std::make_unique<MpiTransfer>(messages, 0, limit_);
  }
  void exchange_on_host(const Collective& messages) override { MpiTransfer(messages, 1, limit_).finish(); }

 private:
  Seconds limit_;
};

}  // namespace
}  // namespace mbridge::parallel

// MPI must have been joined.
MBRIDGE_EXPORT mbridge::graph::Transport* mbridge_open_mpi_transport(double limit_seconds) {
  return new mbridge::parallel::MpiTransport(mbridge::parallel::Seconds(limit_seconds));
}
