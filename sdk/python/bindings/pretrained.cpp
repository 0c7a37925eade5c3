#include "sdk/python/bindings/pretrained.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/bridge/adapters/jobs.hpp"
#include "core/bridge/settings.hpp"
#include "sdk/python/bindings/calls.hpp"

namespace mbridge::python {
namespace {

using namespace nb::literals;

void import_model(const Pretrained& self, const Path& destination, const std::optional<std::string>& dtype,
                  bool drop_mtp) {
  const Model model = self.open(drop_mtp);
  ConversionOptions options{.dtype = dtype_named(dtype), .output = {.destination = destination}};
  if (dtype) options.recorded["torch_dtype"] = *dtype;
  if (drop_mtp) options.recorded["drop_mtp"] = true;
  Team alone;
  write_output(plan_import(model, options), options.output, alone);
}

void export_model(const Pretrained& self, const Path& source, const Path& destination,
                  const std::optional<std::string>& dtype, bool drop_mtp, bool show_progress) {
  Checkpoint checkpoint = open_checkpoint({.name = source, .prefers_megatron = true});
  if (is_adapter(checkpoint)) fail("{} is an adapter. `mbridge export` converts it, or merges it.", checkpoint.name);
  const Model model =
      open_model(std::move(checkpoint), {.reference = self.side_files, .drop_mtp = drop_mtp}, plugins());
  ConversionOptions options{.dtype = dtype_named(dtype),
                            .recorded = {{"hf_model", self.location.name}},
                            .output = {.destination = destination, .show_progress = show_progress}};
  if (dtype) options.recorded["torch_dtype"] = *dtype;
  if (drop_mtp) options.recorded["drop_mtp"] = true;
  Team alone;
  write_output(plan_export(model, options), options.output, alone);
}

auto differences_from(const SharedModel& self, const std::string& stated_json) {
  Json stated = self->settings;
  stated.update(parse_json_object(stated_json, "the live model's settings"));
  std::vector<std::tuple<std::string, std::string, std::string>> found;
  for (const SettingDifference& each : differences(self->settings, normalised(std::move(stated))))
    found.emplace_back(each.key, show(each.first), show(each.second));
  return found;
}

std::vector<std::tuple<std::string, Path>> copied_files(const SharedModel& self) {
  std::vector<std::tuple<std::string, Path>> files;
  for (const SideFile& file : self->side_files) {
    if (!file.copied_from.empty()) files.emplace_back(file.name, file.copied_from);
  }
  return files;
}

}  // namespace

std::optional<DType> dtype_named(const std::optional<std::string>& name) {
  if (!name) return std::nullopt;
  const std::optional<DType> dtype = find_dtype(&DTypeInfo::torch_name, *name);
  if (!dtype || !is_plain_float(*dtype))
    throw UsageError(fmt::format("the dtype must be bfloat16, float16 or float32, not {}", *name));
  return dtype;
}

Pretrained::Pretrained(std::string name, std::string revision)
    : location{.name = std::move(name), .revision = std::move(revision), .need = Need::side_files},
      side_files(open_checkpoint(location)) {
  if (side_files.hf_folder.empty()) fail("{} has no {}", location.name, kConfigFile);
  config = ModelConfig::read(side_files.hf_folder / kConfigFile, plugins());
  // Later calls find the same files, wherever the process has gone and whatever the hub has by then.
  location.revision = side_files.commit;
  if (side_files.commit.empty()) location.name = std::filesystem::absolute(location.name);
}

std::shared_ptr<const Model> Pretrained::described(bool drop_mtp) const {
  Checkpoint checkpoint = open_checkpoint(location);
  if (checkpoint.stored)
    return std::make_shared<Model>(open_model(std::move(checkpoint), {.drop_mtp = drop_mtp}, plugins()));
  const auto model = std::make_shared<Model>(Model{config, std::move(checkpoint)});
  model->side_files = find_side_files(model->checkpoint.hf_folder);
  model->forget_quantisation();
  if (drop_mtp) model->drop_mtp();
  model->description = describe_with(*model, {});
  return model;
}

Model Pretrained::open(bool drop_mtp) const {
  return open_model(open_checkpoint({.name = location.name, .revision = location.revision}), {.drop_mtp = drop_mtp},
                    plugins());
}

void bind_pretrained(nb::module_& module) {
  nb::class_<SharedModel>(module, "Described", "A model's config, side files, names and shapes.")
      .def_prop_ro("settings_json", [](const SharedModel& self) { return self->settings.dump(); })
      .def_prop_ro("copied_files", copied_files, "The name and the source of each side file that a save copies.")
      .def("differences", differences_from, "stated_json"_a,
           "The key, its own value and the stated one, of each setting that would change the logits.");

  nb::class_<Pretrained>(module, "Pretrained", "A folder or a hub id whose config a plugin has understood.")
      .def(
          "__init__",
          [](Pretrained* self, const std::string& name, const std::string& revision) {
            without_gil([&] { new (self) Pretrained(name, revision); });
          },
          "name"_a, "revision"_a = "")
      .def_prop_ro("name", [](const Pretrained& self) { return self.location.name; })
      .def_prop_ro("revision", [](const Pretrained& self) { return self.location.revision; })
      .def_prop_ro("config_json", [](const Pretrained& self) { return self.config.text(); })
      .def(
          "described",
          [](const Pretrained& self, bool drop_mtp) {
            return without_gil([&] { return SharedModel{self.described(drop_mtp)}; });
          },
          "drop_mtp"_a)
      .def(
          "open",
          [](const Pretrained& self, bool drop_mtp) {
            return without_gil([&] { return SharedModel{std::make_shared<Model>(self.open(drop_mtp))}; });
          },
          "drop_mtp"_a, "With its weights, which are fetched if need be.")
      .def(
          "import_to",
          [](const Pretrained& self, const Path& destination, const std::optional<std::string>& dtype, bool drop_mtp) {
            without_gil([&] { import_model(self, destination, dtype, drop_mtp); });
          },
          "destination"_a, "dtype"_a.none(), "drop_mtp"_a)
      .def(
          "export_from",
          [](const Pretrained& self, const Path& source, const Path& destination,
             const std::optional<std::string>& dtype, bool drop_mtp, bool show_progress) {
            without_gil([&] { export_model(self, source, destination, dtype, drop_mtp, show_progress); });
          },
          "source"_a, "destination"_a, "dtype"_a.none(), "drop_mtp"_a, "show_progress"_a);
}

}  // namespace mbridge::python
