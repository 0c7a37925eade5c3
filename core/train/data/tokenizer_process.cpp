#include "core/train/data/tokenizer_process.hpp"

#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "core/base/error.hpp"
#include "core/base/text.hpp"
#include "core/train/data/cache.hpp"
#include "core/train/data/files.hpp"

namespace mbridge::train {
namespace {

constexpr const char* kSetUp =
    "Run `make tokenizer` in mbridge's source folder, or set MBRIDGE_PYTHON to a Python that has transformers, "
    "jinja2 and, for images, pillow.";

// In a process group of its own, so that Ctrl-C reaches only us, and its workers can be ended with it.
pid_t spawn(std::vector<std::string> words, int channel) {
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, channel, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
  pid_t process = 0;
  const int error = posix_spawnp(&process, arguments[0], &actions, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0)
    fail("text needs Python, but {} cannot be run: {}. {}", words[0], std::generic_category().message(error), kSetUp);
  return process;
}

std::vector<std::string> arguments_of(const TokenizerFiles& files) {
  if (!holds_tokenizer(files.folder)) fail("{} holds no tokenizer, such as tokenizer.json", files.folder.string());
  return {absolute(files.folder), files.chat_template};
}

}  // namespace

TokenizerProcess::TokenizerProcess(const TokenizerFiles& files)
    : TokenizerProcess("the tokenizer", "serve.py", arguments_of(files)) {}

TokenizerProcess::TokenizerProcess(std::string purpose, const char* script, const std::vector<std::string>& arguments)
    : purpose_(std::move(purpose)) {
  const auto chosen = environment("MBRIDGE_PYTHON");
  python_ = chosen ? *chosen : (cache_folder() / "tokenizer/bin/python").string();
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) fail_errno("cannot start {}", purpose_);
  socket_ = Descriptor(ends[0]);
  const Descriptor theirs(ends[1]);
  std::vector<std::string> words{python_, "-B", "-Xutf8", tokenizer_scripts() / script};
  words.insert(words.end(), arguments.begin(), arguments.end());
  process_ = spawn(words, theirs.get());
}

// It has nothing to save, and may still be loading.
TokenizerProcess::~TokenizerProcess() {
  kill(-process_, SIGKILL);
  waitpid(process_, nullptr, 0);
}

TokenizerProcess::Message TokenizerProcess::ask(const Json& request, std::string_view payload,
                                                const std::function<void()>& while_waiting) {
  send_part(request.dump(-1, ' ', false, Json::error_handler_t::replace));
  send_part(payload);
  for (pollfd ready{socket_.get(), POLLIN}; while_waiting && poll(&ready, 1, /*timeout=*/200) <= 0;) while_waiting();
  Message reply{Json::parse(receive_part()), receive_part()};
  if (reply.head.contains("lacks")) fail("{} lacks {}. {}", python_, reply.head["lacks"].get<std::string>(), kSetUp);
  if (reply.head.contains("error")) fail("{}", reply.head["error"].get<std::string>());
  return reply;
}

void TokenizerProcess::send_part(std::string_view bytes) {
  const uint64_t size = bytes.size();
  for (std::string_view rest : {bytes_of(size), bytes}) {
    while (!rest.empty()) {
      const ssize_t count = send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
      if (count < 0 && errno != EINTR) fail_as_ended();
      rest.remove_prefix(std::max<ssize_t>(count, 0));
    }
  }
}

std::string TokenizerProcess::receive_part() { return receive(load<uint64_t>(receive(sizeof(uint64_t)).data())); }

std::string TokenizerProcess::receive(size_t count) {
  std::string bytes(count, '\0');
  for (size_t done = 0; done < count;) {
    const ssize_t received = recv(socket_.get(), &bytes[done], count - done, 0);
    if (received == 0 || (received < 0 && errno != EINTR)) fail_as_ended();
    done += std::max<ssize_t>(received, 0);
  }
  return bytes;
}

void TokenizerProcess::fail_as_ended() const {
  fail("{}'s process, {}, ended without an answer. {}", purpose_, python_, kSetUp);
}

}  // namespace mbridge::train
