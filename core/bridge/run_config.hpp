#pragma once

#include "core/base/dtype.hpp"
#include "core/bridge/saved_settings.hpp"
#include "core/io/file.hpp"

// Megatron-Bridge's run_config.yaml.
namespace mbridge {

constexpr const char* kRunConfigFile = "run_config.yaml";

SavedSettings read_run_config(const Path& path);
std::string write_run_config(const Json& raw_settings, DType dtype);

// Another section than the model's. It is null if the file has none.
Json read_run_config_section(const Path& path, const std::string& name);
std::string write_run_config_section(const std::string& name, const Json& values);

// The value of an unquoted YAML scalar, or of Python's spelling of one.
Json plain_scalar(const std::string& text);

}  // namespace mbridge
