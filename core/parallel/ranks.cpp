#include "core/parallel/ranks.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <utility>

#include "core/base/error.hpp"
#include "core/base/log.hpp"
#include "core/base/module.hpp"

namespace mbridge::parallel {
namespace {

using graph::Collective;

std::vector<std::string> own_command() {
  std::vector<std::string> words;
  std::ifstream line("/proc/self/cmdline");
  for (std::string word; std::getline(line, word, '\0');) words.push_back(word);
  words.at(0) = std::filesystem::read_symlink("/proc/self/exe");
  return words;
}

[[noreturn]] void become(std::vector<std::string> words, const sigset_t& mask) {
  // mpirun answers SIGINT and SIGTERM by killing its ranks, so the terminal's must not reach it.
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  signal(SIGTTOU, SIG_IGN);
  unsetenv("MBRIDGE_ALONE");
  sigprocmask(SIG_SETMASK, &mask, nullptr);
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  execvp(arguments[0], arguments.data());
  log::write(log::Level::error,
             "--nproc-per-node needs Open MPI's mpirun, which is not installed; --in-process does not");
  _exit(1);
}

}  // namespace

std::string Rank::broadcast(std::string text) {
  const auto from_leader = [&](void* data, size_t bytes) {
    Collective messages{.purpose = "the word of rank 0"};
    if (!leads()) messages.receives.push_back({0, data, bytes});
    for (int other = 1; leads() && other < size_; ++other) messages.sends.push_back({other, data, bytes});
    if (size_ > 1) transport->exchange_on_host(messages);
  };
  size_t length = text.size();
  from_leader(&length, sizeof length);
  text.resize(length);
  from_leader(text.data(), length);
  return text;
}

void Rank::barrier() {
  std::vector<char> marks(size_);
  Collective arrivals{.purpose = "word that it is ready"};
  if (!leads()) arrivals.sends.push_back({0, marks.data(), 1});
  for (int other = 1; leads() && other < size_; ++other) arrivals.receives.push_back({other, &marks[other], 1});
  if (size_ > 1) transport->exchange_on_host(arrivals);
  broadcast({});
}

void Rank::require_agreement(const std::string& text, const char* what) {
  if (broadcast(text) != text)
    fail("this rank and rank 0 differ in {}. All ranks need the same options, files and devices.", what);
}

void Rank::end_job(const std::exception& error) const {
  log::write(log::Level::error, fmt::format("rank {}: {}", rank_, error.what()));
  _exit(1);
}

void refuse_torchrun() {
  if (launched_ranks() > 1 || environment("MBRIDGE_ALONE") || !environment("RANK")) return;
  if (const int64_t size = parse_integer(environment("WORLD_SIZE").value_or("")).value_or(1); size > 1) {
    throw UsageError(
        fmt::format("this is one of {} processes of torchrun or a launcher like it, which would each train a copy. Use "
                    "`mbridge train "
                    "--nproc-per-node N` on one machine, and mpirun or `srun --mpi=pmix` on several.",
                    size));
  }
}

int relaunch(int ranks) {
  std::vector<std::string> words{"mpirun",
                                 "--allow-run-as-root",
                                 "--oversubscribe",
                                 "--bind-to",
                                 "none",
                                 "--stdin",
                                 "none",
                                 "--host",
                                 fmt::format("localhost:{}", ranks),
                                 "-n",
                                 std::to_string(ranks)};
  for (std::string& word : own_command()) words.push_back(std::move(word));
  sigset_t awaited, previous;
  sigemptyset(&awaited);
  for (const int each : {SIGINT, SIGTERM, SIGUSR1, SIGCHLD}) sigaddset(&awaited, each);
  sigprocmask(SIG_BLOCK, &awaited, &previous);
  const pid_t child = fork();
  if (child < 0) fail_errno("cannot start mpirun");
  if (child == 0) become(std::move(words), previous);
  int status = 0;
  // mpirun drops a signal that comes before its ranks do, so the request is repeated.
  const timespec patience{.tv_sec = 5};
  for (bool asked = false; waitpid(child, &status, WNOHANG) == 0;) {
    const int got = sigtimedwait(&awaited, nullptr, &patience);
    if (got == SIGCHLD || (got < 0 && !asked)) continue;
    kill(child, std::exchange(asked, true) && got == SIGINT ? SIGTERM : SIGUSR1);
  }
  return WIFEXITED(status) && WEXITSTATUS(status) <= 2 ? WEXITSTATUS(status) : 1;
}

std::unique_ptr<graph::Transport> open_host_transport(Seconds limit) {
  using Open = graph::Transport*(double);
  return std::unique_ptr<graph::Transport>(load_module<Open>("mpi", "mbridge_open_mpi_transport")(limit.count()));
}

std::unique_ptr<graph::Transport> add_nccl(std::unique_ptr<graph::Transport> on_host, const Team& team, Seconds limit) {
  using Open = graph::Transport*(graph::Transport*, int, int, int, double);
  Open* open = load_module<Open>("nccl", "mbridge_open_nccl_transport");
  return std::unique_ptr<graph::Transport>(
      open(on_host.release(), team.rank(), team.size(), team.local_rank(), limit.count()));
}

}  // namespace mbridge::parallel
