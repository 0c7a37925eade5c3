#pragma once

#include "core/parallel/launch.hpp"
#include "core/parallel/stall.hpp"

namespace mbridge::parallel {

// One rank of a training job, as a Team whose waits have the transport's time limit.
class Rank final : public Team {
 public:
  Rank() = default;
  Rank(int rank, int size, int neighbours, graph::Transport* transport)
      : transport(transport), neighbours(neighbours), rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::string broadcast(std::string text) override;
  void barrier() override;

  // Fails unless rank 0 says the same.
  void require_agreement(const std::string& text, const char* what);

  // Reports the error and ends this process at once. Its launcher then ends the other ranks.
  [[noreturn]] void end_job(const std::exception& error) const;

  graph::Transport* transport = nullptr;  // null for a rank on its own
  int neighbours = 1;                     // the ranks that share its device's memory, itself included

 private:
  int rank_ = 0, size_ = 1;
};

// Fails under a launcher that gives its processes no way to find each other.
void refuse_torchrun();

// Starts this very command as ranks on this machine, and returns their exit status. SIGINT and SIGTERM reach them as a
// request to save and stop.
int relaunch(int ranks);

// For processes that have joined a team: Open MPI, and NCCL in front of that for a GPU's data.
std::unique_ptr<graph::Transport> open_host_transport(Seconds limit);
std::unique_ptr<graph::Transport> add_nccl(std::unique_ptr<graph::Transport> on_host, const Team& team, Seconds limit);

}  // namespace mbridge::parallel
