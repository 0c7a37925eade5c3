#pragma once

#include <fmt/core.h>

#include <string_view>
#include <utility>

// Lines for standard error. Results go to standard output, and only from apps/.
namespace mbridge::log {

enum class Level { debug, info, warning, error };

void write(Level level, std::string_view message);
void set_threshold(Level level);
void quiet_unless_verbose();  // for all ranks but one

template <class... Args>
void debug(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::debug, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::info, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void warning(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::warning, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace mbridge::log
