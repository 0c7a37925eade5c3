#pragma once

#include <exception>
#include <functional>

#include "core/base/error.hpp"
#include "core/base/text.hpp"
#include "core/graph/transport.hpp"

namespace mbridge::live {

// The ranks that hold a model between them. The default is one rank, with its shards in host memory.
struct Ranks {
  graph::Group world;
  graph::Transport* transport = nullptr;
  Backend* backend = nullptr;                                        // of the shards that are on a device
  bool shares_memory = environment("MBRIDGE_SHARED_MEMORY") != "0";  // with the ranks of this machine

  // Peers are places in `world`. It fails with Disagreement.
  void exchange(graph::Collective messages) const;

  // Each rank's bytes, on every rank.
  std::vector<std::string> gather(const std::string& own) const;

  // Fails on every rank if one has a problem, or another subject than the rest.
  void agree(const std::string& subject, const std::exception_ptr& problem = nullptr) const;

  // Does this rank's share of some work, and fails on every rank if it failed on one.
  void together(const std::string& subject, const std::function<void()>& work) const;
};

// A failure that the other ranks know of, or cannot be told of.
struct Disagreement : Error {
  using Error::Error;
};

}  // namespace mbridge::live
