#include "core/io/hub/download.hpp"

#include <fcntl.h>

#include <algorithm>
#include <mutex>
#include <thread>

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/base/text.hpp"
#include "core/io/hub/workers.hpp"

namespace mbridge::hub {
namespace {

namespace fs = std::filesystem;

void check(const std::stop_token& stop) {
  if (stop.stop_requested()) fail("another download failed");
}

uint64_t size_or_zero(const fs::path& path) {
  std::error_code error;
  const uint64_t size = fs::file_size(path, error);
  return error ? 0 : size;
}

std::unique_ptr<http::Digest> start_digest(const RepoFile& file) {
  if (!file.lfs_sha256.empty()) return http::make_digest(http::Hash::sha256);
  auto digest = http::make_digest(http::Hash::sha1);
  digest->update(fmt::format("blob {}", file.size) + '\0');  // Git hashes this header with the content
  return digest;
}

class Download {
 public:
  Download(const Client& client, const Cache& cache, const std::string& commit, const ProgressSink& progress)
      : client_(client), cache_(cache), commit_(commit), progress_(progress) {}

  void run(const RepoFiles& files) {
    for (const RepoFile& file : files) {
      if (cache_.has_blob(file) || reached_.contains(file.blob_name())) continue;
      total_ += file.size;
      done_ += reached_[file.blob_name()] = std::min(file.size, size_or_zero(cache_.partial_blob(file)));
    }
    if (const uint64_t available = fs::space(cache_.blob(files.front()).parent_path()).available;
        total_ - done_ > available) {
      fail("the download needs {}, but {} has {} free. Make room, or set HF_HUB_CACHE to a larger disk.",
           format_bytes(total_ - done_), cache_.root().string(), format_bytes(available));
    }
    if (progress_ && total_ > 0) progress_(done_, total_);
    for_each_file(files, [this](const RepoFile& file, const std::stop_token& stop) { add(file, stop); });
  }

 private:
  void add(const RepoFile& file, const std::stop_token& stop) {
    const auto lock = wait_for_lock(file, stop);
    if (!cache_.has_blob(file)) {
      // What an earlier run left may be damaged, which says nothing against the server: start once more.
      const bool resumed = size_or_zero(cache_.partial_blob(file)) > 0;
      if (!fetch(file, stop) && !(resumed && fetch(file, stop))) {
        fail("{} arrived damaged: its hash is not {}, which the hub lists. The download was discarded; try again.",
             file.path, file.blob_name());
      }
    }
    cache_.link(commit_, file);
    report(file, file.size);
  }

  std::unique_ptr<OpenFile> wait_for_lock(const RepoFile& file, const std::stop_token& stop) const {
    for (int tries = 1;; ++tries) {
      auto lock = std::make_unique<OpenFile>(cache_.lock(file), O_RDWR | O_CREAT | O_NOFOLLOW);
      if (lock->try_lock()) return lock;
      if (tries == 10) log::info("Waiting for another download of {} to end", file.path);
      check(stop);
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
  }

  // Completes the partial blob and publishes it, or discards it if its hash is wrong.
  bool fetch(const RepoFile& file, const std::stop_token& stop) {
    const fs::path path = cache_.partial_blob(file);
    OpenFile partial(path, O_RDWR | O_CREAT | O_NOFOLLOW);
    const auto digest = start_digest(file);
    uint64_t size = 0;
    const auto take = [&](std::string_view bytes) {
      check(stop);
      digest->update(bytes);
      size += bytes.size();
    };
    partial.read_to_end(take);
    client_.read(commit_, file, size, file.size, [&](std::string_view bytes) {
      partial.write(bytes);
      take(bytes);
      report(file, size);
    });
    if (digest->finish() != file.blob_name()) {
      fs::remove(path);
      return false;
    }
    partial.sync();
    fs::rename(path, cache_.blob(file));
    return true;
  }

  void report(const RepoFile& file, uint64_t size) {
    const std::lock_guard lock(mutex_);
    const auto reached = reached_.find(file.blob_name());
    if (reached == reached_.end() || size <= reached->second) return;
    done_ += size - std::exchange(reached->second, size);
    if (progress_) progress_(done_, total_);
  }

  const Client& client_;
  const Cache& cache_;
  const std::string& commit_;
  const ProgressSink& progress_;
  std::mutex mutex_;
  std::map<std::string, uint64_t> reached_;  // bytes so far of each blob that the cache lacked
  uint64_t done_ = 0;
  uint64_t total_ = 0;
};

}  // namespace

void download(const Client& client, const Cache& cache, const std::string& commit, const RepoFiles& files,
              const ProgressSink& progress) {
  RepoFiles absent = files;
  std::erase_if(absent, [&](const RepoFile& file) { return cache.has_file(commit, file); });
  if (absent.empty()) return;
  cache.create_folders();
  Download(client, cache, commit, progress).run(absent);
}

}  // namespace mbridge::hub
