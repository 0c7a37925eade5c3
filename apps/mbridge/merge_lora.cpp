#include "apps/mbridge/command.hpp"

namespace mbridge::app {

void add_merge_lora(Command& /*program*/) {}

}  // namespace mbridge::app
