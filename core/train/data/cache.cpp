#include "core/train/data/cache.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

#include "core/base/interrupt.hpp"
#include "core/base/json.hpp"
#include "core/base/text.hpp"
#include "core/base/threads.hpp"
#include "core/io/crc.hpp"
#include "core/train/data/files.hpp"

namespace mbridge::train {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr uint64_t kBlock = 1 << 20;
constexpr uint64_t kWorthRemembering = 256 << 20;

Scan scan_now(const InputFile& file, int threads, const std::function<int64_t(std::string_view)>& measure) {
  std::vector<Scan> blocks(round_up(file.size(), kBlock) / kBlock);
  std::vector<std::string> buffers(threads);
  parallel_for(blocks.size(), threads, [&](size_t index, int worker) {
    throw_if_interrupted();
    std::string& block = buffers[worker];
    block.resize(std::min(kBlock, file.size() - index * kBlock));
    file.read(index * kBlock, std::as_writable_bytes(std::span(block)));
    blocks[index] = {fingerprint(block), measure ? measure(block) : 0};
  });
  Scan whole{std::to_string(file.size())};
  for (const Scan& block : blocks)
    whole = {fingerprint(whole.fingerprint + block.fingerprint), std::max(whole.highest, block.highest)};
  return whole;
}

}  // namespace

Path cache_folder() {
  if (const auto folder = environment("XDG_CACHE_HOME")) return Path(*folder) / "mbridge";
  if (const auto home = environment("HOME")) return Path(*home) / ".cache/mbridge";
  fail("there is nowhere to keep tokens: set HOME or XDG_CACHE_HOME");
}

Path token_cache_folder() {
  Path folder = cache_folder() / "tokens";
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) fail("cannot create {}: {}. Set XDG_CACHE_HOME to a folder for tokens.", folder.string(), error.message());
  return folder;
}

Descriptor lock_in_cache(const std::string& name) {
  const Path folder = token_cache_folder();
  const Path path = folder / (name + ".lock");
  Descriptor lock(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!lock) fail_errno("cannot create {} (XDG_CACHE_HOME moves the cache)", path.string());
  // On a file system without locks the work is only done twice, as every writer has a file of its own.
  while (flock(lock.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw_if_interrupted();
    usleep(20'000);
  }
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder)) {
    if (entry.path().extension() != ".partial") continue;
    const auto written = entry.last_write_time(ignored);
    if (!ignored && written < fs::file_time_type::clock::now() - 24h) fs::remove(entry, ignored);
  }
  return lock;
}

Scan scan_file(const Path& path, int threads, const std::string& purpose,
               const std::function<int64_t(std::string_view)>& measure) {
  const InputFile file(path);
  const FileStamp& stamp = file.stamp();
  // Within one tick of the file system's clock, a second change would leave the stamp as it is.
  const bool settled =
      std::chrono::system_clock::now().time_since_epoch() - std::chrono::nanoseconds(stamp.changed_ns) > 2s;
  if (file.size() < kWorthRemembering || !settled) return scan_now(file, threads, measure);

  const std::string name = fingerprint(fmt::format("{} {} {} {} {}", fs::canonical(path).string(), stamp.size,
                                                   stamp.modified_ns, stamp.changed_ns, purpose));
  const Path note = token_cache_folder() / (name + ".scan");
  const Descriptor lock = fs::exists(note) ? Descriptor() : lock_in_cache(name);
  if (!fs::exists(note)) {
    const Scan scan = scan_now(file, threads, measure);
    PendingFile pending(note.parent_path());
    pending.append(dump_json({{"fingerprint", scan.fingerprint}, {"highest", scan.highest}}));
    pending.commit(note);
  }
  const Json kept = parse_json_object(read_text(note), note.string());
  return {kept.at("fingerprint"), kept.at("highest")};
}

}  // namespace mbridge::train
