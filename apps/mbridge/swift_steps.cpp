#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "apps/mbridge/swift_plan.hpp"
#include "core/authoring/shell_word.hpp"
#include "core/base/log.hpp"

namespace mbridge::app::swift {
namespace {

bool asked_to_stop = false;

}  // namespace

bool was_asked_to_stop() { return asked_to_stop; }

std::string command_line(const Words& words) {
  std::string line = "mbridge";
  for (const std::string& word : words) {
    // An option or a key needs no quotes, and reads better without.
    const size_t plain = word.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_.-");
    if (plain == word.npos && !word.empty()) {
      line += " " + word;
    } else {
      const size_t value = plain != word.npos && word[plain] == '=' ? plain + 1 : 0;
      line += " " + word.substr(0, value) + authoring::shell_word(word.substr(value));
    }
  }
  return line;
}

int run_step(const Words& words) {
  log::info("running {}", command_line(words));
  Words all = words;
  all.insert(all.begin(), std::filesystem::read_symlink("/proc/self/exe"));
  std::vector<char*> arguments(all.size() + 1);
  for (size_t i = 0; i < all.size(); ++i) arguments[i] = all[i].data();

  sigset_t awaited, previous;
  sigemptyset(&awaited);
  for (const int each : {SIGINT, SIGTERM, SIGUSR1, SIGCHLD}) sigaddset(&awaited, each);
  signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &awaited, &previous);
  const pid_t child = fork();
  if (child < 0) fail_errno("cannot start mbridge {}", words[0]);
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    sigprocmask(SIG_SETMASK, &previous, nullptr);
    execv(arguments[0], arguments.data());
    _exit(127);
  }
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    siginfo_t origin{};
    const int got = sigwaitinfo(&awaited, &origin);
    if (got < 0 || got == SIGCHLD) continue;
    asked_to_stop = true;
    // The terminal's Ctrl-C has reached the child too, and a second would end it without a save.
    if (origin.si_code != SI_KERNEL) kill(child, got);
  }
  sigprocmask(SIG_SETMASK, &previous, nullptr);
  if (WIFSIGNALED(status)) fail("mbridge {} was ended by signal {}", words[0], WTERMSIG(status));
  return WEXITSTATUS(status);
}

}  // namespace mbridge::app::swift
