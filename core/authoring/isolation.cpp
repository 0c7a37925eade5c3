#include "core/authoring/isolation.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <mutex>

#include "core/base/interrupt.hpp"
#include "core/base/log.hpp"

namespace mbridge::authoring {
namespace {

int to_parent = -1;

[[noreturn]] void run_as_child(const std::function<Finding()>& check) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(STDERR_FILENO, STDOUT_FILENO);  // what a plugin prints is not part of the report
  log::quiet_unless_verbose();
  try {
    conclude(check());
  } catch (const std::exception& error) {
    conclude({Status::failed, error.what()});
  }
}

std::string read_until_closed(const Descriptor& pipe) {
  std::string text;
  for (std::array<char, 4096> part{};;) {
    throw_if_interrupted();
    pollfd waiting{pipe.get(), POLLIN, 0};
    if (poll(&waiting, 1, 100) <= 0) continue;
    const ssize_t count = read(pipe.get(), part.data(), part.size());
    if (count < 0) fail_errno("cannot read the result of a check");
    if (count == 0) return text;
    text.append(part.data(), count);
  }
}

}  // namespace

void conclude(const Finding& finding) {
  static std::mutex first_only;
  first_only.lock();
  const std::string text = static_cast<char>(finding.status) + finding.detail;
  std::fflush(stdout);
  _exit(write(to_parent, text.data(), text.size()) == std::ssize(text) ? 0 : 1);
}

Finding isolated(const std::function<Finding()>& check) {
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) fail_errno("cannot make a pipe");
  const Descriptor from_child(ends[0]);
  Descriptor childs_end(to_parent = ends[1]);
  const pid_t child = fork();
  if (child < 0) fail_errno("cannot start a process");
  if (child == 0) run_as_child(check);
  childs_end = Descriptor();

  int status = 0;
  std::string text;
  try {
    text = read_until_closed(from_child);
  } catch (const Error&) {
    kill(child, SIGKILL);
    waitpid(child, &status, 0);
    throw;
  }
  waitpid(child, &status, 0);
  throw_if_interrupted();
  if (WIFSIGNALED(status)) return {Status::failed, fmt::format("it crashed: {}", strsignal(WTERMSIG(status)))};
  if (text.empty() || status != 0)
    return {Status::failed, fmt::format("it ended the process, with status {}", WEXITSTATUS(status))};
  return {static_cast<Status>(text[0]), text.substr(1)};
}

}  // namespace mbridge::authoring
