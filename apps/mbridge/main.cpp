#include "apps/mbridge/command.hpp"
#include "apps/mbridge/swift.hpp"
#include "core/base/memory.hpp"

namespace mbridge::app {
void add_import(Command& program);
void add_export(Command& program);
void add_merge_lora(Command& program);
void add_quantize(Command& program);
void add_strip(Command& program);
void add_verify(Command& program);
void add_inspect(Command& program);
void add_logits(Command& program);
void add_generate(Command& program);
void add_train(Command& program);
void add_sync(Command& program);
void add_plugins(Command& program);
void add_selftest(Command& program);
}  // namespace mbridge::app

int main(int argc, char** argv) {
  using namespace mbridge::app;
  mbridge::keep_heaps_small();
  const std::vector<std::string> swift_words = take_swift_words(argc, argv);
  return run_program(argc, argv, [&](Command& program) {
    for (const auto add : {add_import, add_export, add_merge_lora, add_quantize, add_strip, add_verify, add_inspect,
                           add_logits, add_generate, add_train, add_sync, add_plugins, add_selftest})
      add(program);
    add_swift(program, swift_words);
  });
}
