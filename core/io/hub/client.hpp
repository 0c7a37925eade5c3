#pragma once

#include <string>

#include "core/io/hub/http/http.hpp"
#include "core/io/hub/listing.hpp"
#include "core/io/hub/open_file.hpp"
#include "core/io/hub/settings.hpp"

namespace mbridge::hub {

// The hub's routes for one model. Transient failures are retried. Safe to use from several threads.
class Client {
 public:
  // With a cached copy to fall back on, a look-up is tried only once.
  Client(std::string id, bool has_fallback);

  std::string find_commit(const std::string& revision) const;
  Listing list_files(const std::string& commit) const;

  // Gives `sink` each byte of [begin, end) once and in order, however often the connection breaks.
  void read(const std::string& commit, const RepoFile& file, uint64_t begin, uint64_t end, const ByteSink& sink) const;

 private:
  http::Get request_for(const std::string& url, int timeout) const;
  http::Response look_up(const std::string& url, const std::string& revision, std::string& body) const;
  [[noreturn]] void refuse(const http::Response& response, const std::string& subject,
                           const std::string& revision) const;

  std::string id_;
  NetworkSettings settings_;
  int lookup_attempts_;
};

}  // namespace mbridge::hub
