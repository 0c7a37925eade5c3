#pragma once

#include <filesystem>
#include <string>

// What the environment asks of a hub client.
namespace mbridge::hub {

std::filesystem::path cache_folder();
bool is_offline();

struct NetworkSettings {
  std::string endpoint;  // without a final slash
  std::string token;     // may be empty, like the next two
  std::string ca_file;
  std::string ca_folder;
  int lookup_timeout;  // seconds without an answer
  int download_timeout;
};

NetworkSettings network_settings();

}  // namespace mbridge::hub
