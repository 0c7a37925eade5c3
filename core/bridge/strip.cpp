#include "core/bridge/conversion.hpp"
#include "core/formats/run_folder.hpp"
#include "core/formats/torch_dist_reader.hpp"
#include "core/formats/torch_dist_writer.hpp"

namespace mbridge {
namespace fs = std::filesystem;
namespace {

// Everything in the iteration but what is written anew, or speaks of what is left out.
void copy_other_files(const Path& from, const std::string& to, std::vector<SideFile>& files) {
  constexpr std::array kLeftOut{torch_dist::kIndexFile, torch_dist::kMarkerFile, kProvenanceFile, "integrity.json"};
  std::set<std::string> names;
  for (const auto& entry : fs::recursive_directory_iterator(from)) {
    const Path name = entry.path().lexically_relative(from);
    const bool rewritten = std::find(kLeftOut.begin(), kLeftOut.end(), name) != kLeftOut.end() ||
                           (name.extension() == ".distcp" && !name.has_parent_path());
    if (!rewritten && !entry.is_directory()) names.insert(name);
  }
  for (const std::string& name : names)
    files.push_back({.name = to + name, .copied_from = copy_of(from, name).copied_from});
}

}  // namespace

Output plan_strip(const Checkpoint& checkpoint, const ConversionOptions& options) {
  const auto reader = std::dynamic_pointer_cast<const torch_dist::Reader>(checkpoint.stored);
  if (!reader)
    fail("{} is not a torch_dist checkpoint. `mbridge import` makes one, with no optimizer state, from any format.",
         checkpoint.name);
  const bool is_release = checkpoint.folder.filename() == "release";
  const int64_t iteration = checkpoint.iteration.value_or(1);
  const std::string folder = (is_release ? "release" : iteration_name(iteration)) + "/";

  torch_dist::Writer writer(*reader, folder);
  for (size_t tensor = 0; tensor < reader->tensors().size(); ++tensor) {
    for (const Box& chunk : reader->chunks_of(tensor)) writer.add_chunk(tensor, chunk);
  }
  // Keys that share an item still do.
  std::map<std::pair<uint32_t, uint64_t>, std::vector<const torch_dist::Index::Object*>> items;
  for (const torch_dist::Index::Object& object : reader->objects())
    items[{object.file, object.offset}].push_back(&object);
  for (const auto& [place, objects] : items) {
    std::vector<std::string> keys;
    for (const auto* object : objects) keys.push_back(object->key);
    const auto* object = objects.front();
    reader->require_whole(*object);
    writer.add_object(keys, object->length, [from = reader.get(), object] { return from->read_object(*object); });
  }

  Output output{.verb = "strip", .source = reader, .inputs = protected_paths(checkpoint)};
  torch_dist::Index index;
  std::tie(output.images, index) = writer.finish();
  std::vector<SideFile>& files = output.side_files;
  copy_other_files(checkpoint.folder, folder, files);
  const Path run = fs::canonical(checkpoint.folder).parent_path();
  if (fs::exists(run / kTrackerFile) && fs::exists(run / "args.json")) files.push_back(copy_of(run, "args.json"));
  if (fs::exists(checkpoint.folder / "train_state.pt"))
    files.push_back({.name = "latest_train_state.pt", .copied_from = checkpoint.folder / "train_state.pt"});
  Json provenance = make_provenance("strip", checkpoint, nullptr, options.recorded);
  HfLayout::from_provenance(checkpoint.provenance).add_to(provenance);
  files.push_back({folder + kProvenanceFile, dump_json(provenance)});
  files.push_back({folder + torch_dist::kIndexFile, torch_dist::write_index(index)});
  files.push_back({folder + torch_dist::kMarkerFile, std::string(torch_dist::kMarker)});
  files.push_back({kTrackerFile, is_release ? "release" : std::to_string(iteration)});
  output.check_result = [reader, folder, &options](const Path& root) {
    require_same_tensors(*reader, torch_dist::Reader(root / folder), options.output);
  };
  return output;
}

}  // namespace mbridge
