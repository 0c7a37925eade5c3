#pragma once

#include "mbridge/call.hpp"

namespace mbridge::sdk {

// A family states its config once, and the same code runs in both directions.
//
// Towards Hugging Face it need check nothing. The host translates the result back, and accepts it only if every
// setting that affects the logits returns as Megatron saved it.
class Translation : public Call {
 public:
  Translation(const mb_host& host, mb_call* call, int to) : Call(host, call), to_megatron_(to == MB_MEGATRON) {}

  bool to_megatron() const { return to_megatron_; }
  void set_hf(const std::string& path, const Setting& value) const { set(MB_HF, hf_section_ + path, value); }
  void set_megatron(const std::string& path, const Setting& value) const { set(MB_MEGATRON, path, value); }
  void refuse(const std::string& why) const { host_.refuse(call_, why.c_str()); }

  // The same translation, for a part of config.json such as "text_config/".
  Translation within(const std::string& hf_section) const {
    Translation inner = *this;
    inner.hf_section_ += hf_section;
    return inner;
  }

  // For a part of the model that the config does not mention: whether the files hold the tensor `sign`.
  bool has_form(const std::string& form, const std::string& sign, bool usual) const {
    return host_.has_form(call_, form.c_str(), sign.c_str(), usual ? 1 : 0) > 0;
  }

  // One setting under two names. `fallback` is what transformers assumes; with none, the key is required.
  // Of several Hugging Face spellings, the first is written.
  void link_count(const std::string& hf_key, const std::string& megatron_key, const Setting& fallback = {}) const {
    link(hf_key, megatron_key, [&](const Setting& value) { return value.otherwise(fallback).count(); });
  }
  void link_real(const std::string& hf_key, const std::string& megatron_key, const Setting& fallback = {}) const {
    link(hf_key, megatron_key, [&](const Setting& value) { return value.otherwise(fallback).finite(); });
  }
  void link_flag(const std::string& hf_key, const std::string& megatron_key, bool fallback) const {
    link(hf_key, megatron_key, [&](const Setting& value) { return value.otherwise(fallback).flag(); });
  }

  // The size of a part that a model may lack. Megatron then has null, and Hugging Face has `none`.
  void link_optional(const std::string& hf_key, const std::string& megatron_key, const Setting& fallback = nullptr,
                     const Setting& none = nullptr) const {
    if (!to_megatron_) return set_hf(hf_key, megatron(megatron_key).otherwise(none));
    const Setting value = hf(hf_key).if_absent(fallback);
    set_megatron(megatron_key, value.given() && value != none ? Setting(value.count()) : nullptr);
  }

  // A Megatron setting that follows from the family.
  void implies(const std::string& megatron_key, const Setting& value) const {
    if (to_megatron_) set_megatron(megatron_key, value);
  }

  // A Hugging Face setting of which Megatron can compute one value only.
  void expects(const std::string& hf_key, const Setting& value) const {
    if (!to_megatron_) return set_hf(first_spelling(hf_key), value);
    const Setting found = hf(hf_key);
    if (found.given() && found != value)
      refuse(first_spelling(hf_key) + " is " + found.show() + ", but Megatron can only compute " + value.show());
  }

 private:
  static std::string first_spelling(const std::string& keys) { return keys.substr(0, keys.find('|')); }

  template <class Read>
  void link(const std::string& hf_key, const std::string& megatron_key, const Read& read) const {
    if (to_megatron_) return set_megatron(megatron_key, read(hf(hf_key)));
    if (megatron(megatron_key).given()) set_hf(first_spelling(hf_key), read(megatron(megatron_key)));
  }

  bool to_megatron_;
};

}  // namespace mbridge::sdk
