#pragma once

#include "mbridge/blocks/rotation.hpp"

// Rotary embeddings. Reads the spellings of transformers 4 and 5, and writes that of 4, which 5 also reads.
namespace mbridge::sdk {

struct RopeOptions {
  double theta = 10000;
  bool latent = false;      // latent attention has YaRN fields of its own, and no other kind of scaling
  double implied_yarn = 0;  // the YaRN factor of a config that names no scaling, if the family has one
  double partial = 0;       // the usual partial_rotary_factor, if transformers applies one to the family
};

namespace detail {

inline void yarn_to_megatron(const Translation& t, const std::string& rope, const RopeOptions& options, bool implied) {
  const std::string prefix = options.latent ? "" : "yarn_";
  const int64_t longest = t.megatron("seq_length").count();
  const int64_t original = t.hf("original_max_position_embeddings|" + rope + "original_max_position_embeddings")
                               .otherwise(implied ? 4096 : longest)
                               .count();
  const double factor =
      implied ? options.implied_yarn
              : t.hf(rope + "factor").otherwise(static_cast<double>(longest) / static_cast<double>(original)).real();
  t.set_megatron(prefix + "rotary_scaling_factor", factor);
  t.set_megatron(prefix + "original_max_position_embeddings", original);
  t.set_megatron(prefix + "beta_fast", t.hf(rope + "beta_fast").otherwise(32).real());
  t.set_megatron(prefix + "beta_slow", t.hf(rope + "beta_slow").otherwise(1).real());

  // Where transformers does not use the ratio, find the mscale that gives Megatron's ratio the same value.
  double mscale = t.hf(rope + "mscale").otherwise(0).real();
  const double all_dim = t.hf(rope + "mscale_all_dim").otherwise(0).real();
  const Setting stated = t.hf(rope + "attention_factor");
  if (stated.given() || mscale == 0 || all_dim == 0) {
    const double wanted = stated.otherwise(yarn_gain(factor, 1)).real() * yarn_gain(factor, all_dim);
    if (factor <= 1 && wanted != 1) t.refuse("Megatron cannot apply attention_factor to YaRN with a factor of 1");
    mscale = wanted == yarn_gain(factor, 1) ? 1 : (wanted - 1) / (yarn_gain(factor, 1) - 1);
  }
  t.set_megatron(prefix + "mscale", mscale);
  t.set_megatron(prefix + "mscale_all_dim", all_dim);

  const bool truncate = t.hf(rope + "truncate").otherwise(!implied).flag();
  if (!options.latent) t.set_megatron("yarn_correction_range_round_to_int", truncate);
  if (options.latent && !truncate)
    t.refuse("YaRN has truncate false, but Megatron's latent attention always truncates");
  t.set_megatron(options.latent ? "rope_type" : "position_embedding_type", "yarn");
}

inline void yarn_to_hf(const Translation& t, const RopeOptions& options) {
  const std::string prefix = options.latent ? "" : "yarn_";
  const double factor = t.megatron(prefix + "rotary_scaling_factor").real();
  const int64_t original = t.megatron(prefix + "original_max_position_embeddings").count();
  const double mscale = t.megatron(prefix + "mscale").real();
  const double all_dim = t.megatron(prefix + "mscale_all_dim").real();
  t.set_hf("rope_scaling/rope_type", "yarn");
  t.set_hf("rope_scaling/type", "yarn");  // for a model's own code, which may be older
  t.set_hf("rope_scaling/factor", factor);
  t.set_hf("rope_scaling/original_max_position_embeddings", original);
  for (const std::string beta : {"beta_fast", "beta_slow"})
    t.set_hf("rope_scaling/" + beta, t.megatron(prefix + beta).real());
  if (!options.latent) t.set_hf("rope_scaling/truncate", t.megatron("yarn_correction_range_round_to_int").flag());
  if (mscale != 1 || all_dim != 0) {
    t.set_hf("rope_scaling/mscale", mscale);
    t.set_hf("rope_scaling/mscale_all_dim", all_dim);
    if (mscale == 0 || all_dim == 0)
      t.set_hf("rope_scaling/attention_factor", yarn_gain(factor, mscale) / yarn_gain(factor, all_dim));
  }
  // Some releases of transformers 4 take the factor from the ratio of these two lengths.
  t.set_hf("max_position_embeddings", int64_t{std::llround(factor * static_cast<double>(original))});
}

// Megatron fixes everything in Llama 3's scaling but the factor.
inline void llama3_scaling(const Translation& t, const std::string& rope) {
  t.implies("rope_scaling", true);
  t.link_real(rope + "factor", "rope_scaling_factor");
  t.expects(rope + "low_freq_factor", 1.0);
  t.expects(rope + "high_freq_factor", 4.0);
  const std::string length = "original_max_position_embeddings";
  t.expects(t.to_megatron() ? length + "|" + rope + length + "|max_position_embeddings" : rope + length, 8192);
}

inline void partial_to_megatron(const Translation& t, const std::string& rope, const std::string& type, double usual) {
  t.link_real(rope + "partial_rotary_factor|partial_rotary_factor", "rotary_percent", usual);
  const double share = t.megatron("rotary_percent").real();
  const int64_t width = rotary_width(t, t.megatron("kv_channels").count());
  if (share > 1 || width == 0 || width % 2 != 0)
    t.refuse("partial_rotary_factor must leave a head whole pairs to turn");
  if (share < 1 && type == "yarn") t.refuse("partial_rotary_factor is below 1, but Megatron's YaRN turns whole heads");
}

inline void rope_to_hf(const Translation& t, const RopeOptions& options) {
  if (options.partial != 0) t.link_real("partial_rotary_factor", "rotary_percent");
  t.link_real("rope_theta", "rotary_base");
  t.set_hf("rope_scaling", nullptr);
  if (t.megatron(options.latent ? "rope_type" : "position_embedding_type") == "yarn") return yarn_to_hf(t, options);
  if (t.megatron("rope_scaling").flag()) {
    t.set_hf("rope_scaling/rope_type", "llama3");
    llama3_scaling(t, "rope_scaling/");
  } else if (t.megatron("seq_len_interpolation_factor").given()) {
    t.set_hf("rope_scaling/rope_type", "linear");
    t.link_real("rope_scaling/factor", "seq_len_interpolation_factor");
  } else if (options.implied_yarn != 0) {
    t.set_hf("rope_scaling/rope_type", "default");
  }
}

}  // namespace detail

inline void translate_rope(const Translation& t, const RopeOptions& options = {}) {
  if (!t.to_megatron()) return detail::rope_to_hf(t, options);
  for (const std::string key : {"rope_scaling", "rope_parameters"}) {
    if (t.hf(key).filled() && t.hf(key).as<Setting::Object>() == nullptr)
      t.refuse(key + " should be an object, but is " + t.hf(key).show());
  }
  const std::string rope = t.hf("rope_scaling").filled() ? "rope_scaling/" : "rope_parameters/";
  const bool implied = options.implied_yarn != 0 && !t.hf("rope_scaling").filled() && !t.hf("rope_parameters").filled();
  const std::string type = t.hf(rope + "rope_type|" + rope + "type").otherwise(implied ? "yarn" : "default").text();
  t.link_real(rope + "rope_theta|rope_theta", "rotary_base", options.theta);
  if (options.partial != 0) {
    detail::partial_to_megatron(t, rope, type, options.partial);
  } else {
    t.expects("partial_rotary_factor|" + rope + "partial_rotary_factor", 1.0);
  }
  t.set_megatron("position_embedding_type", "rope");
  if (type == "yarn") return detail::yarn_to_megatron(t, rope, options, implied);
  if (options.latent) {
    // Megatron's latent attention assumes YaRN with a factor of 40 unless it is told otherwise.
    t.set_megatron("rope_type", "rope");
    t.set_megatron("rotary_scaling_factor", 1.0);
  }
  if (type == "llama3" && !options.latent) return detail::llama3_scaling(t, rope);
  if (type == "linear" && !options.latent) return t.link_real(rope + "factor", "seq_len_interpolation_factor");
  if (type != "default") t.refuse("rope_type is \"" + type + "\", which Megatron cannot compute for this model");
}

}  // namespace mbridge::sdk
