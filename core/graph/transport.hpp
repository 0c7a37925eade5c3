#pragma once

#include <string_view>

#include "core/graph/device/backend.hpp"
#include "core/graph/placement.hpp"

namespace mbridge::graph {

// Messages between two ranks arrive in the order in which they were started.
struct Message {
  int peer;
  void* data;
  size_t bytes;
};

struct Collective {
  enum class Kind { exchange, all_gather, reduce_scatter };

  Kind kind = Kind::exchange;
  std::string_view purpose;  // a literal, for messages
  std::vector<Message> sends, receives;

  const Group* group = nullptr;  // if all of one take part

  // Of the other kinds: a dense vector with an equal part for each member. Each rank's own part is in place.
  Tensor whole;
};

class Transfer {
 public:
  virtual ~Transfer() = default;

  // Later work on the stream sees what arrived, and may reuse what was sent.
  virtual void wait(Stream& stream) = 0;
};

// Carries bytes between ranks. If a peer keeps it waiting too long, it fails, naming the peer and the purpose.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual std::string description() const = 0;

  // Of device memory, after the work that is on the stream so far.
  virtual std::unique_ptr<Transfer> start(Stream& stream, const Collective& collective) = 0;

  // Of ordinary memory. It returns when all is done.
  virtual void exchange_on_host(const Collective& collective) = 0;

  // A transport that has collectives of its own is given those, and first the groups that will use them. Any other
  // gets only exchanges.
  virtual bool has_collectives() const { return false; }
  virtual void connect(const Group& /*group*/) {}
};

}  // namespace mbridge::graph
