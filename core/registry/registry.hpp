#pragma once

#include <deque>
#include <filesystem>

#include "core/registry/architecture.hpp"

namespace mbridge {

// The plugins that could be loaded. One that cannot is reported by its file, and the others go on.
class Registry {
 public:
  struct Plugin {
    std::string name;
    std::string version;
    std::string file;
    std::vector<Architecture> architectures;
  };
  struct Problem {
    std::string file;
    std::string message;
  };

  // Searches `paths`, then MBRIDGE_PLUGIN_PATH, then the installation. Each is a library or a folder of them, and
  // the first to claim a name keeps it.
  explicit Registry(const std::vector<std::string>& paths);

  const std::deque<Plugin>& plugins() const { return plugins_; }
  const std::vector<Problem>& problems() const { return problems_; }

  std::vector<const Architecture*> architectures() const;
  const Architecture* find(const std::string& model_type) const;
  OpDefinitions ops() const;
  std::string known_types() const;  // for messages

 private:
  void search(const std::filesystem::path& path);
  void load(const std::filesystem::path& file);
  void report(const std::filesystem::path& file, const std::string& message);

  std::deque<Plugin> plugins_;
  std::vector<Problem> problems_;
  std::vector<std::filesystem::path> seen_;
};

}  // namespace mbridge
