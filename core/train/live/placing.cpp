#include "core/train/live/placing.hpp"

#include <regex>

#include "core/formats/hf_weights.hpp"

namespace mbridge::live {
namespace {

namespace fs = std::filesystem;

constexpr const char* kArrivals = ".mbridge-new";

// Without these, loaders do not take a folder's weights.
bool is_marker(const std::string& name) {
  return name == kSafetensorsIndex || name == "model.safetensors" || name == kPeftWeightsFile;
}

bool is_replaced(const std::string& name, bool by_adapter) {
  if (by_adapter) return name == kPeftWeightsFile;
  static const std::regex weights(R"(model(-\d+-of-\d+)?\.safetensors)");
  return name == kSafetensorsIndex || std::regex_match(name, weights);
}

void move_in(const Path& arrivals, const Path& folder) {
  const bool is_adapter = fs::exists(arrivals / kPeftWeightsFile);
  std::vector<std::string> old = list_folder(folder), fresh;
  for (const auto& entry : fs::recursive_directory_iterator(arrivals)) {
    if (entry.is_regular_file()) fresh.push_back(entry.path().lexically_relative(arrivals));
  }
  std::stable_partition(old.begin(), old.end(), is_marker);
  std::stable_partition(fresh.begin(), fresh.end(), std::not_fn(is_marker));
  for (const std::string& name : old) {
    if (is_replaced(name, is_adapter)) fs::remove(folder / name);
  }
  sync_path(folder);
  for (const std::string& name : fresh) {
    fs::create_directories((folder / name).parent_path());
    fs::rename(arrivals / name, folder / name);
  }
  fs::remove_all(arrivals);
  sync_path(folder);
}

}  // namespace

void place(Output output, OutputOptions options, const Placing& placing) {
  if (placing.weights_only) {
    std::erase_if(output.side_files,
                  [](const SideFile& file) { return file.name != kSafetensorsIndex && file.name != kPeftConfigFile; });
  }
  const Path folder = options.destination;
  const bool joins = placing.joins_folder && !options.dry_run && fs::is_directory(folder);
  for (const Path& input : joins ? output.inputs : std::vector<Path>()) {
    if (fs::exists(input) && fs::equivalent(input, folder))
      fail("{} holds the model that this one began from, and is not written over. Choose another folder.",
           folder.string());
  }
  const bool is_adapter = std::ranges::count(output.side_files, kPeftConfigFile, &SideFile::name) > 0;
  if (joins && !is_adapter && fs::exists(folder / kPeftConfigFile))
    fail("{} holds an adapter, which transformers would apply to these weights. Choose another folder.",
         folder.string());
  if (joins) {
    options.destination /= kArrivals;
    options.overwrite = true;
  }
  Team alone;
  write_output(output, options, alone);
  if (joins) move_in(options.destination, folder);
}

}  // namespace mbridge::live
