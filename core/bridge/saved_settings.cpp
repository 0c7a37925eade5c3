#include "core/bridge/saved_settings.hpp"

#include "core/base/error.hpp"
#include "core/bridge/run_config.hpp"
#include "core/bridge/settings.hpp"

namespace mbridge {

int64_t SavedSettings::parallel_size(const std::string& key) const {
  return truthy(member(values, key)) ? count_of(values, key) : 1;
}

bool SavedSettings::pads_to(int64_t vocabulary, int64_t rows) const {
  const std::string key = "make_vocab_size_divisible_by";
  const int64_t unit = truthy(member(values, key)) ? count_of(values, key) : 128;
  const int64_t ranks = parallel_size("tensor_model_parallel_size");
  const std::array multiples{unit * ranks, unit, ranks};
  return std::any_of(multiples.begin(), multiples.end(),
                     [&](int64_t multiple) { return static_cast<int64_t>(round_up(vocabulary, multiple)) == rows; });
}

void SavedSettings::apply(const std::vector<std::string>& statements) {
  for (const std::string& statement : statements) {
    const size_t equals = statement.find('=');
    std::string key = statement.substr(0, equals);
    std::replace(key.begin(), key.end(), '-', '_');
    if (equals == std::string::npos || !(is_model_setting(key) || key == "vocab_size" || key == "custom_code")) {
      throw UsageError(fmt::format(
          "--set {} should be KEY=VALUE, with the name of a Megatron model setting such as rotary_base", statement));
    }
    const std::string text = statement.substr(equals + 1);
    const Json list = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    values[key] = list.is_array() && text.size() < 100'000 && std::count(text.begin(), text.end(), '[') == 1
                      ? list
                      : plain_scalar(text);
    if (!fits_setting(key, values[key]))
      throw UsageError(fmt::format("--set {} gives a value of the wrong type", statement));
    open.erase(key);
    if (key == "vocab_size") real_vocabulary = count_of(values, key);
    if (key == "custom_code" && truthy(values[key]))
      throw UsageError("a model with custom code needs a plugin; --set custom_code=false says that it has none");
    if (key == "custom_code") provider.clear();
  }
}

}  // namespace mbridge
