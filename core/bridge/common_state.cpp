#include "core/bridge/common_state.hpp"

#include "core/formats/pickle_writer.hpp"
#include "core/formats/torch_archive.hpp"

namespace mbridge {
namespace {

using pickle::Kind;
using pickle::Value;

// Lists of data files can be long, and no model setting is. `budget` also bounds what shared values expand to.
Json to_json(const Value& value, int depth, int64_t& budget) {
  if (depth > 4 || --budget < 0) return "(too large)";
  if (const auto* flag = value.as<bool>()) return *flag;
  if (const auto* integer = value.as<int64_t>()) return *integer;
  if (const auto* real = value.as<double>()) return *real;
  if (value.is(Kind::text)) {
    budget -= std::ssize(value.text()) / 16;
    return value.text();
  }
  Json json;
  if (value.is(Kind::dict)) {
    json = Json::object();
    for (size_t i = 0; i < value.items().size() && budget >= 0; i += 2) {
      if (value.at(i).is(Kind::text)) json[value.at(i).text()] = to_json(value.at(i + 1), depth + 1, budget);
    }
  } else if (value.is(Kind::list) || value.is(Kind::tuple)) {
    json = Json::array();
    for (size_t i = 0; i < value.items().size() && budget >= 0; ++i)
      json.push_back(to_json(value.at(i), depth + 1, budget));
  } else if (!value.is_none()) {
    json = value.global_name();
  }
  return json;
}

}  // namespace

Json read_saved_arguments(const Bytes& archive) {
  constexpr size_t kMaxArguments = 4096;
  constexpr int64_t kValuesEach = 8192;
  const TorchArchive saved(archive);
  const Value& state = saved.root().is(Kind::list) && !saved.root().items().empty() ? saved.root().at(0) : saved.root();
  if (!state.is(Kind::dict)) fail("{} holds no dictionary of common state", archive.name());
  const Value& args = state.find("args").is(Kind::object) ? state.find("args").state() : state.find("args");
  Json json = Json::object();
  if (!args.is(Kind::dict)) return json;
  if (args.items().size() > 2 * kMaxArguments)
    fail("{} holds more arguments than the limit of {}", archive.name(), kMaxArguments);
  int64_t total = 0;
  for (size_t i = 0; i < args.items().size(); i += 2) {
    int64_t budget = kValuesEach;
    if (args.at(i).is(Kind::text)) json[args.at(i).text()] = to_json(args.at(i + 1), 0, budget);
    if ((total += kValuesEach - budget) > 1'000'000)
      fail("{} holds arguments past the limit of a million values", archive.name());
  }
  return json;
}

std::string common_state_archive(int64_t iteration, const Json& arguments) {
  pickle::Writer out;
  out.begin_dict().text("checkpoint_version").real(3.0).text("iteration").integer(iteration);
  out.text("content_metadata").begin_dict().text("singleton_local_shards").boolean(false);
  out.text("chained_optim_avoid_prefix").boolean(true).end_dict();
  out.text("args").begin_object("argparse", "Namespace");
  Json all = {{"tensor_model_parallel_size", 1}, {"pipeline_model_parallel_size", 1}};
  all.update(arguments);
  for (const auto& [key, value] : all.items()) {
    if (value.is_string()) out.text(key).text(value.get<std::string>());
    if (value.is_boolean()) out.text(key).boolean(value.get<bool>());
    if (value.is_number_integer()) out.text(key).integer(value.get<int64_t>());
    if (value.is_number_float()) out.text(key).real(value.get<double>());
  }
  out.text("no_save_optim").boolean(true).text("no_save_rng").boolean(true).end_object();
  return plain_archive(out.end_dict().finish());
}

}  // namespace mbridge
