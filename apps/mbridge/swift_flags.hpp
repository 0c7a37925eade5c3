#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>

#include "core/base/error.hpp"
#include "core/base/json.hpp"

// The flags of ms-swift's `megatron` command, and what becomes of each.
namespace mbridge::app::swift {

using Words = std::vector<std::string>;

// The jobs that a flag has a say in. All from `training` on belong to sft, pt and rlhf.
enum class Group { every, exporting, training, adapter, new_adapter, images, rollouts, grpo, gkd };

enum class Type { text, number, toggle, list };

struct Flag {
  std::string_view name;
  Type type;
  std::string_view fallback = {};  // ms-swift's default
  std::string_view native = {};    // the recipe key or option that takes the value; none if the translation reads it
  Group group = Group::every;
  std::string_view only = {};          // the values that we have, with spaces between
  std::string_view why_harmless = {};  // of a flag that is only logged
};

std::span<const Flag> flag_table();
std::string describe_flags();

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw UsageError(fmt::format(format, std::forward<Args>(args)...));
}

// One command line. It notes which flags were read, so that none can be passed over in silence.
class Flags {
 public:
  // Refuses, all at once, the flags and values that the table lacks.
  Flags(std::string command, const Words& words);

  const std::string command;

  bool given(std::string_view name) const { return given_.contains(name); }

  // As given, or else ms-swift's default, or else null.
  Json get(std::string_view name);
  std::string text(std::string_view name);
  bool on(std::string_view name) { return truthy(get(name)); }
  Words list(std::string_view name);

  // The native names and values of the group's flags that need no more than that.
  std::vector<std::pair<std::string, Json>> mapped(Group group);

  void set_aside(std::string_view name, std::string_view why);

  // Logs the flags that have no effect, and refuses those that would have had one.
  void account_for_the_rest();

  // For args.json: all that was given or read.
  const Json& record() const { return record_; }

 private:
  const Flag* find(std::string_view name) const;
  std::optional<std::string> take(const std::string& name, const Words& values);

  std::map<std::string, Json, std::less<>> given_;
  std::set<std::string, std::less<>> read_;
  std::map<std::string, Words> set_aside_;  // by the reason
  Json record_ = Json::object();
};

}  // namespace mbridge::app::swift
