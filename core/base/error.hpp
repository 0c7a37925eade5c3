#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace mbridge {

// A job failed. The message names the thing, what was expected, what was found and what to try.
struct __attribute__((visibility("default"))) Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The request itself is wrong: exit status 2.
struct __attribute__((visibility("default"))) UsageError : Error {
  using Error::Error;
};

// The system refused a call. Unlike bad input, this may pass, so the work done so far is worth keeping.
struct __attribute__((visibility("default"))) SystemError : Error {
  SystemError(int code, const std::string& what)
      : Error(what + ": " + std::generic_category().message(code)), code(code) {}
  int code;
};

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

// Appends the meaning of errno.
template <class... Args>
[[noreturn]] void fail_errno(fmt::format_string<Args...> format, Args&&... args) {
  const int code = errno;
  throw SystemError(code, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace mbridge
