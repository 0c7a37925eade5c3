#include "core/bridge/conversion.hpp"
#include "core/bridge/iteration_files.hpp"

namespace mbridge {

Output plan_import(const Model& model, const ConversionOptions& options) {
  const KeyPlan plan = plan_model_keys(model, model.description, options.swift_tower);
  const auto keys = std::make_shared<MappedSource>(model.parameters, plan.mapping, kStored);
  for (size_t key = 0; key < plan.flags.size(); ++key)
    keys->set_dtype(key, key_dtype(keys->tensor(key).dtype, options.dtype, plan.flags[key]));
  const Json provenance = make_provenance("import", model.checkpoint, model.architecture, options.recorded);
  Output output = plan_model_output("import", model, keys, options);
  add_iteration(plan, model_iteration_files(model, main_dtype(*keys), model.hf_layout, provenance), options.output,
                output);
  return output;
}

}  // namespace mbridge
