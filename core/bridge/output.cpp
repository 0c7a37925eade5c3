#include "core/bridge/output.hpp"

#include <malloc.h>

#include <sstream>

#include "core/base/interrupt.hpp"
#include "core/base/log.hpp"
#include "core/base/memory.hpp"
#include "core/base/module.hpp"
#include "core/base/text.hpp"
#include "core/io/crc.hpp"
#include "core/io/image_writer.hpp"
#include "core/io/staging.hpp"

namespace mbridge {
namespace {

// A batch ends with a sync and a mark in the journal, and is what a kill can cost.
uint64_t batch_bytes(uint64_t share) { return std::clamp<uint64_t>(share / 8, 1 << 20, uint64_t{4} << 30); }

std::string job_fingerprint(const Output& output) {
  std::string text = fmt::format("{}\n{}\n{}", version(), output.identity, output.source->identity());
  for (const auto& image : output.images) text += fmt::format("{} {}\n", image->name, image->size);
  for (const TensorInfo& tensor : output.source->tensors()) text += static_cast<char>(tensor.dtype);
  for (const SideFile& file : output.side_files) text += fmt::format("{} {}\n", file.name, fingerprint(file.content));
  return fingerprint(text);
}

Outcome planned_outcome(const Output& output, const Staging& staging) {
  Outcome outcome{.destination = staging.destination(),
                  .tensors = output.source->tensors().size(),
                  .free_bytes = staging.free_bytes()};
  for (const TensorInfo& tensor : output.source->tensors()) outcome.elements += element_count(tensor.shape);
  for (const auto& image : output.images) outcome.files.emplace_back(image->name, image->size);
  for (const SideFile& file : output.side_files) outcome.files.emplace_back(file.name, file.size());
  for (const auto& [name, size] : outcome.files) outcome.bytes += size;
  return outcome;
}

class Job {
 public:
  Job(const Output& output, const OutputOptions& options, Team& team)
      : output_(output),
        options_(options),
        team_(team),
        fingerprint_(job_fingerprint(output)),
        staging_(options.destination, fingerprint_),
        outcome_(planned_outcome(output, staging_)) {}

  Outcome run() {
    if (team_.leads() && !options_.dry_run && std::filesystem::exists(staging_.destination())) staging_.sweep();
    if (team_.leads() && !staging_.already_committed()) staging_.check_destination(options_.overwrite, output_.inputs);
    if (options_.dry_run) return outcome_;
    const InterruptScope interruptible;
    try {
      write_images(agree(team_.leads() ? prepare() : std::vector<Span>()));
      team_.barrier();
      if (team_.leads()) finish();
      team_.barrier();
    } catch (const std::exception& error) {
      abandon(error);
      throw;
    }
    return outcome_;
  }

 private:
  // Returns the spans that are on the disk already.
  std::vector<Span> prepare() {
    staging_.claim();
    if (staging_.already_committed()) return spans_to_write(output_.images, {});
    std::vector<Span> finished = staging_.finished_spans(output_.images);
    worth_keeping_ = !finished.empty();
    const uint64_t needed = outcome_.bytes - std::min(outcome_.bytes, staging_.bytes_held());
    if (needed > staging_.free_bytes()) {
      throw SystemError(
          ENOSPC,
          fmt::format("{} needs {} more, and its disk has {} free. Make room, or choose another disk",
                      staging_.destination().string(), format_bytes(needed), format_bytes(staging_.free_bytes())));
    }
    if (output_.check_source) output_.check_source();
    create_files(staging_.output(), output_.images);
    return finished;
  }

  // The ranks planned apart, so they must have seen the same source.
  std::vector<Span> agree(const std::vector<Span>& leaders_finished) {
    std::string message = fingerprint_;
    for (const Span& span : leaders_finished) message += fmt::format(" {} {} {}", span.image, span.begin, span.end);
    std::istringstream received(team_.broadcast(message));
    if (received >> message; message != fingerprint_) {
      fail(
          "rank {} planned another job than rank 0. All ranks need the same options, plugins and files; on a live run, "
          "pass --iteration.",
          team_.rank());
    }
    std::vector<Span> finished;
    for (Span span; received >> span.image >> span.begin >> span.end;) finished.push_back(span);
    return finished;
  }

  void write_images(const std::vector<Span>& finished) {
    const std::vector<Span> pending = spans_to_write(output_.images, finished);
    outcome_.resumed_bytes = total_size(spans_to_write(output_.images, {})) - total_size(pending);
    if (team_.leads() && outcome_.resumed_bytes > 0) {
      log::info("resuming: {} of {} are written already", format_bytes(outcome_.resumed_bytes),
                format_bytes(outcome_.bytes));
    }
    // The other ranks are writing into the same folder.
    worth_keeping_ |= team_.size() > 1;
    const std::vector<Span> share = share_of(pending, team_.rank(), team_.size());
    log::debug("rank {} of {} writes {} bytes", team_.rank(), team_.size(), total_size(share));
    ImageWriter writer(staging_.output(), output_.images, options_.threads, room_for_buffers());
    Progress progress(team_.size() > 1 ? output_.verb + " (rank 0)" : output_.verb, total_size(share),
                      options_.show_progress && team_.leads());
    for (const std::vector<Span>& batch : batches_of(share, batch_bytes(total_size(share)))) {
      writer.write(batch, progress);
      output_.source->confirm_reads();
      staging_.record(batch);
      worth_keeping_ = true;
    }
    outcome_.direct_io = writer.direct();
  }

  void finish() {
    if (staging_.already_committed()) return staging_.discard();
    for (const SideFile& file : output_.side_files) file.write(staging_.output());
    if (options_.verify) output_.check_result(staging_.output());
    staging_.commit(options_.overwrite);
  }

  // A full disk or a signal passes, and the work is kept. Bad input does not, and nothing is left of its output.
  void abandon(const std::exception& error) {
    const auto* system = dynamic_cast<const SystemError*>(&error);
    const bool may_pass = (system != nullptr && system->code != ENOENT) ||
                          dynamic_cast<const Interrupted*>(&error) != nullptr ||
                          dynamic_cast<const std::filesystem::filesystem_error*>(&error) != nullptr;
    if (!worth_keeping_ || !(may_pass || team_.size() > 1)) return staging_.discard();
    log::info("the same command will go on from the work kept in {}; remove that folder to give up",
              staging_.root().string());
  }

  const Output& output_;
  const OutputOptions& options_;
  Team& team_;
  std::string fingerprint_;
  Staging staging_;
  Outcome outcome_;
  bool worth_keeping_ = false;
};

}  // namespace

Outcome write_output(const Output& output, const OutputOptions& options, Team& team) {
#ifdef __GLIBC__
  malloc_trim(0);  // planning a model of many tensors frees about as much as the write buffers are about to take
#endif
  return Job(output, options, team).run();
}

}  // namespace mbridge
