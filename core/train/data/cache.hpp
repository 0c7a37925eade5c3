#pragma once

#include <functional>

#include "core/io/file.hpp"

namespace mbridge::train {

// mbridge's folder in the user's cache.
Path cache_folder();

// The folder for tokens within it, made if need be.
Path token_cache_folder();

// While it is open, other processes that ask for the same name wait, and so find the work done.
// Taking it also clears away what killed runs left half written.
Descriptor lock_in_cache(const std::string& name);

struct Scan {
  std::string fingerprint;
  int64_t highest = 0;  // of what `measure` returned
};

// Reads a whole file in blocks, which hold whole 8-byte words. For a large file the result is kept until the file is
// next touched, under `purpose`, which must tell one `measure` from another.
Scan scan_file(const Path& path, int threads, const std::string& purpose = "",
               const std::function<int64_t(std::string_view block)>& measure = nullptr);

}  // namespace mbridge::train
