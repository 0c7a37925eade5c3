#pragma once

#include "core/base/error.hpp"

namespace mbridge::hub {

// The hub did not serve a request: it is out of reach, down, or denies access. A cached copy may stand in.
struct Unavailable : Error {
  using Error::Error;
};

}  // namespace mbridge::hub
