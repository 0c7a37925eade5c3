#include "core/parallel/thread_transport.hpp"

#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <thread>

#include "core/base/error.hpp"

namespace mbridge::parallel {
namespace {

using graph::Collective;
using graph::Message;

// One end of a message. Whichever end is posted second makes the copy.
struct End {
  Message message;
  bool sends;
  bool done = false;
};

struct Exchange {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::tuple<int, int, bool>, std::deque<std::shared_ptr<End>>>
      unmatched;  // by sender, receiver and "on host"
};

class ThreadTransfer final : public graph::Transfer {
 public:
  // Without a stream, the messages are in ordinary memory.
  ThreadTransfer(Exchange& exchange, int rank, Stream* stream, const Collective& messages, Seconds limit)
      : exchange_(exchange), purpose_(messages.purpose), limit_(limit) {
    if (stream != nullptr) stream->synchronize();
    for (const Message& message : messages.receives) post(rank, stream, {message, false});
    for (const Message& message : messages.sends) post(rank, stream, {message, true});
  }

  void wait(Stream& /*stream*/) override { finish(); }

  void finish() {
    std::unique_lock lock(exchange_.mutex);
    for (const std::shared_ptr<End>& end : ends_) {
      if (!exchange_.changed.wait_for(lock, limit_, [&] { return end->done; }))
        fail("{}", stall_message(limit_, fmt::format("rank {}", end->message.peer), purpose_));
    }
  }

 private:
  void post(int rank, Stream* stream, const End& posted) {
    const std::shared_ptr<End> own = ends_.emplace_back(std::make_shared<End>(posted));
    const int peer = own->message.peer;
    std::unique_lock lock(exchange_.mutex);
    auto& queue = exchange_.unmatched[{own->sends ? rank : peer, own->sends ? peer : rank, stream == nullptr}];
    if (queue.empty() || queue.front()->sends == own->sends) return queue.push_back(own);
    const std::shared_ptr<End> other = queue.front();
    queue.pop_front();
    lock.unlock();

    const Message &from = (own->sends ? own : other)->message, &to = (own->sends ? other : own)->message;
    if (from.bytes != to.bytes)
      fail("{} bytes were sent and {} expected, between this rank and rank {}, for {}", from.bytes, to.bytes, peer,
           purpose_);
    if (stream != nullptr) {
      stream->copy(to.data, from.data, from.bytes);
      stream->synchronize();
    } else if (from.bytes > 0) {
      std::memcpy(to.data, from.data, from.bytes);
    }
    lock.lock();
    own->done = other->done = true;
    exchange_.changed.notify_all();
  }

  Exchange& exchange_;
  std::string_view purpose_;
  Seconds limit_;
  std::vector<std::shared_ptr<End>> ends_;
};

class ThreadTransport final : public graph::Transport {
 public:
  ThreadTransport(Exchange& exchange, int rank, Seconds limit) : exchange_(exchange), rank_(rank), limit_(limit) {}

  std::string description() const override { return "copies inside this process"; }
  std::unique_ptr<graph::Transfer> start(Stream& stream, const Collective& messages) override {
    return std::make_unique<ThreadTransfer>(exchange_, rank_, &stream, messages, limit_);
  }
  void exchange_on_host(const Collective& messages) override {
    ThreadTransfer(exchange_, rank_, nullptr, messages, limit_).finish();
  }

 private:
  Exchange& exchange_;
  int rank_;
  Seconds limit_;
};

}  // namespace

void run_on_threads(int ranks, Seconds limit, const std::function<void(int, graph::Transport&)>& body) {
  Exchange exchange;
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      ThreadTransport transport(exchange, rank, limit);
      body(rank, transport);
    });
  }
}

}  // namespace mbridge::parallel
