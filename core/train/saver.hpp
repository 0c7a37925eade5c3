#pragma once

#include <future>

#include "core/base/team.hpp"
#include "core/io/staging.hpp"
#include "core/train/snapshot.hpp"

namespace mbridge::train {

// Writes a run's iterations. All ranks write their parts side by side in a hidden folder, which rank 0 completes and
// renames. Every rank must make the same calls.
class Saver {
 public:
  Saver(Trainer& trainer, const Registry& registry, Team& team);

  // From a GPU, the files are written while training goes on, and the iteration appears once finish() is called.
  void begin(const Position& position, bool prunes);
  bool is_open() const { return staging_.has_value(); }
  bool is_writing() const;
  void finish();

 private:
  void write_part();
  void complete();
  void export_safetensors();
  void forget_old_iterations() const;

  Trainer& trainer_;
  const Registry& registry_;
  Team& team_;
  Path run_;
  Snapshot snapshot_;
  Position position_;
  bool prunes_ = false;
  std::optional<Staging> staging_;
  std::future<void> writing_;  // last, so that it ends first
};

// Rank 0 calls this before the first step. It refuses a folder that holds another run, or later iterations of this one,
// or has no room for a save. The result keeps other runs out.
Descriptor claim_run_folder(const Job& job);

}  // namespace mbridge::train
