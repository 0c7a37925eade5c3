#pragma once

#include <string>

namespace mbridge {

// The processes that share one job. This base class is a team of one.
class Team {
 public:
  virtual ~Team() = default;

  virtual int rank() const { return 0; }
  virtual int size() const { return 1; }
  bool leads() const { return rank() == 0; }

  // The same among the ranks on this machine.
  virtual int local_rank() const { return 0; }
  virtual int local_size() const { return 1; }

  // Every rank gets the leader's text.
  virtual std::string broadcast(std::string text) { return text; }
  virtual void barrier() {}

  // Ends every rank at once. A rank that failed must call this, or the others would wait for it.
  virtual void abort() {}
};

}  // namespace mbridge
