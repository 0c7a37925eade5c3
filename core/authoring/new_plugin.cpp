#include "core/authoring/new_plugin.hpp"

#include "core/authoring/shell_word.hpp"
#include "core/base/error.hpp"
#include "core/base/module.hpp"
#include "core/base/text.hpp"

namespace mbridge::authoring {
namespace {

namespace fs = std::filesystem;

// It goes into C++, CMake, JSON and file names as it is.
void require_plain(const std::string& name) {
  const bool is_plain = !name.empty() && name.size() <= 64 && name[0] >= 'a' && name[0] <= 'z' &&
                        name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-") == name.npos;
  if (!is_plain) {
    throw UsageError(
        fmt::format("'{}' cannot name a plugin. Like a model_type, it should be a lower-case letter and then up to 63 "
                    "of a-z, 0-9, _ and -. --output chooses the folder.",
                    name));
  }
}

// "my_model" gives "MyModel".
std::string class_prefix(const std::string& name) {
  std::string prefix;
  bool starts_word = true;
  for (const char letter : name) {
    const bool separates = letter == '_' || letter == '-';
    if (!separates) prefix += starts_word ? static_cast<char>(std::toupper(letter)) : letter;
    starts_word = separates;
  }
  return prefix;
}

// In a template, every other part between at signs is NAME or CLASS.
std::string filled(const char* file, const std::string& name) {
  std::string text;
  bool is_field = false;
  for (const std::string& part : split(read_text(installation_folder() / "lib/mbridge/template" / file), '@')) {
    text += !is_field ? part : part == "CLASS" ? class_prefix(name) : name;
    is_field = !is_field;
  }
  return text;
}

}  // namespace

std::string start_plugin(const std::string& name, const Path& folder) {
  require_plain(name);
  if (fs::exists(fs::symlink_status(folder)) && !(fs::is_directory(folder) && fs::is_empty(folder)))
    fail("{} exists, and is not an empty folder. Choose another name, or another folder with --output.",
         folder.string());
  const std::pair<std::string, std::string> files[] = {{"CMakeLists.txt", filled("CMakeLists.txt", name)},
                                                       {name + ".cpp", filled("plugin.cpp", name)},
                                                       {"tiny/config.json", filled("tiny/config.json", name)}};
  for (const auto& [file, text] : files) write_file(folder / file, text);
  return fmt::format(
      "  cd {}\n"
      "  cmake -B build -DCMAKE_BUILD_TYPE=Release -DCMAKE_PREFIX_PATH={}\n"
      "  cmake --build build\n"
      "  ctest --test-dir build --verbose\n",
      shell_word(folder), shell_word(installation_folder()));
}

}  // namespace mbridge::authoring
