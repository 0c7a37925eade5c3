#pragma once

#include <sys/types.h>

#include "core/base/json.hpp"
#include "core/train/data/tokenizer_files.hpp"

namespace mbridge::train {

// The Python process that holds a tokenizer. python/channel.py describes the exchange.
class TokenizerProcess {
 public:
  struct Message {
    Json head;
    std::string payload;
  };

  // Does not wait for the tokenizer to load.
  explicit TokenizerProcess(const TokenizerFiles& files);

  // One that serves something else than text. `purpose` is for messages.
  TokenizerProcess(std::string purpose, const char* script, const std::vector<std::string>& arguments);
  ~TokenizerProcess();
  TokenizerProcess(const TokenizerProcess&) = delete;
  TokenizerProcess& operator=(const TokenizerProcess&) = delete;

  // `while_waiting` is called several times a second, and may throw. The process is then of no more use.
  Message ask(const Json& request, std::string_view payload = {}, const std::function<void()>& while_waiting = nullptr);

 private:
  void send_part(std::string_view bytes);
  std::string receive_part();
  std::string receive(size_t count);
  [[noreturn]] void fail_as_ended() const;

  std::string purpose_, python_;
  Descriptor socket_;
  pid_t process_ = 0;
};

}  // namespace mbridge::train
