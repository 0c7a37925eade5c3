#include "core/base/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include "core/base/text.hpp"

namespace mbridge::log {
namespace {

spdlog::logger& logger() {
  static spdlog::logger instance = [] {
    spdlog::logger made("mbridge", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made.set_pattern("%v");
    return made;
  }();
  return instance;
}

spdlog::level::level_enum translate(Level level) {
  constexpr std::array levels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn, spdlog::level::err};
  return levels.at(static_cast<size_t>(level));
}

}  // namespace

void write(Level level, std::string_view message) {
  const char* prefix = level == Level::error ? "error: " : level == Level::warning ? "warning: " : "";
  logger().log(translate(level), prefix + printable(message));
}

void set_threshold(Level level) { logger().set_level(translate(level)); }

void quiet_unless_verbose() {
  if (!logger().should_log(spdlog::level::debug)) set_threshold(Level::error);
}

}  // namespace mbridge::log
