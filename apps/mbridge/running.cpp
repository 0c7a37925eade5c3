#include "apps/mbridge/running.hpp"

#include "core/backends/open_backend.hpp"
#include "core/bridge/adapters/fitting.hpp"
#include "core/train/carried_files.hpp"
#include "core/train/inference.hpp"

namespace mbridge::app {

void add_device_flag(Command& command, std::string& device) {
  command.choice("--device", device, {"auto", "cuda", "cpu", "emulator", "reference"},
                 "Default: the GPU if there is one");
}

void RunningFlags::add_to(Command& command) {
  command.required("--model", name, "A Hugging Face folder, a hub id or a Megatron checkpoint")
      .option("--adapter", adapter, "Apply this adapter: PEFT's folder or hub id, or a Megatron one")
      .choice("--torch-dtype", model.dtype, {"auto", "bfloat16", "bf16", "float32", "fp32"},
              "Compute in this dtype (default: the weights')");
  add_device_flag(command, device);
  adapter_flags.add_to(command);
  model.add_to(command);
  common.add_to(command, /*runs_model=*/true);
}

Model RunningFlags::open(const Registry& registry) {
  ModelOptions options = model.options();
  options.drop_mtp = true;  // the logits of the next token do not pass through those layers
  Checkpoint checkpoint = open_checkpoint(adapter.empty() ? common.location(name, Need::weights)
                                                          : common.other_location(name, Need::weights));
  if (is_adapter(checkpoint)) fail("{} is an adapter. Give it as --adapter, and its base as --model.", name);
  Model opened = open_model(std::move(checkpoint), options, registry);
  opened.require_equal_copies(kDefaultThreads);
  tokenizer_folder = opened.checkpoint.hf_folder;
  if (adapter.empty()) return opened;
  const AdapterOptions adapter_options = adapter_flags.options(options, {});
  Checkpoint stored = open_adapter_checkpoint(adapter, common);
  opened = fitted_base(std::move(opened), stored);
  const auto applied = open_adapter(std::move(stored), opened, adapter_options);
  tokenizer_folder = train::tokenizer_folder_of(opened, &applied->checkpoint);
  return merged_model(std::move(opened), applied, adapter_options);
}

DType RunningFlags::dtype(const Model& opened) const {
  return model.dtype.empty() || model.dtype == "auto" ? train::natural_dtype(opened) : model.options().decoded_dtype;
}

std::unique_ptr<Backend> RunningFlags::backend() const {
  return open_backend(device, 0, static_cast<int>(common.threads));
}

}  // namespace mbridge::app
