#include "apps/mbridge/command.hpp"

namespace mbridge::app {

void add_quantize(Command& /*program*/) {}

}  // namespace mbridge::app
